"""The peft adapter that a run goes on training: where it is, its settings as flags, and the check of its base."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ..checkpoint import store
from ..checkpoint.files import read_json
from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.model import NO_PARAMETERS
from ..distributed.world import World
from ..errors import UserError
from ..file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MANIFEST, MODEL_FORMATS, is_weight_file
from ..hashing import hash_file
from ..identity import ModelIdentity, is_language_part_of, weights_differ
from ..model.loading.fetch import explain_load_error, find_file
from ..model.loading.tokenizer import load_tokenizer
from ..model.lora.adapter_weights import base_flags, brings_frozen_embedding, read_lora_config, weights_file
from . import candidates

logger = logging.getLogger(__name__)

_DOWNLOADED = ["adapter_*", "tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "chat_template.*"]
# Our flag for each of peft's settings.
_SETTING_FLAGS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "bias": "lora_bias",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_LAYER_FLAGS = ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save")


def resolve_adapter(config: Config) -> Config:
    """Return `config` with an adapter to go on training, however it was named, in one standard form.

    In the result `model_name_or_path` is the base model, `lora_weight_path` is the adapter's folder, and the LoRA flags
    hold the adapter's settings. Where the weights are a checkpoint's, `init_from_checkpoint` names it as well.
    """
    as_model = _adapter_as_model(config)
    as_checkpoint = _adapter_as_checkpoint(config)
    as_path = _adapter_as_path(config)
    named = {folder.resolve() for folder in (as_model, as_checkpoint, as_path) if folder}
    continued = candidates.continued_state(config)
    if not named:
        config = _with_recorded_expert_targets(continued, config)
        return _with_recorded_expert_quantization(_adapter_flags(continued), config)
    if len(named) > 1:
        raise UserError(f"The flags name several adapters: {', '.join(sorted(map(str, named)))}. Name one.")
    (folder,) = named
    if config.output_dir and folder == Path(config.output_dir).resolve():
        raise UserError("--output_dir is the adapter's own folder, whose weights the run would replace. Name another.")

    settings = read_lora_config(folder)
    changes: dict[str, Any] = {flag: getattr(settings, name) for name, flag in _SETTING_FLAGS.items()}
    # Earlier releases ignored flags that contradict the adapter, so a run that has begun goes on as it is.
    saved_state = RunState.read(Path(config.output_dir)) if config.output_dir else None
    if continued and not (saved_state and saved_state.finished and saved_state.settings):
        changes |= dict.fromkeys(_LAYER_FLAGS, ())
    elif own := _differing_settings(config, settings, config.given):  # Layers are compared once there is a model.
        raise UserError(
            f"The adapter in {folder} has {own}, which cannot change. Give the same, or leave it out. For an adapter "
            "with other settings, start from the merged model."
        )
    changes |= {"use_lora": True, "lora_weight_path": str(folder)}
    changes["lora_dropout"] = config.given.get("lora_dropout", settings.lora_dropout)
    recorded = _adapter_flags(continued) if continued else trained_flags(folder)
    if config.q_lora is None:
        changes["q_lora"] = bool(recorded.get("q_lora"))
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
    resolved = _with_recorded_expert_quantization(recorded, replace(config, **changes))
    held = ", held in 4 bits" if resolved.q_lora else ""
    logger.info("The adapter in %s goes on %s%s.", folder, resolved.model_name_or_path, held)
    return resolved


def trained_flags(folder: Path) -> dict[str, Any]:
    """Return the flags that the adapter in `folder` was trained with, as far as steadytune recorded them."""
    return base_flags(folder) or _adapter_flags(RunState.read(folder))


def _with_recorded_expert_quantization(recorded: dict[str, Any], config: Config) -> Config:
    """Return `config` with --quantize_moe_experts as the adapter was trained under QLoRA, unless it is given."""
    if config.q_lora and recorded.get("q_lora") and config.quantize_moe_experts is None:
        return replace(config, quantize_moe_experts=recorded.get("quantize_moe_experts", False))
    return config


def _with_recorded_expert_targets(continued: RunState | None, config: Config) -> Config:
    """Return `config` with no adapters on the experts if the continued run had none, unless the flags name some."""
    adapter = continued.identity.adapter if continued else None
    if config.lora and adapter and adapter.experts_left_out and not config.lora_target_parameters:
        return replace(config, lora_target_parameters=NO_PARAMETERS)
    return config


def _adapter_flags(state: RunState | None) -> dict[str, Any]:
    adapter = state.identity.adapter if state else None
    return adapter.flags if adapter else {}


def _adapter_as_model(config: Config) -> Path | None:
    """Return the adapter's folder if --model_name_or_path names an adapter, downloading it if need be."""
    name = config.model_name_or_path
    folder = Path(name)
    if folder.is_dir():
        # A merged model that was saved over its adapter has both, and is then a whole model.
        whole = any(is_weight_file(path.name, MODEL_FORMATS) for path in folder.iterdir())
        return folder if (folder / ADAPTER_CONFIG).is_file() and not whole else None
    place = (config.cache_dir, config.model_revision)
    if find_file(name, "config.json", *place) or not find_file(name, ADAPTER_CONFIG, *place):
        return None
    return _download(name, config.model_revision, config.cache_dir)


