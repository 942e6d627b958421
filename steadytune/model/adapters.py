"""Finds the peft adapter that a run goes on training, and reads its settings."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from ..config import Config
from ..config.lora import ADAPTER_CONFIG
from ..errors import UserError, one_line
from .adapter_weights import MANIFEST, WEIGHT_FILES, weights_file

logger = logging.getLogger(__name__)

_DOWNLOADED = ["adapter_*", "tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "chat_template.*"]
# Our flag for each of peft's settings.
_FLAGS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "bias": "lora_bias",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_LIST_FLAGS = {"target_modules": "lora_target_modules", "modules_to_save": "lora_modules_to_save"}
# These make an adapter depend on more than the token at hand, or add layers or biases to the base.
_UNSUPPORTED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "lora_bias", "megatron_config")
# Any other way of initializing an adapter also rewrites the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def resolve_adapter(config: Config) -> Config:
    """Turn the three ways of naming an adapter into one.

    In the result `model_name_or_path` is the base model, `lora_weight_path` is the adapter's folder, and the LoRA flags
    hold the adapter's settings. Where the weights are a checkpoint's, `init_from_checkpoint` names it as well.
    """
    as_model = _adapter_as_model(config)
    as_checkpoint = _adapter_as_checkpoint(config)
    as_path = _adapter_as_path(config)
    named = {folder.resolve() for folder in (as_model, as_checkpoint, as_path) if folder}
    if not named:
        return config
    if len(named) > 1:
        raise UserError(f"The flags name several adapters: {', '.join(sorted(map(str, named)))}. Name one.")
    (folder,) = named
    if config.output_dir and folder == Path(config.output_dir).resolve():
        raise UserError("--output_dir is the adapter's own folder, whose weights the run would replace. Name another.")

    settings = read_settings(folder)
    changes: dict[str, Any] = _own_flags(config, settings, folder) | {"use_lora": True, "lora_weight_path": str(folder)}
    if as_model:
        changes["model_name_or_path"] = _base_of(settings, folder)
        # For an adapter on the Hub, --model_revision was the adapter's own.
        asked = config.model_revision if Path(config.model_name_or_path).is_dir() else None
        changes["model_revision"] = asked or settings.revision
    elif settings.base_model_name_or_path == config.model_name_or_path:
        changes["model_revision"] = config.model_revision or settings.revision
    checkpoint = _checkpoint_with_weights(config, folder, bool(as_checkpoint))
    changes["init_from_checkpoint"] = checkpoint
    # A command that starts from a checkpoint and gives LoRA flags describes its run itself, tokenizer included.
    described = checkpoint and as_checkpoint and config.lora
    if (folder / "tokenizer_config.json").is_file() and not config.tokenizer_name and not described:
        changes["tokenizer_name"] = str(folder)
    resolved = replace(config, **changes)
    logger.info("Training the adapter in %s further, on %s.", folder, resolved.model_name_or_path)
    return resolved


def read_settings(folder: Path) -> Any:
    """peft's configuration of the adapter in `folder`."""
    from peft import LoraConfig

    try:
        raw = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if raw["peft_type"] != "LORA":
            raise UserError(f"{folder} is a {raw['peft_type']} adapter, and only LoRA and its variants can be trained.")
        settings = LoraConfig.from_pretrained(str(folder))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot read {folder / ADAPTER_CONFIG}: {one_line(error)}") from None
    if settings.task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"{folder} is an adapter for {raw['task_type']}, not for a causal language model.")
    if used := [name for name in _UNSUPPORTED if raw.get(name)]:
        raise UserError(f"The adapter in {folder} uses {', '.join(used)}, which steadytune cannot train.")
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise UserError(
            f"The adapter in {folder} began with {settings.init_lora_weights}, which changes the base's weights. Save "
            "it as a plain LoRA adapter first, with peft's save_pretrained(path_initial_model_for_weight_conversion=)."
        )
    return settings


