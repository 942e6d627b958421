"""Random tokenized examples."""

import numpy as np

from steadytune.data.examples import Example


class InMemory(list):
    @property
    def lengths(self):
        return np.array([len(example.input_ids) for example in self])

    @property
    def supervised(self):
        return np.array([(example.labels[1:] != -100).sum() for example in self])


def random_examples(draw, count, longest=40, vocabulary=5):
    """Many begin as an earlier one does, and some repeat it whole."""
    examples = InMemory()
    for row in range(count):
        ids = draw.integers(vocabulary, size=draw.integers(2, longest + 1))
        if examples and draw.random() < 0.7:
            earlier = examples[draw.integers(len(examples))].input_ids
            ids = np.concatenate([earlier[: draw.integers(1, longest)], ids[: draw.integers(2) * longest + 1]])[
                :longest
            ]
        labels = np.where(draw.random(len(ids)) < 0.5, ids, -100)
        place = draw.integers(1, len(ids))
        labels[place] = ids[place]
        examples.append(Example(row, ids, labels))
    return examples
