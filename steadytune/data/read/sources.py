"""Where a run's rows come from: files, folders, datasets by name, or Python objects."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ...config import Config
from ...errors import UserError, one_line
from ...hashing import new_hash
from .files import BATCH_ROWS, File, read_batches
from .folders import HELD_OUT_SPLITS, DataFolder, has_splits, is_saved_dataset
from .names import ReadOptions
from .records import MAX_ROW_CHARS, TOO_LONG, BadRow, Record, row_place

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetRows:
    name: str
    dataset: Any

    def digest(self) -> str:
        """Return a hash of the rows themselves. A view shares its parent's files, and may have a random fingerprint."""
        digest = new_hash()
        for table in self._arrow_batches():
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table.combine_chunks())
            digest.update(sink.getvalue())
        return digest.hexdigest()

    def records(self, options: ReadOptions) -> Iterator[Record]:
        return read_batches(self._arrow_batches())

    def _arrow_batches(self) -> Iterator[pa.Table]:
        view = self.dataset.format
        columns = None if view["output_all_columns"] else view["columns"]
        return self.dataset.with_format("arrow", columns=columns).iter(BATCH_ROWS)


@dataclass(frozen=True)
class ListedRows:
    """A list of dicts. Each is read as its JSON text, so it means what it would in a file and is never changed."""

    name: str
    rows: Sequence[Any]

    def digest(self) -> str:
        digest = new_hash()
        for row in self.rows:
            digest.update(f"{_as_json(row)}\n".encode(errors="surrogatepass"))
        return digest.hexdigest()

    def records(self, options: ReadOptions) -> Iterator[Record]:
        for number, row in enumerate(self.rows):
            value = _as_json(row)
            yield Record(row_place(number), value, len(str(value)))


# Each has a `name` for messages, a `digest` of its content, and `records`.
Source = File | DatasetRows | ListedRows


class Group(NamedTuple):
    """The sources of one --data_path, to which one of --data_weights applies."""

    name: str
    sources: Sequence[Source]
    paths: Sequence[Path] = ()  # The files and saved datasets that the sources read.


def training_groups(config: Config, rows: Any, trains: bool) -> list[Group]:
    """Return the sources of `rows`, --dataset_name or --data_path. `trains` is false under `steadytune eval`."""
    if rows is not None:
        if config.data_path or config.dataset_name:
            raise UserError("Give the training data as rows, or with --data_path or --dataset_name, not both.")
        return [_group_of_one(_in_memory_source(rows, "the training rows"))]
    if config.dataset_name:
        return [_group_of_one(_load_split(config.dataset_name, [config.dataset_train_split], config))]
    if not config.data_path:
        raise UserError("Name the training data with --data_path or --dataset_name.")
    if trains:
        groups = [_training_group(path, config) for path in config.data_path]
    else:
        groups = [_evaluation_group(path, None, config) for path in config.data_path]
    if config.dataset_train_split != "train" and not _datasets_with_splits(config):
        raise UserError("--dataset_train_split needs --dataset_name, or a --data_path that has splits.")
    return groups


def evaluation_groups(config: Config, rows: Any, training: Sequence[Group]) -> list[Group]:
    """Return the sources to evaluate on, from `rows` or the flags. `training` tells which files are trained on."""
    if rows is not None:
        if config.eval_data_path or config.eval_fraction or config.dataset_test_split:
            raise UserError(
                "Give the evaluation data as rows, or with --eval_data_path, --eval_fraction or --dataset_test_split, "
                "not both."
            )
        return [_group_of_one(_in_memory_source(rows, "the evaluation rows"))]
    if config.eval_data_path:
        trained = {path.resolve() for group in training for path in group.paths}
        return [_evaluation_group(path, trained, config) for path in config.eval_data_path]
    names = _datasets_with_splits(config)
    if config.dataset_test_split:
        if not names:
            raise UserError("--dataset_test_split needs --dataset_name, or a --data_path that has splits.")
        return [_group_of_one(_load_split(name, [config.dataset_test_split], config)) for name in names]
    if config.eval_strategy in (None, "no") or config.eval_fraction or config.validation_split_percentage:
        return []
    return [group for name in names for group in _default_evaluation_split(name, config)]


def _group_of_one(source: Source) -> Group:
    return Group(source.name, [source])


