"""The model that a run began from, as a rerun finds it: pinned to its commit, or replaced by the run's checkpoint.

A checkpoint of a full fine-tune has the whole model. It stands in for the base only if the command names the base as
the run did, so a command that names another model is still refused.

Finds the checkpoint that has a resumed LoRA run's frozen embedding, where that is not the base's.

A script that resizes the vocabulary and then adds LoRA trains on rows that the base lacks. peft saves the whole
embedding and head with such an adapter, and so do the checkpoints of a run that goes on from it. A resume takes them
from there, as it does for --lora_weight_path.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import file_exists

from ..checkpoint import store
from ..checkpoint.manifest import read_manifest
from ..checkpoint.model_files import holds_whole_model
from ..checkpoint.run_state import BaseRecord, RunState
from ..config import Config
from ..distributed.world import World
from ..errors import UserError
from ..export.from_checkpoint import export_checkpoint
from ..file_names import is_companion
from ..hashing import hash_file, hash_json
from ..model.architecture import Architecture, read_architecture
from ..model.loading.fetch import find_file
from ..model.loading.tokenizer import load_tokenizer
from ..model.lora.adapter_weights import brings_frozen_embedding, read_settings, weights_file
from ..model.prepare import PreparedModel
from . import candidates
from .given_adapter import SETTING_FLAGS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    record: BaseRecord
    full_run: RunState | None = None  # The full fine-tune that the command continues, if it names the same base.
    stand_in: Path | None = None  # Has the run's configuration and tokenizer, where the base has changed or gone.
    adapter: Path | None = None  # The checkpoint of a LoRA run whose frozen embedding replaces the base's.

    def pinned(self, config: Config) -> Config:
        """The flags under which to load the model that the run began from."""
        revision = self.record.commit or config.model_revision
        adapter = str(self.adapter) if self.adapter else config.lora_weight_path
        return replace(config, model_revision=revision, lora_weight_path=adapter)

    def for_reading(self, config: Config) -> Config:
        """The flags under which to read the configuration and the tokenizer."""
        if self.stand_in is None or self.full_run is None:
            return config
        # Those files have the run's template as their own, and the template's end token as their EOS.
        reading = replace(_reading_from(self.stand_in, config), eos_token=self.record.eos_token)
        if source := config.chat_template_path:
            went_with_base = Path(source).resolve().is_relative_to(Path(config.model_name_or_path).resolve())
            return replace(reading, chat_template_path=str(self.stand_in)) if went_with_base else reading
        if config.template == "auto":
            return replace(reading, template=self.full_run.label_flags.get("template", "auto"))
        return reading


def find_base(config: Config, world: World) -> Base:
    base, is_lost = world.on_rank_zero(lambda: _look(config))
    if not is_lost:
        return replace(base, adapter=checkpoint_with_embedding(config, world))
    out = Path(config.output_dir)
    finished = base.full_run and base.full_run.finished  # So it has no checkpoint, and its model has the files.
    folder = out if finished else candidates.choose(config, world)[0]
    if folder:
        logger.info("%s has changed or gone. The run has all of it in %s.", config.model_name_or_path, folder)
    return replace(base, stand_in=folder)


def _look(config: Config) -> tuple[Base, bool]:
    """The base, and whether a checkpoint must stand in for it."""
    state = candidates.continued_state(config)
    if state is None or not _is_named_as_before(config, state):
        return Base(_new_record(config)), False
    record = state.base or _new_record(config)
    if config.lora or state.identity.adapter:
        return Base(record), False
    if Path(state.identity.model.name).is_absolute():
        folder = Path(config.model_name_or_path)
        is_lost = not holds_whole_model(folder) or _hash_of_small_files(folder) != record.small_files
    else:
        is_lost = not _is_on_hub_or_cached(config, record.commit)
    return Base(record, state), is_lost


def _is_named_as_before(config: Config, state: RunState) -> bool:
    given, recorded = config.model_name_or_path, state.identity.model.name
    same_revision = config.model_revision == (state.base.revision if state.base else None)
    return same_revision and (given == recorded or candidates.names_again(given, recorded, state, config))


def _new_record(config: Config) -> BaseRecord:
    folder = Path(config.model_name_or_path)
    if folder.is_dir():
        return BaseRecord(config.model_revision, small_files=_hash_of_small_files(folder))
    snapshot = _snapshot(config, config.model_revision)
    return BaseRecord(config.model_revision, commit=snapshot.name if snapshot else None)


def _hash_of_small_files(folder: Path) -> str:
    paths = [path for path in folder.iterdir() if is_companion(path.name) and path.is_file()]
    return hash_json({path.name: hash_file(path) for path in paths})


def _snapshot(config: Config, revision: str | None) -> Path | None:
    """The model's folder in the Hub's cache, which is named after the commit."""
    path = find_file(config.model_name_or_path, "config.json", config.cache_dir, revision)
    return path.parent if path else None


def _is_on_hub_or_cached(config: Config, commit: str | None) -> bool:
    snapshot = _snapshot(config, commit)
    if snapshot is None:
        return False
    with suppress(Exception):  # The Hub's client raises many kinds, offline and for a repository that is closed.
        return holds_whole_model(snapshot) or file_exists(config.model_name_or_path, "config.json", revision=commit)
    return False


def _reading_from(folder: Path, config: Config) -> Config:
    tokenizer = None if config.tokenizer_name == config.model_name_or_path else config.tokenizer_name
    return replace(
        config, model_name_or_path=str(folder), model_revision=None, config_name=None, tokenizer_name=tokenizer
    )


def load_without_base(
    checkpoint: Path,
    config: Config,
    load: Callable[[Config, Architecture], PreparedModel],
    world: World,
    stack: ExitStack,
) -> PreparedModel:
    """The model of a full fine-tune from its checkpoint alone. `load` prepares the model that its flags name.

    Ranks share the weights that they load by mapping one set of files, so the checkpoint is first written as a model.
    That folder goes when `stack` closes.
    """
    folder = store.draft_folder(Path(config.output_dir), "base")
    if world.is_rank_zero:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
    world.on_rank_zero(
        lambda: export_checkpoint(checkpoint, folder, None, False, config.trust_remote_code, check=False)
    )
    own_files = replace(_reading_from(folder, config), tokenizer_name=None)
    with world.together():
        architecture = read_architecture(own_files)
        base = read_manifest(checkpoint).base
        if Path(base.name).is_absolute():  # The project's folder may have moved.
            base = replace(base, name=str(Path(config.model_name_or_path).resolve()))
        # With the EOS and the template that an export has, which may differ from those that labelled the data.
        tokenizer = load_tokenizer(replace(own_files, template="auto", chat_template_path=None, eos_token=None))
    model = load(own_files, architecture)
    of_model = replace(model.identity.model, name=base.name, weights=base.fingerprint, digest=base.digest)
    identity = replace(model.identity, model=of_model)
    return replace(model, base=base, identity=identity, assets=replace(model.assets, tokenizer=tokenizer))


def checkpoint_with_embedding(config: Config, world: World) -> Path | None:
    """The checkpoint to take as --lora_weight_path, or None if the flags and the base describe the whole model."""
    if not config.lora or config.lora_weight_path:
        return None
    at_hand = world.on_rank_zero(lambda: list(filter(brings_frozen_embedding, _checkpoints_at_hand(config))))
    if not at_hand:
        return None
    state = world.on_rank_zero(lambda: candidates.continued_state(config))
    folder = world.on_rank_zero(lambda: _imported_by(state, at_hand))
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
