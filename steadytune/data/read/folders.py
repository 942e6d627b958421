"""Finds the data files in a folder, and tells from their names which to train on and which to evaluate on.

A name is plainly a split if it is one of the Hub's keywords, as in `test.jsonl`, `dev/` and
`test-00000-of-00002.parquet`, or if it differs from a training file's name only in such a keyword, as `chats_val.jsonl`
does from `chats_train.jsonl`. The Hub also takes `web_dev.jsonl` for a split, and `testset.jsonl` for training data.
Such names are ambiguous, and the user is asked.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ...config import Config
from ...errors import RefusedData, UserError
from ..cache import cache_root
from ..result_file import LABEL_FIELDS, PREDICTION_FIELDS, is_result_file
from .files import format_stem, format_suffix, is_txt

logger = logging.getLogger(__name__)

_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather")
_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *_ARROW_SUFFIXES, ".txt")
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
_MAX_LISTED = 10
HELD_OUT_SPLITS = ("test", "validation")
_AMBIGUOUS = "ambiguous"
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]{4,}$)?|([-_. ](part|shard)?[-_]?\d+)+$")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD = re.compile(r"[^\W\d_]+")
# A keyword alone or in a compound: "testset" and "minival", but not "latest" or "device".
_COMPOUND = r"\b(my|mini|train|dev|val|test)?({})(data|split|file|case|sample|example)?(set)?s?\b"
_SUGGESTS_HELD_OUT = re.compile(_COMPOUND.format("test(ing)?|eval(uation)?|val(id(ation|ate)?)?|dev|h[eo]ld ?out"))
_SUGGESTS_TRAINING = re.compile(_COMPOUND.format("train(ing|val|dev)?"))


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `datasets`' `save_to_disk` wrote this folder."""
    is_one_split = (folder / "state.json").is_file() and (folder / _DATASET_INFO).is_file()
    return is_one_split or has_splits(folder)