def _datasets_with_splits(config: Config) -> list[str]:
    """Return --dataset_name, or else those of --data_path that are saved datasets with splits."""
    if config.dataset_name:
        return [config.dataset_name]
    return [path for path in config.data_path if has_splits(Path(path))]


def _default_evaluation_split(name: str, config: Config) -> list[Group]:
    """Return the dataset's test or else validation split, if it has one, as TRL takes under --eval_strategy."""
    splits = _load_dataset(name, None, config)
    trained_on = config.dataset_train_split.partition("[")[0]
    for split in HELD_OUT_SPLITS:
        if isinstance(splits, dict) and split in splits and split != trained_on:
            logger.info("The evaluation data is the %s split of %s.", split, name)
            return [_group_of_one(DatasetRows(f"{name} ({split})", splits[split]))]
    return []


def _training_group(given: str, config: Config) -> Group:
    """Return the sources to train on that one --data_path stands for."""
    paths = DataFolder(Path(given), config).choose_for_training() if _is_data_folder(given) else [Path(given)]
    split = config.dataset_train_split
    sources = [_load_split(str(path), [split], config) if path.is_dir() else File(path) for path in paths]
    return Group(given, sources, paths)


def _evaluation_group(given: str, trained: set[Path] | None, config: Config) -> Group:
    """Return the sources to evaluate on that one path stands for. `trained` is as for `choose_for_evaluation`."""
    paths = DataFolder(Path(given), config).choose_for_evaluation(trained) if _is_data_folder(given) else [Path(given)]
    sources: list[Source] = []
    for path in paths:
        if not path.is_dir():
            sources.append(File(path))
        elif trained is None and "dataset_train_split" in config.given:
            sources.append(_load_split(str(path), [config.dataset_train_split], config))
        else:
            trained_split = config.dataset_train_split if path.resolve() in (trained or ()) else None
            held_out = [split for split in HELD_OUT_SPLITS if split != trained_split]
            sources.append(_load_split(str(path), held_out, config, or_the_only=True))
    return Group(given, sources)


def _is_data_folder(given: str) -> bool:
    """Return whether the path is a folder to search, and not a file or a saved dataset. Raise if it is none of them."""
    path = Path(given)
    if not (path.is_dir() or path.is_file()):
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"The data file {path} {cause}.")
    return path.is_dir() and not is_saved_dataset(path)


def _load_split(name: str, wanted: Sequence[str], config: Config, or_the_only: bool = False) -> Source:
    """Load the first of the `wanted` splits that a dataset has. One that was saved without splits counts as train.

    With `or_the_only`, a saved dataset that has a single split gives that one, whatever its name.
    """
    loaded = _load_dataset(name, wanted[0], config)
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


def _load_dataset(name: str, split: str | None, config: Config) -> Any:
    """Load a dataset by name or path with `datasets`. A saved one comes with all its splits, whatever `split` is."""
    import datasets

    try:
        if is_saved_dataset(Path(name)):
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, config.dataset_config_name, split=split, cache_dir=config.cache_dir)
    except Exception as error:  # The library's failures share no base class.
        what = f"the {split} split" if split else "the splits"
        raise UserError(f"Cannot load {what} of the dataset {name}: {one_line(error)}") from None


def _in_memory_source(rows: Any, name: str) -> DatasetRows | ListedRows:
    if isinstance(rows, list | tuple):
        return ListedRows(name, rows)
    import datasets

    if isinstance(rows, datasets.DatasetDict):
        raise UserError(f"{name} is a DatasetDict. Pass one of its splits: {', '.join(map(str, rows))}.")
    if not isinstance(rows, datasets.Dataset):
        raise UserError(f"Give {name} as a datasets.Dataset or a list of dicts, not as {type(rows).__name__}.")
    if rows.format["type"] == "custom":
        # A transform may be random, so it runs once, for both the cache's key and the tokens.
        return ListedRows(name, list(rows))
    return DatasetRows(name, rows)


def _as_json(row: Any) -> str | BadRow:
    try:
        text = json.dumps(row, ensure_ascii=False, default=_as_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        return BadRow(f"the row cannot be written as JSON: {one_line(error)}")
    return text if len(text) <= MAX_ROW_CHARS else BadRow(TOO_LONG)


def _as_json_value(value: Any) -> Any:
    """Convert a value that `json` cannot write, such as an array, into one that it can."""
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # A date or an image does no harm in a field that is not used, and as an object it cannot pass for text.
    return {"python_type": type(value).__name__}
