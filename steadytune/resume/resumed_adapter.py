"""Finds the checkpoint that has a resumed LoRA run's frozen embedding, where that is not the base's.

A script that resizes the vocabulary and then adds LoRA trains on rows that the base lacks. peft saves the whole
embedding and head with such an adapter, and so do the checkpoints of a run that goes on from it. A resume takes them
from there, as it does for --lora_weight_path.
"""

from dataclasses import replace
from pathlib import Path

from ..checkpoint import store
from ..checkpoint.run_state import RunState
from ..config import Config
from ..distributed.world import World
from ..errors import UserError
from ..hashing import hash_file
from ..model.loading.tokenizer import load_tokenizer
from ..model.lora.adapter_weights import brings_frozen_embedding, read_settings, weights_file
from . import candidates
from .given_adapter import SETTING_FLAGS


def checkpoint_with_embedding(config: Config, world: World) -> Path | None:
    """The checkpoint to take as --lora_weight_path, or None if the flags and the base describe the whole model."""
    if not config.lora or config.lora_weight_path:
        return None
    at_hand = world.on_leader(lambda: list(filter(brings_frozen_embedding, _checkpoints_at_hand(config))))
    if not at_hand:
        return None
    state = world.on_leader(lambda: candidates.continued_state(config))
    folder = world.on_leader(lambda: _imported_by(state, at_hand))
    if folder is None:
        folder, _ = candidates.choose(config, world)
        # A run that imported a checkpoint without taking its embedding goes on without it.
        if folder not in at_hand or (state and not store.is_ours(folder)):
            return None
    with world.together():
        _refuse_other_flags(config, folder)
        if state is None:
            _refuse_fewer_tokens(config, folder)
    return folder


def _checkpoints_at_hand(config: Config) -> list[Path]:
    folders = store.checkpoints(Path(config.output_dir)) if config.output_dir else []
    if config.resume_from_checkpoint:
        named = Path(config.resume_from_checkpoint)
        folders += [named, *store.checkpoints(named)]
    return folders


def _imported_by(state: RunState | None, folders: list[Path]) -> Path | None:
    """The one of `folders` whose adapter the run began from. A finished run may have no checkpoint of its own."""
    adapter = state.identity.adapter if state else None
    for folder in folders:
        if adapter and (path := weights_file(folder)) and hash_file(path) == adapter.first_weights:
            return folder
    return None


def _refuse_other_flags(config: Config, folder: Path) -> None:
    """The adapter's own settings will apply, so a flag that differs would be ignored."""
    settings = read_settings(folder)
    saved = {flag: getattr(settings, name) for name, flag in SETTING_FLAGS.items()}
    if not config.lora_r:
        del saved["lora_r"]
    if others := [f"--{flag} {value}" for flag, value in saved.items() if getattr(config, flag) != value]:
        raise UserError(f"The adapter in {folder} has {', '.join(others)}. Give the same to resume it.")


def _refuse_fewer_tokens(config: Config, folder: Path) -> None:
    """Only a tokenizer in the checkpoint can tell the rows of added tokens from those that pad the vocabulary."""
    if not (folder / "tokenizer_config.json").is_file():
        return
    theirs = len(load_tokenizer(replace(config, tokenizer_name=str(folder))))
    ours = len(load_tokenizer(config))
    if theirs > ours:
        raise UserError(
            f"The tokenizer in {folder} has {theirs:,} tokens, and this run's has only {ours:,}. "
            f"Give --tokenizer_name {folder}."
        )
