"""Other scripts' flags that have a meaning here, and are more than another name for a `Config` field."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.declaration import checked_path, converted, json_object
from ..config.hardware import FSDP_STRATEGIES
from ..config.model import is_adapter_setting
from ..errors import UserError, shortened
from .values import bool_or_none, one_word, switch_value

Words = Mapping[str, list[str]]  # The words after each flag.
Values = dict[str, Any]  # `Config` fields.
Notes = dict[str, str]  # What to tell the user, by flag, so that each is spoken of once.

_LOSS_SWITCHES = ("assistant_only_loss", "completion_only_loss")
_DTYPE_FLAGS = ("dtype", "torch_dtype")
NAMES = ("checkpointing_steps", "attn_implementation", *_DTYPE_FLAGS, "packing", *_LOSS_SWITCHES, "fsdp_config")
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": None, "auto": None}
# A command with one of these was written for TRL.
_TRL_ONLY = ("use_peft", "packing", "dataset_text_field", *_LOSS_SWITCHES)
# Keys of --fsdp_config that tune FSDP1, or how Trainer loads and saves. None of them can change a result.
_HARMLESS_FSDP_KEYS = """version auto_wrap_policy min_num_params backward_prefetch backward_prefetch_policy
    forward_prefetch limit_all_gathers use_orig_params sync_module_states cpu_ram_efficient_loading state_dict_type
    xla_fsdp_settings"""


def translate(name: str, words: Words, values: Values, notes: Notes) -> None:
    """Set the fields in `values` that the flag `name` stands for, and add any note for the user to `notes`.

    --dtype and --fsdp_config depend on the other sources of settings, and wait for their own functions below.
    """
    if name == "checkpointing_steps":
        every = one_word(name, words[name])
        if every != "epoch" and not every.isdecimal():
            raise UserError(f"--checkpointing_steps takes a number or epoch, not {every!r}.")
        _set_or_raise(values, "save_strategy", "epoch" if every == "epoch" else "steps", f"--{name} {every}")
        if every != "epoch":
            _set_or_raise(values, "save_steps", converted(name, int, every), f"--{name} {every}")
    elif name == "attn_implementation":
        kernel = one_word(name, words[name])
        is_flash = "flash" in kernel  # flash_attention_2, or a kernel on the Hub such as kernels-community/flash-attn2.
        if not is_flash and kernel not in ("sdpa", "eager", "flex_attention"):
            raise UserError(f"--{name} {kernel} is not supported. Choose from: sdpa, flash_attention_2.")
        values.setdefault("flash_attn", is_flash)
        notes[name] = f"--{name} {kernel} runs as --flash_attn {is_flash}."
    elif name == "packing":
        notes[name] = "--packing has no effect: examples are always packed, and never attend to each other."
    elif name in _LOSS_SWITCHES:
        # Either of TRL's two switches narrows the loss to the answers. Without one, TRL trains on every token.
        if not any(switch_value(switch, words[switch]) for switch in _LOSS_SWITCHES if switch in words):
            _set_or_raise(values, "train_on", "all", f"--{name} False")
            notes[name] = f"--{name} False runs as --train_on all, so prompts are trained on too."
        elif values.setdefault("train_on", "answers") == "all":
            raise UserError(f"--{name} contradicts --train_on all.")


def _set_or_raise(values: Values, name: str, value: Any, flag: str) -> None:
    """Set the field `name` on behalf of `flag`, and raise if it has another value already."""
    if values.setdefault(name, value) != value:
        raise UserError(f"{flag} contradicts --{name} {values[name]}.")


def apply_use_peft(words: Words, values: Values, notes: Notes) -> None:
    """Remove the LoRA settings from `values` under `--use_peft False`, since in TRL that flag alone decides."""
    if "use_peft" in words and not values["use_lora"] and not values.get("q_lora"):
        unused = [name for name in values if is_adapter_setting(name)]
        for name in unused:
            del values[name]
        if unused:
            notes["use_peft"] = f"--use_peft is False, so these have no effect: --{', --'.join(unused)}."


def apply_fsdp_config(words: Words, values: Values, notes: Notes) -> None:
    """Set the fields that --fsdp_config stands for, note its keys that have no effect, and refuse others."""
    if "fsdp_config" not in words:
        return
    source = one_word("fsdp_config", words["fsdp_config"])
    options = values.get("fsdp", "").lower().replace(",", " ").split()
    if not options or source.lower() in ("", "none", "false"):
        notes["fsdp_config"] = f"--fsdp_config has no effect{': it is empty' if options else ' without --fsdp'}."
        return
    strategy = next((option for option in options if option in FSDP_STRATEGIES), None)
    reshards, unused = True, []
    for key, value in _read_fsdp_config(source).items():
        name, is_on = key.removeprefix("fsdp_"), bool_or_none(str(value))
        followed = True  # Where a flag says otherwise, the flag wins.
        if value is None or name in _HARMLESS_FSDP_KEYS.split() or (name.startswith("xla") and is_on is False):
            followed = False
        elif name == "transformer_layer_cls_to_wrap":
            classes = tuple(value if isinstance(value, list) else str(value).split(","))
            followed = values.setdefault("fsdp_transformer_layer_cls_to_wrap", classes) == classes
        elif name == "activation_checkpointing" and is_on is not None:
            if is_on:  # Trainer advises --gradient_checkpointing False beside this setting, which does the same work.
                values["gradient_checkpointing"] = True
        elif name in ("cpu_offload", "offload_params") and is_on is not None:
            options += ["offload"] if is_on else []
            followed = is_on == ("offload" in options)
        elif name == "reshard_after_forward" and isinstance(value, bool | str) and is_on is not None:
            reshards = is_on
            followed = not reshards or strategy in (None, "full_shard", "hybrid_shard")
        elif name in ("sharding_strategy", "reshard_after_forward") and fsdp_strategy(str(value)) in FSDP_STRATEGIES:
            strategy = strategy or fsdp_strategy(str(value))
            followed = strategy == fsdp_strategy(str(value))
        else:
            raise UserError(shortened(f"--fsdp_config sets {key} {value}, which steadytune does not support."))
        if not followed:
            unused.append(key)
    options = [option for option in dict.fromkeys([strategy or "full_shard", *options]) if option != "true"]
    renamed = {} if reshards else {"full_shard": "shard_grad_op", "hybrid_shard": "hybrid_shard_zero2"}
    values["fsdp"] = " ".join(renamed.get(option, option) for option in options)
    if unused:
        notes["fsdp_config"] = f"In --fsdp_config, these have no effect: {', '.join(unused)}."


def _read_fsdp_config(source: str) -> dict[str, Any]:
    """Parse `source`, which is a JSON object or the path of one."""
    try:
        text = source if source.lstrip().startswith("{") else Path(checked_path("--fsdp_config", source)).read_bytes()
    except OSError as error:
        raise UserError(shortened(f"Cannot read --fsdp_config {source}: {error.strerror}.")) from None
    return json_object("--fsdp_config", text)


def fsdp_strategy(text: str) -> str:
    """Return the --fsdp name of a sharding strategy, which accelerate writes in capitals or as its number in torch."""
    numbered = {str(number): name for number, name in enumerate(FSDP_STRATEGIES, start=1)}
    return numbered.get(text, text.lower())


def apply_dtype(words: Words, values: Values, notes: Notes) -> None:
    """Turn on bf16 or fp16 in `values` as --dtype asks, unless something else has set the precision."""
    for name in sorted(words.keys() & _DTYPE_FLAGS):
        dtype = one_word(name, words[name])
        if dtype not in _PRECISIONS:
            raise UserError(f"--{name} {dtype:.40} is not supported. Choose from: {', '.join(_PRECISIONS)}.")
        precision, effect = _PRECISIONS[dtype], "has no effect: --bf16 or --fp16 sets the precision"
        if precision and precision not in values and not (values.get("bf16") or values.get("fp16")):
            values[precision] = True
            effect = f"runs as --{precision}"
        notes[name] = f"--{name} {dtype} {effect}. Trained weights are kept in fp32."


def note_differences_from_trl(words: Words, config: Config, notes: Notes) -> None:
    """Add notes on where a command that was written for TRL trains differently here: packing and the defaults."""
    if "packing" in words and switch_value("packing", words["packing"]):
        batch, accumulation = config.per_device_train_batch_size, config.gradient_accumulation_steps
        notes["packing"] += (
            f" TRL's batch counts packs, but here it counts examples: {batch} x {accumulation} = "
            f"{batch * accumulation} on each rank for an update. For as many tokens as in TRL, multiply "
            "--gradient_accumulation_steps by the number of examples that fit the max length."
        )
    if not any(name in words for name in _TRL_ONLY):
        return
    trl_defaults = {"train_on": "--train_on all (for chats)", "model_max_length": "--max_length 1024"}
    if config.precision == "fp32":
        trl_defaults["bf16"] = "--bf16"
    trl_defaults["learning_rate"] = "--learning_rate 2e-5"
    if config.lora:
        trl_defaults["lora_dropout"] = "--lora_dropout 0.05"
        trl_defaults["lora_target_modules"] = "--lora_target_modules q_proj v_proj (for most models)"
    if missing := [flag for name, flag in trl_defaults.items() if name not in config.given]:
        notes["trl"] = f"The defaults here are not TRL's. For those, add: {', '.join(missing)}."
