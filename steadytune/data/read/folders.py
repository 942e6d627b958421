"""Finds the data in a folder, and names everything else in it.

Tells from their names which of a folder's files to train on, and which to evaluate on.

A name is plainly a split if it is one of the Hub's keywords, as in `test.jsonl`, `dev/` and
`test-00000-of-00002.parquet`, or if it differs from a training file's name only in such a keyword, as `chats_val.jsonl`
does from `chats_train.jsonl`. The Hub also takes `web_dev.jsonl` for a split, and `testset.jsonl` for training data.
Such names are ambiguous, and the user is asked.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from ...errors import RefusedData, UserError
from ..result_file import LABEL_FIELDS, PREDICTION_FIELDS, is_result_file
from .files import format_stem, format_suffix

logger = logging.getLogger(__name__)

_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather")
_ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *_ARROW_SUFFIXES)
_DATASET_INFO = "dataset_info.json"
_NOTES = re.compile(r"(readme|license|licence|notice|copying|changelog|requirements)\b", re.IGNORECASE)
# A folder that holds one of these is a run's output, a model or a cache of tokens.
_SIGNS_OF_OUTPUT = re.compile(
    r"trainer_state\.json|adapter_config\.json|examples\.arrow|checkpoint-\d+|(pytorch_)?model.*\.(safetensors|bin)"
    r"|steadytune_files\.json"
)
# What a run, or saving a model, leaves in its output folder.
_OUTPUT_NAMES = re.compile(
    r"(trainer_state|(adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab"
    r"|.*\.index|(all|train|eval)_results|steadytune_files)\.json|merges\.txt"
    r"|checkpoint-\d+.*|moved-aside.*|merged|runs|wandb|mlruns"
)
_OUTPUT = "a run's output, a model or a cache"
_DOWNLOADS = ("models--", "datasets--")
_SHOWN = 10


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    is_one_split = (folder / "state.json").is_file() and (folder / _DATASET_INFO).is_file()
    return is_one_split or has_splits(folder)


def has_splits(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it for a `DatasetDict`."""
    return (folder / "dataset_dict.json").is_file()


def data_in(
    folder: Path,
    written_to: Iterable[Path],
    choose: Callable[[list[Path]], list[Path]],
    is_named: Callable[[Path], bool],
) -> list[Path]:
    """The data files and saved datasets below `folder`, by path.

    `written_to` are this run's output and caches. `choose` keeps those that are of the wanted split. It may keep none
    if the flag that gave the folder reads some of its files anyway, which `is_named` tells.
    """
    walk = _Walk(folder, {path.resolve() for path in written_to})
    found = list(walk.entries(folder))
    # Beside other data, these are more often a copy of it or notes on it than part of it.
    for kind, is_of_kind in (("--dump_labels output", _is_label_dump), ("text", _is_text)):
        doubtful = set(filter(is_of_kind, found))
        if len(doubtful) < len(found):
            walk.skipped[f"{kind} beside other data, read only if you name the file"] = sorted(doubtful)
            found = [path for path in found if path not in doubtful]
    copies = _arrow_copies(found)
    walk.skipped["Arrow beside a file of the same name, read only if you name it"] = sorted(copies)
    found = [path for path in found if path not in copies]
    chosen = choose(found)
    left = set(found) - set(chosen)
    walk.skipped["named by itself"] = sorted(filter(is_named, left))
    walk.skipped["of another split, read only if you name it"] = sorted(filterfalse(is_named, left))
    skipped = "".join(
        f" Skipped ({reason}): {listing(paths, folder)}." for reason, paths in walk.skipped.items() if paths
    )
    if not chosen and not any(map(is_named, left)):
        kinds = ", ".join([*_ROW_SUFFIXES, ".txt"])
        raise UserError(f"The folder {folder} holds no data files to read ({kinds}; plain, .gz or .zst).{skipped}")
    logger.info("The data in %s is %s.%s", folder, listing(chosen, folder) or "all named by itself", skipped)
    return chosen


def _is_text(path: Path) -> bool:
    return path.is_file() and format_suffix(path) == ".txt"


def _is_label_dump(path: Path) -> bool:
    return is_result_file(path, LABEL_FIELDS)


