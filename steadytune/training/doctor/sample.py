"""A tiny model and data, made on the spot, and the curve that plain training gives on them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ...config import Config

_BYTES = 256
_WORDS = ("one", "two", "three", "four", "five", "six", "seven")
_IGNORED = -100  # The label of a token that carries no loss.


class Curve(NamedTuple):
    losses: list[float]
    grad_norms: list[float]


def half_precision(device: torch.device) -> str:
    """The 16-bit precision to train in on this device."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "fp16"
    return "bf16"


def tiny_model(vocabulary: int = _BYTES + 1) -> Any:
    """The same weights at each call. They are large enough for the loss to depend on what a token attends to."""
    settings = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=_BYTES,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return LlamaForCausalLM(settings)


def write_model(folder: Path) -> None:
    """With a tokenizer that has a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    tiny_model().save_pretrained(folder)


def write_chats(path: Path, count: int) -> None:
    """Of uneven lengths, so that ranks get unequal shares. Only seven differ, which keeps the plain training short."""
    with path.open("w") as file:
        for row in range(count):
            words = _WORDS[: 1 + row % len(_WORDS)]
            question, answer = f"Count to {words[-1]}.", ", ".join(words)
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def plain_curve(labels_file: Path, config: Config) -> Curve:
    """transformers' own model and torch's AdamW on the CPU, an example at a time, with all examples in every step."""
    rows = [json.loads(line) for line in labels_file.read_text().splitlines()]
    copies = Counter((tuple(row["input_ids"]), tuple(row["labels"])) for row in rows)
    model = tiny_model().train()
    model.config._attn_implementation = "eager"
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, weight_decay=0.0)
    curve = Curve([], [])
    for _ in range(config.max_steps):
        total, tokens = torch.zeros(()), 0
        for (input_ids, labels), count in copies.items():
            supervised = count * sum(label != _IGNORED for label in labels[1:])
            total = total + supervised * model(torch.tensor([input_ids]), labels=torch.tensor([labels])).loss
            tokens += supervised
        loss = total / tokens
        loss.backward()
        curve.losses.append(loss.item())
        curve.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm).item())
        optimizer.step()
        optimizer.zero_grad()
    return curve
