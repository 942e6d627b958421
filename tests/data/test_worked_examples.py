"""The examples in the docstrings of the packer and the labeller are true."""

import doctest
from itertools import groupby

import pytest

from steadytune.data.batching import pack, plan
from steadytune.data.labels import answers
from tests.support.rows import chat
from tests.support.tokenizers import byte_level_tokenizer

DROPS_EARLIER_REASONING = (
    "{% for m in messages %}{% if m.role == 'user' %}U:{{ m.content }} {% else %}A:"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)


@pytest.mark.parametrize("module", [pack, plan])
def test_the_packers_examples(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed


def with_loss_in_brackets(tokenizer, example):
    parts = []
    for has_loss, pairs in groupby(zip(example.input_ids, example.labels, strict=True), lambda pair: pair[1] != -100):
        text = tokenizer.decode([token for token, _ in pairs])
        parts.append(f"⟦{text}⟧" if has_loss else text)
    return "".join(parts)


def test_the_labellers_example(prepare_rows):
    tokenizer = byte_level_tokenizer(chat_template=DROPS_EARLIER_REASONING)
    plain, reasoned = chat("q1", "a1", "q2", "a2"), chat("q1", "a1", "q2", "a2")
    for number, answer in enumerate(reasoned["messages"][1::2], 1):
        answer["reasoning_content"] = f"r{number}"
    examples = prepare_rows([plain, reasoned], tokenizer).train
    shown = [line.strip() for line in answers.__doc__.splitlines() if "⟦" in line]
    assert [with_loss_in_brackets(tokenizer, example) for example in examples] == shown