def _arrow_copies(paths: list[Path]) -> set[Path]:
    """The Arrow files that were most likely converted from another of `paths`, as a.arrow from a.jsonl."""
    arrow = {path for path in paths if format_suffix(path) in _ARROW_SUFFIXES}
    others = {(path.parent, format_stem(path)) for path in paths if path not in arrow}
    return {path for path in arrow if (path.parent, format_stem(path)) in others}


class _Walk:
    def __init__(self, root: Path, written_to: set[Path]) -> None:
        self._written_to = written_to
        self._seen = {root.resolve()}
        self._root = root
        self.skipped: dict[str, list[Path]] = defaultdict(list)

    def entries(self, folder: Path) -> Iterator[Path]:
        # The folder that the user named is read even if it is an output folder, all but what runs leave there.
        beside_output = folder == self._root and self._is_output(folder)
        for path in _children(folder):
            if beside_output and _OUTPUT_NAMES.fullmatch(path.name):
                self.skipped[_OUTPUT].append(path)
            elif reason := self._reason_to_skip(path):
                self.skipped[reason].append(path)
            elif path.is_dir() and not is_saved_dataset(path):
                self._seen.add(path.resolve())
                yield from self.entries(path)
            else:
                yield path

    def _reason_to_skip(self, path: Path) -> str | None:
        if path.name.startswith(".") or path.name == "__MACOSX":
            return "hidden"
        if not path.exists():
            return "a broken link"
        if path.is_dir():
            return self._reason_to_skip_folder(path)
        suffix = format_suffix(path)
        if (
            not path.is_file()
            or suffix not in (*_ROW_SUFFIXES, ".txt")
            or (suffix == ".txt" and _NOTES.match(path.name))
            or path.name == _DATASET_INFO
        ):
            return "not data"
        if suffix == ".arrow" and self._is_datasets_cache(path):
            return _OUTPUT
        if is_result_file(path, PREDICTION_FIELDS):
            return "--predictions output"
        return None

    def _is_datasets_cache(self, file: Path) -> bool:
        """Whether `datasets` wrote this Arrow file for `map`, or for `load_dataset` in a folder that was not named."""
        return file.name.startswith("cache-") or (file.parent != self._root and (file.parent / _DATASET_INFO).exists())

    def _reason_to_skip_folder(self, folder: Path) -> str | None:
        target = folder.resolve()
        root = self._root.resolve()
        links_back = folder.is_symlink() and (target.is_relative_to(root) or root.is_relative_to(target))
        if links_back or target in self._seen:
            return "a second way to the same folder"
        if folder.name.startswith(_DOWNLOADS) or self._is_output(folder):
            return _OUTPUT
        return None

    def _is_output(self, folder: Path) -> bool:
        if folder.resolve() in self._written_to:
            return True
        return any(_SIGNS_OF_OUTPUT.fullmatch(path.name) for path in _children(folder))


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def listing(paths: list[Path], folder: Path | None = None) -> str:
    """The first few paths for a message, relative to `folder` if there is one."""
    names = ", ".join(str(path.relative_to(folder) if folder else path) for path in paths[:_SHOWN])
    return names if len(paths) <= _SHOWN else f"{names} and {len(paths) - _SHOWN:,} more"


HELD_OUT_SPLITS = ("test", "validation")
_AMBIGUOUS = "ambiguous"
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]{4,}$)?|([-_. ](part|shard)?[-_]?\d+)+$")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD = re.compile(r"[^\W\d_]+")
# A keyword alone or in a compound: "testset" and "minival", but not "latest" or "device".
_COMPOUND = r"\b(my|mini|train|dev|val|test)?({})(data|split|file|case|sample|example)?(set)?s?\b"
_SUGGESTS_HELD_OUT = re.compile(_COMPOUND.format("test(ing)?|eval(uation)?|val(id(ation|ate)?)?|dev|h[eo]ld ?out"))
_SUGGESTS_TRAINING = re.compile(_COMPOUND.format("train(ing|val|dev)?"))