def has_splits(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder for a `DatasetDict`."""
    return (folder / "dataset_dict.json").is_file()


class DataFolder:
    """The data files and saved datasets below a folder, and the reason for skipping everything else."""

    def __init__(self, root: Path, config: Config) -> None:
        self._root, self._config = root, config
        own_folders = (config.output_dir, config.cache_dir, config.logging_dir, cache_root(config.cache_dir))
        self._written_to = {Path(folder).resolve() for folder in own_folders if folder}
        self._seen = {root.resolve()}
        self._skipped: dict[str, list[Path]] = defaultdict(list)
        self._paths = list(self._walk(root))
        # Beside other data, these are more often a copy of it or notes on it than part of it.
        advice = "beside other data, read only if you name the file"
        label_dumps = {path for path in self._paths if is_result_file(path, LABEL_FIELDS)}
        self._skip_unless_all(label_dumps, f"--dump_labels output {advice}")
        self._skip_unless_all({path for path in self._paths if path.is_file() and is_txt(path)}, f"text {advice}")
        copies = _arrow_copies(self._paths)
        self._skip_unless_all(copies, "Arrow beside a file of the same name, read only if you name it")
        self._splits = _splits_by_path(root, self._paths)

    def choose_for_training(self) -> list[Path]:
        """Return the paths that are neither held out by name nor given to --eval_data_path, and log the choice."""
        trained, evaluated = self._named_by(self._config.data_path), self._named_by(self._config.eval_data_path)
        self._refuse_ambiguous(
            set(self._paths) - trained - evaluated,
            "Add each to --data_path to train on it, or to --eval_data_path to evaluate on it, or move it out of the "
            "folder.",
        )
        chosen = [path for path, split in self._splits.items() if split is None and path not in evaluated]
        self._report_choice(chosen, trained)
        return chosen

    def choose_for_evaluation(self, trained: set[Path] | None) -> list[Path]:
        """Return the held-out split's paths if the folder has training data too, or else all paths, and log the choice.

        `trained` are the resolved paths that this run trains on. None stands for an earlier run, which may have
        trained on any file that is not held out.
        """
        flag = "data_path" if trained is None else "eval_data_path"
        named = self._named_by(getattr(self._config, flag))
        untrained = [path for path in self._paths if path.resolve() not in (trained or ())]
        not_held_out = [path for path, split in self._splits.items() if split not in HELD_OUT_SPLITS]
        like_training = [path for path in not_held_out if _is_named_like_training_data(path, self._root)]
        # A dataset with a single split calls it "train", whatever it is for.
        has_training_data = untrained != self._paths or 0 < len(like_training) < len(self._paths)
        may_have_been_trained_on = trained is None and len(set(self._splits.values())) > 1
        chosen = self._paths
        if has_training_data or may_have_been_trained_on:
            advice = f"Give --{flag} the files to evaluate on, in place of the folder."
            chosen = self._held_out_paths(untrained, named, advice)
        self._report_choice(chosen, named)
        return chosen

    def _held_out_paths(self, untrained: list[Path], named: set[Path], advice: str) -> list[Path]:
        """Return the paths of the test split, or else of the validation split. Raise if there is none to evaluate."""
        self._refuse_ambiguous(set(untrained) - named, advice)
        for split in HELD_OUT_SPLITS:
            if chosen := [path for path in untrained if self._splits[path] == split]:
                return chosen
        # Of a saved dataset, only the held-out split is read.
        saved = [path for path in self._paths if any((path / split).is_dir() for split in HELD_OUT_SPLITS)]
        if not (saved or named):
            raise RefusedData(
                f"{self._root} holds training data, and no test or validation split beside it: "
                f"{_listing(self._paths, self._root)}. {advice}"
            )
        return saved

    def _named_by(self, given: Iterable[str]) -> set[Path]:
        """Return the folder's data paths that `given` names by themselves or by a subfolder."""
        root = self._root.resolve()
        named = {Path(path).resolve() for path in given} - {root, *root.parents}
        return {path for path in self._paths if not named.isdisjoint([path.resolve(), *path.resolve().parents])}

    def _refuse_ambiguous(self, paths: set[Path], advice: str) -> None:
        """Raise `RefusedData` if the name of any of `paths` may or may not mean a held-out split."""
        if ambiguous := [path for path in paths if self._splits[path] == _AMBIGUOUS]:
            raise RefusedData(
                f"In {self._root}, the name does not tell whether these are held out from training: "
                f"{_listing(ambiguous)}. {advice}"
            )

    def _report_choice(self, chosen: list[Path], named: set[Path]) -> None:
        """Log which paths are read and which are skipped. Raise if none is chosen, and none is `named` by itself."""
        root, others = self._root, set(self._paths) - set(chosen)
        self._skipped["named by itself"] += others & named
        self._skipped["of another split, read only if you name it"] += others - named
        listings = {reason: _listing(paths, root) for reason, paths in self._skipped.items() if paths}
        skipped = "".join(f" Skipped ({reason}): {listing}." for reason, listing in listings.items())
        if not (chosen or named):
            kinds = ", ".join(_DATA_SUFFIXES)
            raise UserError(f"The folder {root} holds no data files to read ({kinds}; plain, .gz or .zst).{skipped}")
        logger.info("The data in %s is %s.%s", root, _listing(chosen, root) or "all named by itself", skipped)

    def _skip_unless_all(self, paths: set[Path], reason: str) -> None:
        """Move `paths` from the data to the skipped files, unless they are all the data that there is."""
        if len(paths) < len(self._paths):
            self._skipped[reason] += paths
            self._paths = [path for path in self._paths if path not in paths]

    def _walk(self, folder: Path) -> Iterator[Path]:
        """Yield the data files and saved datasets below `folder` in sorted order, and record what is skipped."""
        # The folder that the user named is read even if it is an output folder, all but what runs leave there.
        beside_output = folder == self._root and self._is_output(folder)
        for path in _sorted_entries(folder):
            if beside_output and _OUTPUT_NAMES.fullmatch(path.name):
                self._skipped[_OUTPUT].append(path)
            elif reason := self._reason_to_skip(path):
                self._skipped[reason].append(path)
            elif path.is_dir() and not is_saved_dataset(path):
                self._seen.add(path.resolve())
                yield from self._walk(path)
            else:
                yield path

    def _reason_to_skip(self, path: Path) -> str | None:
        """Return why a file or subfolder is not read as data, or None if it is read."""
        if path.name.startswith(".") or path.name == "__MACOSX":
            return "hidden"
        if not path.exists():
            return "a broken link"
        if path.is_dir():
            target, root = path.resolve(), self._root.resolve()
            links_back = path.is_symlink() and (target.is_relative_to(root) or root.is_relative_to(target))
            if links_back or target in self._seen:
                return "a second way to the same folder"
            return _OUTPUT if path.name.startswith(_DOWNLOADS) or self._is_output(path) else None
        suffix = format_suffix(path)
        describes_data = path.name == _DATASET_INFO or (suffix == ".txt" and _NOTES.match(path.name))
        if describes_data or suffix not in _DATA_SUFFIXES or not path.is_file():
            return "not data"
        # `datasets` caches the results of `map` as cache-*.arrow, and those of `load_dataset` beside their info file.
        is_beside_info = path.parent != self._root and (path.parent / _DATASET_INFO).exists()
        if suffix == ".arrow" and (path.name.startswith("cache-") or is_beside_info):
            return _OUTPUT
        if is_result_file(path, PREDICTION_FIELDS):
            return "--predictions output"
        return None

    def _is_output(self, folder: Path) -> bool:
        """Return whether the folder holds a run's output, a model or a cache."""
        if folder.resolve() in self._written_to:
            return True
        return any(_SIGNS_OF_OUTPUT.fullmatch(path.name) for path in _sorted_entries(folder))


def _arrow_copies(paths: list[Path]) -> set[Path]:
    """Return the Arrow files that were most likely converted from another of `paths`, as a.arrow from a.jsonl."""
    arrow = {path for path in paths if format_suffix(path) in _ARROW_SUFFIXES}
    others = {(path.parent, format_stem(path)) for path in paths if path not in arrow}
    return {path for path in arrow if (path.parent, format_stem(path)) in others}


def _sorted_entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def _listing(paths: Collection[Path], folder: Path | None = None) -> str:
    """Return the first few paths as text for a message, relative to `folder` if it is given."""
    names = ", ".join(str(path.relative_to(folder) if folder else path) for path in sorted(paths)[:_MAX_LISTED])
    return names if len(paths) <= _MAX_LISTED else f"{names} and {len(paths) - _MAX_LISTED:,} more"


def _splits_by_path(folder: Path, paths: list[Path]) -> dict[Path, str | None]:
    """Map each path to the held-out split that its name or a folder's name gives, to `_AMBIGUOUS`, or to None."""
    names = {path: _name_parts(path, folder) for path in paths}
    all_names = {name.lower() for own in names.values() for name in own}
    splits = {}
    for path in paths:
        on_the_way = {_split_from_name(name, all_names) for name in names[path]}
        splits[path] = next((split for split in (*HELD_OUT_SPLITS, _AMBIGUOUS) if split in on_the_way), None)
    return splits


def _name_parts(path: Path, folder: Path) -> list[str]:
    """Return the names on the way from `folder` to `path`, without the file's suffixes and shard numbers."""
    parents = path.relative_to(folder).parts[:-1]
    return [_SHARD.sub("", name) for name in (*parents, path.name if path.is_dir() else format_stem(path))]


def _split_from_name(name: str, others: set[str]) -> str | None:
    """Return "test", "validation", `_AMBIGUOUS` or None for a name. `others` may hold its twin with "train"."""
    from datasets.data_files import SPLIT_KEYWORDS

    held_out = {keyword: split for split in HELD_OUT_SPLITS for keyword in SPLIT_KEYWORDS[split]}
    lower = name.lower()
    if lower in held_out:
        return held_out[lower]
    for keyword, split in held_out.items():
        for match in re.finditer(keyword, lower):
            twins = {lower[: match.start()] + train + lower[match.end() :] for train in SPLIT_KEYWORDS["train"]}
            if twins & others:
                return split if keyword in _WORD.findall(lower) else _AMBIGUOUS
    return _AMBIGUOUS if _SUGGESTS_HELD_OUT.search(_words(name)) else None


def _is_named_like_training_data(path: Path, folder: Path) -> bool:
    return any(_SUGGESTS_TRAINING.search(_words(name)) for name in _name_parts(path, folder))


def _words(name: str) -> str:
    """Return the words of a name, in lower case and between spaces: "myTest_v2" gives "my test v"."""
    return " ".join(_WORD.findall(_CAMEL_CASE.sub(" ", name))).lower()