def _adapter_as_checkpoint(config: Config) -> Path | None:
    """Return the folder with adapter_config.json at or in --init_from_checkpoint, if there is one."""
    if not config.init_from_checkpoint:
        return None
    folder = Path(config.init_from_checkpoint)
    # The checkpoints of one run all have the same settings.
    places = [folder, *sorted(folder.glob("checkpoint-*[0-9]"))]
    return next((place for place in places if (place / ADAPTER_CONFIG).is_file()), None)


def _adapter_as_path(config: Config) -> Path | None:
    """Return the adapter's folder that --lora_weight_path names, if any, downloading it if need be."""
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
        raise UserError(f"Cannot load an adapter from {name}: {explain_load_error(name, error)}") from None


def _checkpoint_with_weights(config: Config, folder: Path, named_as_checkpoint: bool) -> str | None:
    """Return the checkpoint to load the adapter's weights from, or None if peft's own file has them."""
    if named_as_checkpoint:
        given = Path(config.init_from_checkpoint or "")
        holds_checkpoints = any(given.glob("checkpoint-*")) or any(given.glob("global_step*"))
        return None if weights_file(given) and not holds_checkpoints else config.init_from_checkpoint
    if config.init_from_checkpoint:
        raise UserError(f"Give the adapter {folder} or --init_from_checkpoint {config.init_from_checkpoint}, not both.")
    if weights_file(folder) or config.resume_from_checkpoint:
        return None
    if not (folder / MANIFEST).is_file():
        raise UserError(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}.")
    return str(folder)


def _base_of(settings: Any, folder: Path) -> str:
    """Return the name or path of the base model that the adapter's `settings` name. Raise if it is not found."""
    base = settings.base_model_name_or_path
    if base and Path(base).name == "base" and (folder / "base" / "config.json").is_file():
        base = str(folder / "base")  # An export that brings its base, and may have been moved since.
    if not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise UserError(
            f"The base model of the adapter in {folder} is not found ({base or 'it names none'}). Give the base as "
            f"--model_name_or_path, and --lora_weight_path {folder}."
        )
    return base


def _differing_settings(config: Config, settings: Any, flags: Collection[str]) -> str:
    """Return the adapter's own values, as "--flag value", for those of `flags` that differ in `config`."""
    own = {flag: getattr(settings, name) for name, flag in _SETTING_FLAGS.items() if flag in flags}
    return ", ".join(f"--{flag} {value}" for flag, value in own.items() if getattr(config, flag) != value)


