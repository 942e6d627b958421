"""A tiny model and data, made on the spot, and the curve that plain training gives on them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ..config import Config
from ..data.read.tokens import IGNORE_INDEX
from ..model.families import PLAIN_MODEL_TYPE

_BYTES = 256
_WORDS = ("one", "two", "three", "four", "five", "six", "seven")


class Curve(NamedTuple):
    losses: list[float]
    grad_norms: list[float]


def half_precision(device: torch.device) -> str:
    """Return the 16-bit precision to train in on this device: "bf16", or "fp16" on a GPU without it."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "fp16"
    return "bf16"


def tiny_model(vocabulary: int = _BYTES + 1, activation: str = "silu") -> Any:
    """Build a tiny model, with the same random weights each time. They are large enough for attention to matter."""
    settings = AutoConfig.for_model(
        PLAIN_MODEL_TYPE,
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=176,
        hidden_act=activation,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=_BYTES,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(settings)


def write_model(folder: Path) -> None:
    """Save the tiny model to `folder`, with a tokenizer that has a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    tiny_model().save_pretrained(folder)


def write_chats(path: Path, count: int) -> None:
    """Write `count` short chats as JSON Lines. Their lengths are uneven, so that ranks get unequal shares."""
    with path.open("w") as file:
        for row in range(count):
            words = _WORDS[: 1 + row % len(_WORDS)]
            question, answer = f"Count to {words[-1]}.", ", ".join(words)
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def adapted_model(folder: Path, four_bit: bool) -> Any:
    """Return the tiny model with a random LoRA adapter from stock peft, and save that adapter to `folder`."""
    from peft import LoraConfig, get_peft_model

    model = tiny_model()
    if four_bit:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for weight in model.model.layers.parameters():
            if weight.dim() == 2:
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))
    settings = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        adapted = get_peft_model(model, settings)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return adapted


def plain_curve(model: Any, labels_file: Path, config: Config) -> Curve:
    """Train `model` with a plain torch loop on the CPU, all examples in each step, and return its losses and norms."""
    rows = [json.loads(line) for line in labels_file.read_text().splitlines()]
    copies = Counter((tuple(row["input_ids"]), tuple(row["labels"])) for row in rows)
    model.train().config._attn_implementation = "eager"
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, weight_decay=0.0)
    curve = Curve([], [])
    for _ in range(config.max_steps):
        total, tokens = torch.zeros(()), 0
        for (input_ids, labels), count in copies.items():
            supervised = count * sum(label != IGNORE_INDEX for label in labels[1:])
            total = total + supervised * model(torch.tensor([input_ids]), labels=torch.tensor([labels])).loss
            tokens += supervised
        loss = total / tokens
        loss.backward()
        curve.losses.append(loss.item())
        curve.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm).item())
        optimizer.step()
        optimizer.zero_grad()
    return curve
