"""The model that a run began from, as a rerun finds it: pinned to its commit, or replaced by the run's checkpoint.

A checkpoint of a full fine-tune has the whole model. It stands in for the base only if the command names the base as
the run did, so a command that names another model is still refused.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import file_exists

from ..checkpoint import store
from ..checkpoint.files import holds_whole_model
from ..checkpoint.format import read_manifest
from ..checkpoint.run_state import BaseRecord, RunState
from ..config import Config
from ..distributed.world import World
from ..export.from_checkpoint import export_checkpoint
from ..file_names import is_config_or_tokenizer
from ..hashing import hash_file, hash_json
from ..model.architecture import Architecture, read_architecture
from ..model.loading.fetch import find_file
from ..model.loading.tokenizer import load_tokenizer
from ..model.prepare import PreparedModel
from . import candidates
from .given_adapter import checkpoint_with_embedding

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    record: BaseRecord
    full_run: RunState | None = None  # The full fine-tune that the command continues, if it names the same base.
    stand_in: Path | None = None  # Has the run's configuration and tokenizer, where the base has changed or gone.
    adapter: Path | None = None  # The checkpoint of a LoRA run whose frozen embedding replaces the base's.

    def pinned(self, config: Config) -> Config:
        """Return `config` pinned to the base's Hub commit, and to the checkpoint with the frozen embedding."""
        revision = self.record.commit or config.model_revision
        adapter = str(self.adapter) if self.adapter else config.lora_weight_path
        return replace(config, model_revision=revision, lora_weight_path=adapter)

    def for_reading(self, config: Config) -> Config:
        """Return `config` for reading the configuration and the tokenizer, from the stand-in if there is one."""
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
    """Return the base that the run began from, with the folder that stands in for it if it has changed or gone."""
    base = world.on_rank_zero(lambda: _recorded_base(config))
    state = base.full_run
    if state is None:
        return replace(base, adapter=checkpoint_with_embedding(config, world))
    if not world.on_rank_zero(lambda: _has_changed_or_gone(config, base.record, state)):
        return base
    # A finished run may have no checkpoint, and its export has the files.
    folder = Path(config.output_dir) if state.finished else candidates.choose_checkpoint(config, world)[0]
    if folder:
        logger.info("%s has changed or gone. The run has all of it in %s.", config.model_name_or_path, folder)
    return replace(base, stand_in=folder)


def _recorded_base(config: Config) -> Base:
    """Return the base as the continued run recorded it, if the command names it as that run did, or else as it is."""
    state = candidates.continued_state(config)
    if state is None or not _is_named_as_before(config, state):
        return Base(_new_record(config))
    is_lora = config.lora or state.identity.adapter
    return Base(state.base or _new_record(config), full_run=None if is_lora else state)


def _has_changed_or_gone(config: Config, record: BaseRecord, state: RunState) -> bool:
    """Return whether the base's files are no longer those of `record`. Its weights are not hashed here."""
    if not Path(state.identity.model.name).is_absolute():
        return not _is_on_hub_or_cached(config, record.commit)
    folder = Path(config.model_name_or_path)
    return not holds_whole_model(folder) or _hash_of_small_files(folder) != record.small_files


def _is_named_as_before(config: Config, state: RunState) -> bool:
    """Return whether the command names the same base and revision as the run of `state` did."""
    given, recorded = config.model_name_or_path, state.identity.model.name
    same_revision = config.model_revision == (state.base.revision if state.base else None)
    return same_revision and (given == recorded or candidates.names_recorded_path(given, recorded, state, config))


def _new_record(config: Config) -> BaseRecord:
    """Return a record of the base as it is now: the hash of a folder's small files, or the commit on the Hub."""
    folder = Path(config.model_name_or_path)
    if folder.is_dir():
        return BaseRecord(config.model_revision, small_files=_hash_of_small_files(folder))
    snapshot = _snapshot(config, config.model_revision)
    return BaseRecord(config.model_revision, commit=snapshot.name if snapshot else None)


def _hash_of_small_files(folder: Path) -> str:
    """Return one hash of the configuration, tokenizer and template files in `folder`."""
    paths = [path for path in folder.iterdir() if is_config_or_tokenizer(path.name) and path.is_file()]
    return hash_json({path.name: hash_file(path) for path in paths})


def _snapshot(config: Config, revision: str | None) -> Path | None:
    """Return the model's folder in the Hub's cache, which is named after the commit, or None if it is not found."""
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
    """Return `config` with `folder` in place of the base, and of its tokenizer unless another is named."""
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
    """Load a full fine-tune's model from its checkpoint alone. `load` prepares the model that its flags name.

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
    with world.fail_together():
        architecture = read_architecture(own_files)
        base = read_manifest(checkpoint).base
        if Path(base.name).is_absolute():  # The project's folder may have moved.
            base = replace(base, name=str(Path(config.model_name_or_path).resolve()))
        # With the EOS and the template that an export has, which may differ from those that labelled the data.
        tokenizer = load_tokenizer(replace(own_files, template="auto", chat_template_path=None, eos_token=None))
    model = load(own_files, architecture)
    base_identity = replace(model.identity.model, name=base.name, weights=base.fingerprint, digest=base.digest)
    identity = replace(model.identity, model=base_identity)
    return replace(model, base=base, identity=identity, assets=replace(model.assets, tokenizer=tokenizer))