def to_train_on(folder: Path, paths: list[Path], named: Collection[Path]) -> list[Path]:
    """Choose the training data among `paths`, which are in `folder`: all that is not held out.

    `named` are those that a flag names by themselves, which settles what they are.
    """
    splits = _splits(folder, paths)
    _refuse_ambiguous(
        folder,
        [path for path in paths if splits[path] == _AMBIGUOUS and path not in named],
        "Add each to --data_path to train on it, or to --eval_data_path to evaluate on it, or move it out of the "
        "folder.",
    )
    return [path for path in paths if splits[path] is None]


def to_evaluate_on(
    folder: Path, paths: list[Path], named: Collection[Path], trained: Collection[Path] | None, flag: str
) -> list[Path]:
    """Choose the test split, or else the validation split, if `folder` holds training data too. Otherwise all of it.

    `trained` are the paths that this run trains on. None stands for an earlier run, which may have trained on any
    file that is not held out. `named` is as for `to_train_on`, and `flag` is the one that gave the folder.
    """
    splits = _splits(folder, paths)
    training = [path for path in paths if splits[path] not in HELD_OUT_SPLITS and _suggests_training(path, folder)]
    # A dataset with a single split calls it "train", whatever it is for.
    has_training_data = bool(trained) or 0 < len(training) < len(paths)
    may_have_been_trained_on = trained is None and len({splits[path] for path in paths}) > 1
    if not (has_training_data or may_have_been_trained_on):
        return paths
    left = [path for path in paths if path not in (trained or ())]
    advice = f"Give {flag} the files to evaluate on, in place of the folder."
    _refuse_ambiguous(folder, [path for path in left if splits[path] == _AMBIGUOUS and path not in named], advice)
    for split in HELD_OUT_SPLITS:
        if chosen := [path for path in left if splits[path] == split]:
            return chosen
    if saved := [path for path in paths if any((path / split).is_dir() for split in HELD_OUT_SPLITS)]:
        return saved  # Each is a saved dataset, of which only the held-out split is read.
    if not named:
        raise RefusedData(
            f"{folder} holds training data, and no test or validation split beside it: {listing(paths, folder)}. "
            f"{advice}"
        )
    return []


def _refuse_ambiguous(folder: Path, paths: list[Path], advice: str) -> None:
    if paths:
        raise RefusedData(
            f"In {folder}, the name does not tell whether these are held out from training: {listing(paths)}. {advice}"
        )


def _splits(folder: Path, paths: list[Path]) -> dict[Path, str | None]:
    """For each path, the held-out split that its name or a folder's name plainly gives, or `_AMBIGUOUS`, or None."""
    names = {path: _names(path, folder) for path in paths}
    all_names = {name for own in names.values() for name in own}
    in_lower_case = {name.lower() for name in all_names}
    split_of = {name: _split_of(name, in_lower_case) for name in all_names}
    splits = {}
    for path in paths:
        found = {split_of[name] for name in names[path]}
        splits[path] = next((split for split in (*HELD_OUT_SPLITS, _AMBIGUOUS) if split in found), None)
    return splits


def _names(path: Path, folder: Path) -> list[str]:
    """The names on the way from `folder` to `path`, without the file's suffixes and the numbers of shards."""
    parents = path.relative_to(folder).parts[:-1]
    return [_SHARD.sub("", name) for name in (*parents, path.name if path.is_dir() else format_stem(path))]


def _split_of(name: str, others: set[str]) -> str | None:
    from datasets.data_files import SPLIT_KEYWORDS

    held_out = {keyword: split for split in HELD_OUT_SPLITS for keyword in SPLIT_KEYWORDS[split]}
    lower = name.lower()
    if lower in held_out:
        return held_out[lower]
    for keyword, split in held_out.items():
        for found in re.finditer(keyword, lower):
            twins = {lower[: found.start()] + train + lower[found.end() :] for train in SPLIT_KEYWORDS["train"]}
            if twins & others:
                return split if keyword in _WORD.findall(lower) else _AMBIGUOUS
    return _AMBIGUOUS if _SUGGESTS_HELD_OUT.search(_words(name)) else None


def _suggests_training(path: Path, folder: Path) -> bool:
    return any(_SUGGESTS_TRAINING.search(_words(name)) for name in _names(path, folder))


def _words(name: str) -> str:
    """The words of a name, in lower case and between spaces: "myTest_v2" gives "my test v"."""
    return " ".join(_WORD.findall(_CAMEL_CASE.sub(" ", name))).lower()
