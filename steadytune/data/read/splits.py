"""Tells from their names which of a folder's files to train on, and which to evaluate on.

A name is plainly a split if it is one of the Hub's keywords, as in `test.jsonl`, `dev/` and
`test-00000-of-00002.parquet`, or if it differs from a training file's name only in such a keyword, as `chats_val.jsonl`
does from `chats_train.jsonl`. The Hub also takes `web_dev.jsonl` for a split, and `testset.jsonl` for training data.
Such names are ambiguous, and the user is asked.
"""

import re
from collections.abc import Collection
from pathlib import Path

from ...errors import RefusedData
from .files import format_stem
from .folders import listing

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
