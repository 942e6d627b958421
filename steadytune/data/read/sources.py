"""Where a run's rows come from: files, folders, datasets by name, or Python objects."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...config import Config
from ...errors import UserError, one_line
from ..cache import cache_root
from .files import File
from .folders import HELD_OUT_SPLITS, data_in, is_saved_dataset, split_of
from .in_memory import DatasetRows, given_rows
from .names import ReadOptions
from .records import Record

logger = logging.getLogger(__name__)

_Chooser = Callable[[Path, Config, list[Path]], list[Path]]


class Source(Protocol):
    """Its `str` is the name that messages give it."""

    def digest(self) -> str:
        """Changes when the content does."""

    def records(self, options: ReadOptions) -> Iterator[Record]: ...


class Group(NamedTuple):
    """What one --data_path stands for, and what one of --data_weights applies to."""

    name: str
    sources: Sequence[Source]


def training_groups(config: Config, rows: Any, trains: bool) -> list[Group]:
    """The rows of --data_path or --dataset_name. Without `trains`, they are only measured."""
    if rows is not None:
        if config.data_path or config.dataset_name:
            raise UserError("Give the training data as rows, or with --data_path or --dataset_name, not both.")
        return [_alone(given_rows(rows, "the training rows"))]
    if config.dataset_name:
        return [_alone(_split(config.dataset_name, [config.dataset_train_split], config))]
    if not config.data_path:
        raise UserError("Name the training data with --data_path or --dataset_name.")
    choose = _to_train_on if trains else _to_evaluate_on
    groups = [_at_path(path, [config.dataset_train_split], choose, config) for path in config.data_path]
    if config.dataset_train_split != "train" and not _sets_with_splits(config):
        raise UserError("--dataset_train_split needs --dataset_name, or a --data_path that has splits.")
    return groups


def evaluation_groups(config: Config, rows: Any) -> list[Group]:
    if rows is not None:
        if config.eval_data_path or config.eval_fraction or config.dataset_test_split:
            raise UserError(
                "Give the evaluation data as rows, or with --eval_data_path, --eval_fraction or --dataset_test_split, "
                "not both."
            )
        return [_alone(given_rows(rows, "the evaluation rows"))]
    if config.eval_data_path:
        splits = [*HELD_OUT_SPLITS, "train"]
        return [_at_path(path, splits, _to_evaluate_on, config) for path in config.eval_data_path]
    names = _sets_with_splits(config)
    if config.dataset_test_split:
        if not names:
            raise UserError("--dataset_test_split needs --dataset_name, or a --data_path that has splits.")
        return [_alone(_split(name, [config.dataset_test_split], config)) for name in names]
    if config.eval_strategy in (None, "no") or config.eval_fraction or config.validation_split_percentage:
        return []
    return [group for name in names for group in _usual_evaluation_split(name, config)]


def _alone(source: Source) -> Group:
    return Group(str(source), [source])


def _sets_with_splits(config: Config) -> list[str]:
    if config.dataset_name:
        return [config.dataset_name]
    return [path for path in config.data_path if Path(path, "dataset_dict.json").is_file()]


def _usual_evaluation_split(name: str, config: Config) -> list[Group]:
    """TRL evaluates on the test split as soon as --eval_strategy is given."""
    splits = _load(name, None, config)
    trained_on = config.dataset_train_split.partition("[")[0]
    for split in HELD_OUT_SPLITS:
        if isinstance(splits, dict) and split in splits and split != trained_on:
            logger.info("The evaluation data is the %s split of %s.", split, name)
            return [_alone(DatasetRows(f"{name} ({split})", splits[split]))]
    return []


def _at_path(given: str, splits: Sequence[str], choose: _Chooser, config: Config) -> Group:
    """Of a saved dataset, the first of `splits` that it has. Of a folder of files, those that `choose` keeps."""
    path = Path(given)
    if path.is_dir() and not is_saved_dataset(path):
        own = [Path(folder) for folder in (config.output_dir, config.cache_dir, config.logging_dir) if folder]
        own.append(cache_root(config.cache_dir))
        paths = data_in(path, own, partial(choose, path, config))
    elif path.is_dir() or path.is_file():
        paths = [path]
    else:
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"The data file {path} {cause}.")
    return Group(given, [_split(str(each), splits, config) if each.is_dir() else File(each) for each in paths])


def _to_train_on(folder: Path, config: Config, paths: list[Path]) -> list[Path]:
    """All but those that are named as a held-out split, or as evaluation data."""
    evaluated = {Path(path).resolve() for path in config.eval_data_path} - {folder.resolve(), *folder.resolve().parents}
    return [
        path
        for path in paths
        if split_of(path.relative_to(folder)) not in HELD_OUT_SPLITS
        and evaluated.isdisjoint([path.resolve(), *path.resolve().parents])
    ]


def _to_evaluate_on(folder: Path, config: Config, paths: list[Path]) -> list[Path]:
    """The test split, or else the validation split, where the folder holds training data too. Otherwise all of it."""
    splits = [split_of(path.relative_to(folder)) for path in paths]
    wanted = next((split for split in HELD_OUT_SPLITS if split in splits), None)
    has_training_data = "train" in splits or folder.resolve() in {Path(path).resolve() for path in config.data_path}
    if wanted is None or not has_training_data:
        return paths
    return [path for path, split in zip(paths, splits, strict=True) if split == wanted]


def _split(name: str, wanted: Sequence[str], config: Config) -> Source:
    """The first of the `wanted` splits that a dataset has. One that was saved without splits counts as train."""
    loaded = _load(name, wanted[0], config)
    if not is_saved_dataset(Path(name)):
        return DatasetRows(f"{name} ({wanted[0]})", loaded)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        raise UserError(f"{name} has no {wanted[0]} split. It has: {', '.join(splits)}.")
    if len(splits) > 1:
        logger.info("Reading the %s split of %s, which has: %s.", split, name, ", ".join(splits))
    return DatasetRows(f"{name} ({split})", splits[split])


def _load(name: str, split: str | None, config: Config) -> Any:
    """A saved dataset is loaded with all its splits."""
    import datasets

    try:
        if is_saved_dataset(Path(name)):
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, config.dataset_config_name, split=split, cache_dir=config.cache_dir)
    except Exception as error:  # The library's failures share no base class.
        what = f"the {split} split" if split else "the splits"
        raise UserError(f"Cannot load {what} of the dataset {name}: {one_line(error)}") from None
