"""Loads the tokenized examples of a list of sources through the cache, and stops the run if they are unusable."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config import Config
from ..errors import RefusedData, UserError
from ..hashing import hash_json, hash_of_package
from .cache import cache_root, cached
from .encode_files import _encode_rows, _records, encode_to_file
from .examples import Examples, SourceText
from .labels.encode import Encoder, Labelling
from .labels.templates import Template
from .read.files import File, file_stamp
from .read.names import ReadOptions
from .read.sources import Group, Source
from .selection import Selection
from .summary import Summary

logger = logging.getLogger(__name__)


class Tokenized(NamedTuple):
    summary: Summary
    examples: Examples
    everything: Selection  # One array for each group.
    source_digests: list[str]


@dataclass(frozen=True)
class Loader:
    config: Config
    tokenizer: Any
    options: ReadOptions
    labelling: Labelling

    def load(self, groups: Sequence[Group], purpose: str) -> Tokenized:
        """Tokenize the groups, or find them in the cache. Raise `RefusedData` if their rows cannot be used."""
        sources = [source for group in groups for source in group.sources]
        versions = list(map(_version, sources))
        digests = [digest for _, digest in versions]
        try:
            path, summary = self._tokenize(sources, versions)
            for_chats, for_instructions = self.labelling.templates
            if summary.chats and summary.counts["instruction"] and for_chats != for_instructions:
                return self.with_template(for_chats).load(groups, purpose)
            # Bad rows are cached too, so that neither the other ranks nor a rerun with --skip_bad_rows tokenize again.
            _check_rows(summary, sources, f"{purpose} data", self.labelling, self.config.skip_bad_rows)
        except UserError as error:
            refusal = RefusedData(str(error))
            refusal.training_sources = digests if purpose == "training" else None
            raise refusal from None
        examples = Examples(path)
        return Tokenized(summary, examples, _indices_by_group(examples, groups, summary), digests)

    def source_texts(self, groups: Sequence[Group]) -> Iterator[tuple[int, SourceText]]:
        """Tokenize the rows again, and yield each one's number and the text of its last example, if it has a text."""
        sources = [source for group in groups for source in group.sources]
        encoder = Encoder(self.tokenizer, self.labelling, keeps_text=True)
        for row, examples in _encode_rows(_records(sources, self.options), self.options, encoder, Summary()):
            if examples and examples[-1].source:
                yield row, examples[-1].source

    def with_template(self, template: Template) -> "Loader":
        """Return a loader that uses this template for every kind of row."""
        return replace(self, labelling=replace(self.labelling, templates=(template, template)))

    def _tokenize(self, sources: Sequence[Source], versions: Sequence[tuple[object, str]]) -> tuple[Path, Summary]:
        """Return the cache's file of examples for these sources and its summary, tokenizing them on a cache miss."""
        config, tokenizer = self.config, self.tokenizer

        def tokenize_into(path: Path) -> Summary:
            encoder = Encoder(tokenizer, self.labelling)
            summary = encode_to_file(sources, self.options, encoder, path, config.preprocessing_num_workers)
            # Otherwise the tokens of the new content would be stored under the key of the old.
            for source, version in zip(sources, versions, strict=True):
                if _version(source) != version:
                    raise UserError(f"{source.name} changed while it was read. Run again once it is complete.")
            return summary

        digests = [digest for _, digest in versions]
        settings = repr([tokenizer.special_tokens_map, self.labelling, self.options])
        # The package's hash keeps any version from reading labels that another made.
        key = hash_json([hash_of_package(), tokenizer.backend_tokenizer.to_str(), settings, digests])
        return cached(cache_root(config.cache_dir) / key, tokenize_into, config.overwrite_cache)


def _version(source: Source) -> tuple[object, str]:
    """Return the source's file stamp, if it is a file, and its digest. They change if it is written to."""
    return file_stamp(source.path) if isinstance(source, File) else None, source.digest()


def _indices_by_group(examples: Examples, groups: Sequence[Group], summary: Summary) -> Selection:
    """Return the indices of each group's examples."""
    source_ends = np.cumsum([len(group.sources) for group in groups])
    rows_before_source = np.cumsum([0, *(summary.rows_by_source[str(number)] for number in range(source_ends[-1]))])
    example_ends = np.searchsorted(examples.rows, rows_before_source[source_ends])
    return np.split(np.arange(len(examples)), example_ends[:-1])


def _check_rows(summary: Summary, sources: Sequence[Source], what: str, labelling: Labelling, skip_bad: bool) -> None:
    """Raise `UserError` for unclear rows, bad rows that are not skipped, or nothing to learn. Warn of what is lost."""
    counts, limit = summary.counts, labelling.max_length
    if not counts["rows"]:
        more = ", ..." if len(sources) > 3 else ""
        raise UserError(f"The {what} ({', '.join(source.name for source in sources[:3])}{more}) has no rows.")
    if summary.unclear:
        causes = (f"\n  {sources[source].name}, {place}: {cause}" for cause, (source, place) in summary.unclear.items())
        rows = f"{pluralize(counts['unclear'], 'row')} out of {counts['rows']:,}"
        raise UserError(f"The {what} has {rows} whose meaning is not clear. The first of each kind:{''.join(causes)}")
    if bad := counts["bad"]:
        report = f"The {what} has {pluralize(bad, 'bad row')} out of {counts['rows']:,}:"
        report += "".join(f"\n  {sources[source].name}, {text}" for source, text in summary.problems)
        if bad > len(summary.problems):
            report += f"\n  ... and {bad - len(summary.problems):,} more"
        if counts["too_long"]:
            report += (
                f"\nThe model's context of {labelling.context:,} tokens is too short for "
                f"{pluralize(counts['too_long'], 'row')}. --model_max_length {labelling.context} cuts rows to it, "
                "and a larger value turns on RoPE scaling."
            )
        if bad == counts["rows"]:
            raise UserError(report)
        if not skip_bad:
            raise UserError(f"{report}\nFix them, or drop them with --skip_bad_rows.")
        logger.warning("%s\nThey are skipped.", report)
    if not counts["examples"] and not counts["nothing_to_learn"]:
        raise UserError(f"Every usable row of the {what} is rejected, or has only masked answers.")
    if not counts["examples"]:
        raise UserError(
            f"No row of the {what} has an answer within its first {limit:,} tokens, so there is nothing to learn. "
            "Raise --model_max_length (--max_seq_length)."
        )
    if counts["tokens_lost"]:
        remedy = "An answer that is cut has no end token. A new run cuts only if given --model_max_length."
        if counts["text"] and not labelling.block_size:
            remedy = f"Cut plain text into pieces with --block_size {limit}, or raise --model_max_length."
        rows = pluralize(counts["truncated"] + counts["nothing_to_learn"], "row")
        logger.warning(f"The {what} loses {summary.lost_tokens}, in {rows}, to the max length of {limit:,}. {remedy}")


def pluralize(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
