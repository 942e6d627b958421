"""Other scripts' flags that have a meaning here, and are more than another name for a `Config` field."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..config import Config
from ..config.declaration import converted
from ..config.model import describes_adapter
from ..errors import UserError
from . import fsdp_config
from .values import boolean, one_word, truth

Words = Mapping[str, list[str]]  # The words after each flag.
Values = dict[str, Any]  # `Config` fields.

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": None, "auto": None}
# A command with one of these was written for TRL.
_TRL_ONLY = ("use_peft", "packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss")


def _checkpointing_steps(name: str, words: Words, values: Values) -> str | None:
    every = one_word(name, words[name])
    if every == "epoch":
        meaning: Values = {"save_strategy": "epoch"}
    elif every.isdecimal():
        meaning = {"save_strategy": "steps", "save_steps": converted(name, int, every)}
    else:
        raise UserError(f"--checkpointing_steps takes a number or epoch, not {every!r}.")
    _set(values, meaning, f"--{name} {every}")
    return None


def _attn_implementation(name: str, words: Words, values: Values) -> str:
    kernel = one_word(name, words[name])
    if "flash" in kernel:  # flash_attention_2, or a kernel on the Hub such as kernels-community/flash-attn2.
        values.setdefault("flash_attn", True)
        return f"--{name} {kernel} runs as --flash_attn."
    if kernel not in ("sdpa", "eager", "flex_attention"):
        raise UserError(f"--{name} {kernel} is not supported. Choose from: sdpa, flash_attention_2.")
    values.setdefault("flash_attn", False)
    return f"--{name} {kernel} runs as --flash_attn False, on the kernel of torch's that suits the model."


def _dtype(name: str, words: Words, values: Values) -> str:
    """`take_precision_from_dtype` gives the flag its effect, once every source of a precision has been read."""
    dtype = one_word(name, words[name])
    if dtype not in _PRECISIONS:
        raise UserError(f"--{name} {dtype} is not supported. Choose from: {', '.join(_PRECISIONS)}.")
    return f"--{name} {dtype} has no effect: --bf16 or --fp16 sets the precision, and trained weights are kept in fp32."


def _packing(name: str, words: Words, values: Values) -> str:
    boolean(name, words[name])
    return "--packing has no effect: examples are always packed without padding, and never see each other."


def _loss_on(name: str, words: Words, values: Values) -> str | None:
    """Either of TRL's two switches narrows the loss to the answers. Without one, TRL trains on every token."""
    switches = [switch for switch in ("assistant_only_loss", "completion_only_loss") if switch in words]
    if any(boolean(switch, words[switch]) for switch in switches):
        if values.setdefault("train_on", "answers") == "all":
            raise UserError(f"--{name} contradicts --train_on all.")
        return None
    _set(values, {"train_on": "all"}, f"--{name} False")
    return f"--{name} False runs as --train_on all, so prompts are trained on too."


def _fsdp_config(name: str, words: Words, values: Values) -> str | None:
    return fsdp_config.apply(one_word(name, words[name]), values)


def _set(values: Values, meaning: Values, flag: str) -> None:
    for name, value in meaning.items():
        if values.setdefault(name, value) != value:
            raise UserError(f"{flag} contradicts --{name} {values[name]}.")


class Translation(NamedTuple):
    apply: Callable[[str, Words, Values], str | None]  # Sets fields, and returns what to tell the user, if anything.
    meaning: str  # For the flag reference.


TRANSLATIONS = {
    "checkpointing_steps": Translation(_checkpointing_steps, "--save_steps N, or --save_strategy epoch."),
    "attn_implementation": Translation(_attn_implementation, "--flash_attn, if it names FlashAttention."),
    "dtype": Translation(_dtype, "--bf16 or --fp16, unless something else sets the precision."),
    "torch_dtype": Translation(_dtype, "As --dtype."),
    "packing": Translation(_packing, "Nothing: examples are always packed. The batch counts examples, not packs."),
    "assistant_only_loss": Translation(_loss_on, "--train_on answers; with False, --train_on all."),
    "completion_only_loss": Translation(_loss_on, "As --assistant_only_loss. If either is True, answers are trained."),
    "fsdp_config": Translation(
        _fsdp_config, "Its strategy, offload, layer classes and activation checkpointing become the matching flags."
    ),
}


def settle(words: Words, values: Values, notes: dict[str, str]) -> None:
    """What depends on the command line and the configuration file together."""
    if note := fsdp_config.settle(values):
        notes["fsdp_config"] = note
    # In TRL --use_peft alone decides, and recipes for full fine-tuning keep their LoRA settings with it turned off.
    if "use_peft" in words and not values["use_lora"] and not values.get("q_lora"):
        unused = [name for name in values if describes_adapter(name)]
        for name in unused:
            del values[name]
        if unused:
            notes["use_peft"] = f"--use_peft is False, so these have no effect: --{', --'.join(unused)}."


def take_precision_from_dtype(words: Words, values: Values, notes: dict[str, str]) -> None:
    for name in ("dtype", "torch_dtype"):
        precision = _PRECISIONS[words[name][0]] if name in words else None
        if precision and precision not in values and not (values.get("bf16") or values.get("fp16")):
            values[precision] = True
            notes[name] = f"--{name} {words[name][0]} runs as --{precision}. Trained weights are kept in fp32."


def compare_with_trl(words: Words, config: Config, notes: dict[str, str]) -> None:
    """Tell someone who comes from TRL where the same command trains differently."""
    if "packing" in words and all(truth(word) for word in words["packing"]):
        batch, accumulation = config.per_device_train_batch_size, config.gradient_accumulation_steps
        notes["packing"] += (
            f" TRL's batch counts packs, but here it counts examples: {batch} x {accumulation} = "
            f"{batch * accumulation} on each rank for an update. For as many tokens as in TRL, multiply "
            "--gradient_accumulation_steps by the number of examples that fit the max length."
        )
    if not any(name in words for name in _TRL_ONLY):
        return
    theirs = {"train_on": "--train_on all (for chats)", "model_max_length": "--max_length 1024"}
    if config.precision == "fp32":
        theirs["bf16"] = "--bf16"
    theirs["learning_rate"] = "--learning_rate 2e-5"
    if config.lora:
        theirs["lora_dropout"] = "--lora_dropout 0.05"
        theirs["lora_target_modules"] = "--lora_target_modules q_proj v_proj (for most models)"
    if missing := [flag for name, flag in theirs.items() if name not in config.given]:
        notes["trl"] = f"The defaults here are not TRL's. For those, add: {', '.join(missing)}."