def _adapter_as_model(config: Config) -> Path | None:
    name = config.model_name_or_path
    folder = Path(name)
    if folder.is_dir():
        # A merged model that was saved over its adapter has both, and is then a whole model.
        whole = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
        return folder if (folder / ADAPTER_CONFIG).is_file() and not whole else None
    if _on_hub(config, "config.json") or not _on_hub(config, ADAPTER_CONFIG):
        return None
    return _download(name, config.model_revision, config.cache_dir)


def _on_hub(config: Config, file: str) -> bool:
    try:
        cached_file(config.model_name_or_path, file, cache_dir=config.cache_dir, revision=config.model_revision)
    except (OSError, ValueError):  # Loading the model explains a name that is wrong.
        return False
    return True


def _adapter_as_checkpoint(config: Config) -> Path | None:
    if not config.init_from_checkpoint:
        return None
    folder = Path(config.init_from_checkpoint)
    # The checkpoints of one run all have the same settings.
    places = [folder, *sorted(folder.glob("checkpoint-*[0-9]"))]
    return next((place for place in places if (place / ADAPTER_CONFIG).is_file()), None)


def _adapter_as_path(config: Config) -> Path | None:
    if not config.lora_weight_path:
        return None
    folder = Path(config.lora_weight_path)
    if not folder.exists():
        folder = _download(config.lora_weight_path, None, config.cache_dir)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise UserError(f"--lora_weight_path {config.lora_weight_path} is no peft adapter: it has no {ADAPTER_CONFIG}.")
    return folder


def _download(name: str, revision: str | None, cache_dir: str | None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, cache_dir=cache_dir, allow_patterns=_DOWNLOADED))
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is no folder, and no adapter on the Hub: {one_line(error)[:200]}") from None


def _checkpoint_with_weights(config: Config, folder: Path, named_as_checkpoint: bool) -> str | None:
    """What `init_from_checkpoint` becomes: None where the adapter's own file has the weights to start from."""
    if named_as_checkpoint:
        given = Path(config.init_from_checkpoint or "")
        holds_checkpoints = any(given.glob("checkpoint-*")) or any(given.glob("global_step*"))
        return None if weights_file(given) and not holds_checkpoints else config.init_from_checkpoint
    if config.init_from_checkpoint:
        raise UserError(f"Give the adapter {folder} or --init_from_checkpoint {config.init_from_checkpoint}, not both.")
    if weights_file(folder) or config.resume_from_checkpoint:
        return None
    if not (folder / MANIFEST).is_file():
        raise UserError(f"The adapter in {folder} has no {WEIGHT_FILES[0]}.")
    return str(folder)


def _base_of(settings: Any, folder: Path) -> str:
    base = settings.base_model_name_or_path
    if base and Path(base).name == "base" and (folder / "base" / "config.json").is_file():
        base = str(folder / "base")  # An export that brings its base, and may have been moved since.
    if not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise UserError(
            f"The base model of the adapter in {folder} is not found ({base or 'it names none'}). Give the base as "
            f"--model_name_or_path, and --lora_weight_path {folder}."
        )
    return base


def _own_flags(config: Config, settings: Any, folder: Path) -> dict[str, Any]:
    """The adapter's settings as flags. Warns of the flags that ask for something else."""
    own = {flag: getattr(settings, name) for name, flag in _FLAGS.items()}
    overruled = [flag for flag, value in own.items() if getattr(config, flag) not in (value, getattr(Config, flag))]
    for name, flag in _LIST_FLAGS.items():
        own[flag] = ()  # peft also allows a pattern here, so these are read from the adapter's file when needed.
        if getattr(config, flag) and set(getattr(config, flag)) != set(getattr(settings, name) or ()):
            overruled.append(flag)
    if overruled:
        flags = ", ".join(f"--{flag}" for flag in overruled)
        logger.warning("The adapter in %s keeps its own settings, in place of %s.", folder, flags)
    return own
