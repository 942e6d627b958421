"""Short ways to write rows, prepare them and read the labels back."""

import json
from itertools import groupby

from steadytune import Config
from steadytune.data.prepare import prepare
from steadytune.model.loading.tokenizer import load_tokenizer

ADD = {
    "name": "add",
    "description": "Adds one.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}},
}
TOOLS = [{"type": "function", "function": ADD}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*texts, system=None):
    """A row in which the user and the assistant take turns."""
    messages = [turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    if system is not None:
        messages.insert(0, turn("system", system))
    return {"messages": messages}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def place(path, answer="not data"):
    """Write a file of one row, and the folders that it needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, [chat("q", answer)])


def load(folder, **flags):
    return load_tokenizer(Config(model_name_or_path=folder, data_path="unused", dry_run=True, **flags))


def prepare_files(tokenizer, paths, max_length=None, context=None, **flags):
    config = Config(model_name_or_path="unused", data_path=paths, dry_run=True, model_max_length=max_length, **flags)
    return prepare(config, tokenizer, context)


def dump(examples):
    return [(example.row, example.input_ids.tolist(), example.labels.tolist()) for example in examples]


def runs(tokenizer, ids, mask):
    """The text of each run of tokens that `mask` selects."""
    groups = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([index for index, _ in group]) for selected, group in groups if selected]


def learned(tokenizer, example):
    return runs(tokenizer, example.input_ids.tolist(), example.labels != -100)


def answers(tokenizer, examples):
    """The first answer of each example."""
    return [learned(tokenizer, example)[0].strip().removesuffix("</s>") for example in examples]


def taught(example):
    """Each run of tokens with loss, after the tokens before it."""
    ids, start = example.input_ids.tolist(), 0
    for supervised, run in groupby(example.labels != -100):
        end = start + len(list(run))
        if supervised:
            yield ids[:start], ids[start:end]
        start = end