def checkpoint_with_embedding(config: Config, world: World) -> Path | None:
    """Return the checkpoint to take as --lora_weight_path, if a resumed LoRA run has a frozen embedding of its own.

    A script that resizes the vocabulary and then adds LoRA trains on rows that the base lacks. peft saves the whole
    embedding and head with such an adapter, and so do the checkpoints of a run that goes on from it.
    """
    if not config.lora or config.lora_weight_path:
        return None
    at_hand = world.on_rank_zero(lambda: list(filter(brings_frozen_embedding, _checkpoints_at_hand(config))))
    if not at_hand:
        return None
    state = world.on_rank_zero(lambda: candidates.continued_state(config))
    folder = world.on_rank_zero(lambda: _imported_by(state, at_hand))
    if folder is None:
        folder, _ = candidates.choose_checkpoint(config, world)
        # A run that imported a checkpoint without taking its embedding goes on without it.
        if folder not in at_hand or (state and not store.is_ours(folder)):
            return None
    with world.fail_together():
        # The adapter's own settings will apply, so a flag that differs would be ignored, even at its default.
        flags = [flag for flag in _SETTING_FLAGS.values() if flag != "lora_r" or config.lora_r]
        if own := _differing_settings(config, read_lora_config(folder), flags):
            raise UserError(f"The adapter in {folder} has {own}. Give the same to resume it.")
        if state is None:
            _refuse_fewer_tokens(config, folder)
    return folder


def _checkpoints_at_hand(config: Config) -> list[Path]:
    """Return the checkpoints in the output folder, and those at or in --resume_from_checkpoint."""
    folders = store.checkpoints(Path(config.output_dir)) if config.output_dir else []
    if config.resume_from_checkpoint:
        named = Path(config.resume_from_checkpoint)
        folders += [named, *store.checkpoints(named)]
    return folders


def _imported_by(state: RunState | None, folders: list[Path]) -> Path | None:
    """Return the one of `folders` whose adapter the run began from. A finished run may have none of its own."""
    adapter = state.identity.adapter if state else None
    for folder in folders:
        if adapter and (path := weights_file(folder)) and hash_file(path) == adapter.first_weights:
            return folder
    return None


def _refuse_fewer_tokens(config: Config, folder: Path) -> None:
    """Raise if the checkpoint has a tokenizer with more tokens than this run's. Its rows alone would not show that."""
    if not (folder / "tokenizer_config.json").is_file():
        return
    theirs = len(load_tokenizer(replace(config, tokenizer_name=str(folder))))
    ours = len(load_tokenizer(config))
    if theirs > ours:
        raise UserError(
            f"The tokenizer in {folder} has {theirs:,} tokens, and this run's has only {ours:,}. "
            f"Give --tokenizer_name {folder}."
        )


def check_given_adapter(config: Config, base: ModelIdentity) -> None:
    """Raise if --lora_weight_path names an adapter whose base has changed since it was trained."""
    if folder := config.lora_weight_path:
        how = f"as the model, with --lora_weight_path {folder}"
        check_adapter_base(Path(folder), base, config.model_revision, how)


def check_adapter_base(folder: Path, base: ModelIdentity, revision: str | None, how_to_name: str) -> None:
    """Refuse the loaded `base` if it has changed since the adapter in `folder` was trained on it.

    A base of another name or revision is the user's choice, and gets a warning. `how_to_name` ends the sentence "Name
    a base ..." for the command at hand. Nothing is known of the base of another trainer's adapter.
    """
    state = RunState.read(folder)
    if state is None or not weights_differ(saved := state.identity.model, base):
        return
    if is_language_part_of(saved.settings, base.settings) or is_language_part_of(base.settings, saved.settings):
        return  # The hashes of an image-text model cannot be compared with those of its language part.
    settings, trained_on = read_json(folder / ADAPTER_CONFIG), saved.name
    name, stated = _absolute_if_local(base.name), _absolute_if_local(str(settings.get("base_model_name_or_path")))
    if (folder / "base").is_dir() and name in (stated, _absolute_if_local(str(folder / "base"))):
        return  # The export brings a base of its own, which the run has converted or resized.
    same_revision = settings.get("revision") in (None, revision)
    if name in (trained_on, stated) and same_revision:
        raise UserError(
            f"The base of the adapter in {folder} has changed: {base.name} has other weights than the adapter was "
            f"trained on, as when a model is trained further in its folder. Name a copy of the earlier model "
            f"{how_to_name}; `steadytune checkpoint export` writes one from its checkpoint. To use the adapter on the "
            "new weights, copy those to another folder, and name that in the same way."
        )
    logger.warning("The adapter in %s was trained on %s, and %s has other weights.", folder, trained_on, base.name)


def _absolute_if_local(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name
