"""Plain-text data whose token ids are known without steadytune, and the stock model's loss on it."""

import io
import json
import random
from contextlib import redirect_stderr, redirect_stdout

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import steadytune
from tests.support.foreign.stock_models import SIZES
from tests.support.runs import ENGINES

ZERO2, ZERO3, FSDP = (ENGINES[name] for name in ("zero2", "zero3", "fsdp"))
EOS = 2


def write_texts(folder, count, vocabulary=SIZES["vocab_size"]):
    """Rows of uneven length and a tokenizer for them. Returns the flags that name both, and each row's ids."""
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(3, vocabulary))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "pad_token": "<unk>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    draw = random.Random(0)
    rows = [draw.choices(range(3, vocabulary), k=draw.randint(3, 12)) for _ in range(count)]
    lines = (json.dumps({"text": " ".join(words[index] for index in row)}) + "\n" for row in rows)
    (folder / "texts.jsonl").write_text("".join(lines))
    return {"tokenizer_name": folder, "data_path": folder / "texts.jsonl"}, [torch.tensor([*row, EOS]) for row in rows]


def stock_loss(model, rows):
    """The mean over all tokens, from one unpadded row at a time."""
    total = sum(model(row[None], labels=row[None]).loss * (len(row) - 1) for row in rows)
    return total / sum(len(row) - 1 for row in rows)


def train(flags):
    """The log entry of each update, and what the run printed."""
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        history = steadytune.train(steadytune.Config(logging_steps=1, use_cpu=True, **flags))
    return [entry for entry in history if "loss" in entry], printed.getvalue()


def train_each(runs):
    """`train` for each of a dict's values, in one process group."""
    torch.distributed.init_process_group("gloo")
    return {name: train(flags) for name, flags in runs.items()}
