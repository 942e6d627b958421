"""Where a run's rows come from: files, folders, datasets by name, or Python objects."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...config import Config
from ...errors import UserError, one_line
from ..cache import cache_root
from .files import File
from .folders import HELD_OUT_SPLITS, data_in, has_splits, is_saved_dataset, to_evaluate_on, to_train_on
from .in_memory import DatasetRows, given_rows
from .names import ReadOptions
from .records import Record

logger = logging.getLogger(__name__)


class Source(Protocol):
    """Its `str` is the name that messages give it."""

    def digest(self) -> str:
        """Changes when the content does."""

    def records(self, options: ReadOptions) -> Iterator[Record]: ...


class Group(NamedTuple):
    """What one --data_path stands for, and what one of --data_weights applies to."""

    name: str
    sources: Sequence[Source]
    paths: Sequence[Path] = ()  # The files and saved datasets that the sources read.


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
    groups = [_to_train_on(path, config) if trains else _to_measure(path, config) for path in config.data_path]
    if config.dataset_train_split != "train" and not _sets_with_splits(config):
        raise UserError("--dataset_train_split needs --dataset_name, or a --data_path that has splits.")
    return groups


def evaluation_groups(config: Config, rows: Any, training: Sequence[Group]) -> list[Group]:
    if rows is not None:
        if config.eval_data_path or config.eval_fraction or config.dataset_test_split:
            raise UserError(
                "Give the evaluation data as rows, or with --eval_data_path, --eval_fraction or --dataset_test_split, "
                "not both."
            )
        return [_alone(given_rows(rows, "the evaluation rows"))]
    if config.eval_data_path:
        trained = {path.resolve() for group in training for path in group.paths}
        return [_to_evaluate_on(path, trained, config) for path in config.eval_data_path]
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
    return [path for path in config.data_path if has_splits(Path(path))]


def _usual_evaluation_split(name: str, config: Config) -> list[Group]:
    """TRL evaluates on the test split as soon as --eval_strategy is given."""
    splits = _load(name, None, config)
    trained_on = config.dataset_train_split.partition("[")[0]
    for split in HELD_OUT_SPLITS:
        if isinstance(splits, dict) and split in splits and split != trained_on:
            logger.info("The evaluation data is the %s split of %s.", split, name)
            return [_alone(DatasetRows(f"{name} ({split})", splits[split]))]
    return []


def _to_train_on(given: str, config: Config) -> Group:
    """What one --data_path gives to a training run."""
    folder = Path(given)
    is_trained, is_evaluated = _names_within(folder, config.data_path), _names_within(folder, config.eval_data_path)

    def choose(paths: list[Path]) -> list[Path]:
        named = {path for path in paths if is_trained(path) or is_evaluated(path)}
        return [path for path in to_train_on(folder, paths, named) if not is_evaluated(path)]

    paths = _paths_at(folder, choose, is_trained, config)
    split = config.dataset_train_split
    return Group(given, [_split(str(path), [split], config) if path.is_dir() else File(path) for path in paths], paths)


def _to_evaluate_on(given: str, trained: set[Path], config: Config) -> Group:
    """What one --eval_data_path gives to a run that trains on the resolved paths `trained`."""
    folder = Path(given)
    is_named = _names_within(folder, config.eval_data_path)

    def choose(paths: list[Path]) -> list[Path]:
        trained_here = {path for path in paths if path.resolve() in trained}
        return to_evaluate_on(folder, paths, set(filter(is_named, paths)), trained_here, "--eval_data_path")

    def source(path: Path) -> Source:
        if not path.is_dir():
            return File(path)
        taken = config.dataset_train_split if path.resolve() in trained else None
        return _split(str(path), [split for split in HELD_OUT_SPLITS if split != taken], config, or_the_only=True)

    return Group(given, list(map(source, _paths_at(folder, choose, is_named, config))))


def _to_measure(given: str, config: Config) -> Group:
    """What one --data_path gives to `steadytune eval`."""
    folder = Path(given)
    is_named = _names_within(folder, config.data_path)

    def choose(paths: list[Path]) -> list[Path]:
        return to_evaluate_on(folder, paths, set(filter(is_named, paths)), None, "--data_path")

    def source(path: Path) -> Source:
        if not path.is_dir():
            return File(path)
        if "dataset_train_split" in config.given:
            return _split(str(path), [config.dataset_train_split], config)
        return _split(str(path), HELD_OUT_SPLITS, config, or_the_only=True)

    return Group(given, list(map(source, _paths_at(folder, choose, is_named, config))))


def _names_within(folder: Path, given: Iterable[str]) -> Callable[[Path], bool]:
    """A test of whether `given` names a path in `folder` more closely than by the folder: itself, or a subfolder."""
    whole = folder.resolve()
    named = {Path(path).resolve() for path in given} - {whole, *whole.parents}
    return lambda path: not named.isdisjoint([path.resolve(), *path.resolve().parents])


def _paths_at(
    path: Path, choose: Callable[[list[Path]], list[Path]], is_named: Callable[[Path], bool], config: Config
) -> list[Path]:
    """A file or a saved dataset itself, and of any other folder what `data_in` finds."""
    if path.is_dir() and not is_saved_dataset(path):
        own = [Path(folder) for folder in (config.output_dir, config.cache_dir, config.logging_dir) if folder]
        return data_in(path, [*own, cache_root(config.cache_dir)], choose, is_named)
    if not (path.is_dir() or path.is_file()):
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"The data file {path} {cause}.")
    return [path]


def _split(name: str, wanted: Sequence[str], config: Config, or_the_only: bool = False) -> Source:
    """The first of the `wanted` splits that a dataset has. One that was saved without splits counts as train.

    With `or_the_only`, a saved dataset that has a single split gives that one, whatever its name.
    """
    loaded = _load(name, wanted[0], config)
    if not is_saved_dataset(Path(name)):
        return DatasetRows(f"{name} ({wanted[0]})", loaded)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    if or_the_only and len(splits) == 1:
        wanted = list(splits)
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        advice = f" To read one of them, give its own folder, as in {Path(name, [*splits][-1])}." if splits else ""
        raise UserError(f"{name} has no {' or '.join(wanted)} split. It has: {', '.join(splits)}.{advice}")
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
