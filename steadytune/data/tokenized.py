"""Gives the examples of a list of sources, from the cache if it has them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import UserError
from .build import build
from .cache import cache_key, cache_root, cached
from .examples import Examples
from .labels.encode import Encoder, Labelling
from .read.files import File
from .read.names import Renames
from .read.sources import Group, Source
from .selection import Selection, by_source, in_file_order
from .summary import Summary
from .usability import check


class Tokenized(NamedTuple):
    path: Path
    summary: Summary
    examples: Examples
    everything: Selection  # One array for each group.

    def select(self, selection: Selection) -> Examples:
        return self.examples if selection is self.everything else Examples(self.path, in_file_order(selection))


@dataclass(frozen=True)
class Loader:
    config: Config
    tokenizer: Any
    renames: Renames
    labelling: Labelling

    def load(self, groups: Sequence[Group], what: str) -> Tokenized:
        config, tokenizer = self.config, self.tokenizer
        sources = [source for group in groups for source in group.sources]
        versions = list(map(_version, sources))

        def make(path: Path) -> Summary:
            encoder = Encoder(tokenizer, self.labelling)
            summary = build(sources, self.renames, encoder, path, config.preprocessing_num_workers)
            # Otherwise the tokens of the new content would be stored under the key of the old.
            for source, version in zip(sources, versions, strict=True):
                if _version(source) != version:
                    raise UserError(f"{source} changed while it was read. Run the command again once it is complete.")
            return summary

        key = cache_key(
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.special_tokens_map,
            self.labelling,
            self.renames,
            [version.digest for version in versions],
        )
        path, summary = cached(cache_root(config.cache_dir) / key, make, config.overwrite_cache)
        # Bad rows are cached too, so that neither the other ranks nor a rerun with --skip_bad_rows tokenize again.
        check(summary, sources, what, self.labelling, config.skip_bad_rows)
        examples = Examples(path)
        return Tokenized(path, summary, examples, by_source(examples.rows, _row_counts(groups, summary)))


class _Version(NamedTuple):
    stamp: object
    digest: str


def _version(source: Source) -> _Version:
    return _Version(source.stamp() if isinstance(source, File) else None, source.digest())


def _row_counts(groups: Sequence[Group], summary: Summary) -> list[int]:
    counts, first = [], 0
    for group in groups:
        numbers = range(first, first + len(group.sources))
        counts.append(sum(summary.rows_by_source[str(number)] for number in numbers))
        first = numbers.stop
    return counts
