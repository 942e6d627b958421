"""Where a run's rows come from: files, folders, datasets by name, or Python objects."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...config import Config
from ...errors import UserError, one_line
from .files import File
from .folders import data_in, is_saved_dataset
from .in_memory import DatasetRows, given_rows
from .names import Renames
from .records import Record

logger = logging.getLogger(__name__)

_EVALUATION_SPLITS = ("test", "validation")


class Source(Protocol):
    """Its `str` is the name that messages give it."""

    def digest(self) -> str:
        """Changes when the content does."""

    def records(self, renames: Renames) -> Iterator[Record]: ...


class Group(NamedTuple):
    """What one --data_path stands for, and what one of --data_weights applies to."""

    name: str
    sources: Sequence[Source]


def training_groups(config: Config, rows: Any, cache: Path) -> list[Group]:
    if rows is not None:
        if config.data_path or config.dataset_name:
            raise UserError("Give the training data as rows, or with --data_path or --dataset_name, not both.")
        return [_alone(given_rows(rows, "the training rows"))]
    if config.dataset_name:
        return [_alone(_load_split(config.dataset_name, config.dataset_train_split, config))]
    if not config.data_path:
        raise UserError("Name the training data with --data_path or --dataset_name.")
    groups = [_at_path(path, [config.dataset_train_split], config, cache) for path in config.data_path]
    if config.dataset_train_split != "train" and not _sets_with_splits(config):
        raise UserError("--dataset_train_split needs --dataset_name, or a --data_path that has splits.")
    return groups


def evaluation_groups(config: Config, rows: Any, cache: Path) -> list[Group]:
    if rows is not None:
        if config.eval_data_path or config.eval_fraction or config.dataset_test_split:
            raise UserError(
                "Give the evaluation data as rows, or with --eval_data_path, --eval_fraction or --dataset_test_split, "
                "not both."
            )
        return [_alone(given_rows(rows, "the evaluation rows"))]
    if config.eval_data_path:
        return [_at_path(path, [*_EVALUATION_SPLITS, "train"], config, cache) for path in config.eval_data_path]
    names = _sets_with_splits(config)
    if config.dataset_test_split:
        if not names:
            raise UserError("--dataset_test_split needs --dataset_name, or a --data_path that has splits.")
        return [_alone(_load_split(name, config.dataset_test_split, config)) for name in names]
    if config.eval_strategy in (None, "no") or config.eval_fraction or config.validation_split_percentage:
        return []
    return [group for name in names for group in _usual_evaluation_split(name, config)]


def _alone(source: Source) -> Group:
    return Group(str(source), [source])


def _sets_with_splits(config: Config) -> list[str]:
    if config.dataset_name:
        return [config.dataset_name]
    return [path for path in config.data_path if Path(path, "dataset_dict.json").expanduser().is_file()]


def _usual_evaluation_split(name: str, config: Config) -> list[Group]:
    """TRL evaluates on the test split as soon as --eval_strategy is given."""
    splits = _load(name, None, config)
    trained_on = config.dataset_train_split.partition("[")[0]
    for split in _EVALUATION_SPLITS:
        if isinstance(splits, dict) and split in splits and split != trained_on:
            logger.info("The evaluation data is the %s split of %s.", split, name)
            return [_alone(DatasetRows(f"{name} ({split})", splits[split]))]
    return []


def _at_path(given: str, splits: Sequence[str], config: Config, cache: Path) -> Group:
    """`splits` are those to look for in a saved dataset, in order."""
    path = Path(given).expanduser()
    if path.is_dir() and not is_saved_dataset(path):
        own = (config.output_dir, config.cache_dir, config.logging_dir)
        paths = data_in(path, [cache, *(Path(folder).expanduser() for folder in own if folder)])
    elif path.is_dir() or path.is_file():
        paths = [path]
    else:
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"The data file {path} {cause}.")
    return Group(given, [_saved_split(each, splits) if each.is_dir() else File(each) for each in paths])


def _load_split(name: str, split: str, config: Config) -> Source:
    folder = Path(name).expanduser()
    if not is_saved_dataset(folder):
        return DatasetRows(f"{name} ({split})", _load(name, split, config))
    if split != "train" and not (folder / "dataset_dict.json").is_file():
        raise UserError(f"{name} was saved without splits, so it has no {split} split.")
    return _saved_split(folder, [split])


def _load(name: str, split: str | None, config: Config) -> Any:
    import datasets

    if is_saved_dataset(Path(name).expanduser()):
        return _load_saved(Path(name).expanduser())
    try:
        return datasets.load_dataset(name, config.dataset_config_name, split=split, cache_dir=config.cache_dir)
    except Exception as error:  # The library's failures share no base class.
        what = f"the {split} split" if split else "the splits"
        raise UserError(f"Cannot load {what} of --dataset_name {name}: {one_line(error)}") from None


def _load_saved(folder: Path) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:  # The library's failures share no base class.
        raise UserError(f"Cannot load the saved dataset {folder}: {one_line(error)}") from None


def _saved_split(folder: Path, splits: Sequence[str]) -> Source:
    loaded = _load_saved(folder)
    if not isinstance(loaded, dict):
        return DatasetRows(str(folder), loaded)
    split = next((split for split in splits if split in loaded), None)
    if split is None:
        raise UserError(f"{folder} has no {splits[0]} split. It has: {', '.join(loaded)}.")
    logger.info("Reading the %s split of %s, which has: %s.", split, folder, ", ".join(loaded))
    return DatasetRows(f"{folder} ({split})", loaded[split])
