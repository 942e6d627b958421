"""Gives the examples of a list of sources, from the cache if it has them.

Decides from a summary whether the run can go on with its data, and says what was lost.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import RefusedData, UserError
from .cache import cache_key, cache_root, cached
from .encode_files import build, source_texts
from .examples import Examples, SourceText
from .labels.encode import Encoder, Labelling
from .labels.templates import Template
from .read.files import File, stamp
from .read.names import ReadOptions
from .read.sources import Group, Source
from .selection import Selection, by_source, in_file_order
from .summary import Summary


class Tokenized(NamedTuple):
    path: Path
    summary: Summary
    examples: Examples
    everything: Selection  # One array for each group.
    source_digests: list[str]

    def select(self, selection: Selection) -> Examples:
        if selection is self.everything:
            return self.examples
        return Examples(self.path, in_file_order(selection))


@dataclass(frozen=True)
class Loader:
    config: Config
    tokenizer: Any
    options: ReadOptions
    labelling: Labelling

    def load(self, groups: Sequence[Group], what: str) -> Tokenized:
        sources = [source for group in groups for source in group.sources]
        versions = list(map(_version, sources))
        digests = [digest for _, digest in versions]
        try:
            path, summary = self._tokenize(sources, versions)
            for_chats, for_instructions = self.labelling.templates
            if summary.chats and summary.counts["instruction"] and for_chats != for_instructions:
                return self.with_template(for_chats).load(groups, what)
            # Bad rows are cached too, so that neither the other ranks nor a rerun with --skip_bad_rows tokenize again.
            check(summary, sources, what, self.labelling, self.config.skip_bad_rows)
        except UserError as error:
            refusal = RefusedData(str(error))
            refusal.training_sources = digests if what == "training data" else None
            raise refusal from None
        examples = Examples(path)
        everything = by_source(examples.rows, _row_counts(groups, summary))
        return Tokenized(path, summary, examples, everything, digests)

    def source_texts(self, groups: Sequence[Group]) -> Iterator[tuple[int, SourceText]]:
        """Each row's number, and the text behind its last example. Rows that came as token ids have none."""
        sources = [source for group in groups for source in group.sources]
        return source_texts(sources, self.options, Encoder(self.tokenizer, self.labelling, keeps_text=True))

    def with_template(self, template: Template) -> "Loader":
        """One that gives this template to every kind of row."""
        return replace(self, labelling=replace(self.labelling, templates=(template, template)))

    def _tokenize(self, sources: Sequence[Source], versions: Sequence[tuple[object, str]]) -> tuple[Path, Summary]:
        config, tokenizer = self.config, self.tokenizer

        def make(path: Path) -> Summary:
            encoder = Encoder(tokenizer, self.labelling)
            summary = build(sources, self.options, encoder, path, config.preprocessing_num_workers)
            # Otherwise the tokens of the new content would be stored under the key of the old.
            for source, version in zip(sources, versions, strict=True):
                if _version(source) != version:
                    raise UserError(f"{source} changed while it was read. Run the command again once it is complete.")
            return summary

        key = cache_key(
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.special_tokens_map,
            self.labelling,
            self.options,
            [digest for _, digest in versions],
        )
        return cached(cache_root(config.cache_dir) / key, make, config.overwrite_cache)


def _version(source: Source) -> tuple[object, str]:
    return stamp(source.path) if isinstance(source, File) else None, source.digest()


def _row_counts(groups: Sequence[Group], summary: Summary) -> list[int]:
    counts, first = [], 0
    for group in groups:
        numbers = range(first, first + len(group.sources))
        counts.append(sum(summary.rows_by_source[str(number)] for number in numbers))
        first = numbers.stop
    return counts


logger = logging.getLogger(__name__)


def check(summary: Summary, sources: Sequence[Source], what: str, labelling: Labelling, skip_bad_rows: bool) -> None:
    """Stops the run if the data has bad rows that were not waived, or nothing to learn."""
    counts = summary.counts
    if not counts["rows"]:
        more = ", ..." if len(sources) > 3 else ""
        raise UserError(f"The {what} ({', '.join(map(str, sources[:3]))}{more}) has no rows.")
    if summary.unclear:
        doubts = (f"\n  {sources[source]}, {place}: {cause}" for cause, (source, place) in summary.unclear.items())
        rows = f"{counted(counts['unclear'], 'row')} out of {counts['rows']:,}"
        raise UserError(f"The {what} has {rows} whose meaning is not clear. The first of each kind:{''.join(doubts)}")
    if bad := counts["bad"]:
        title = f"The {what} has {counted(bad, 'bad row')} out of {counts['rows']:,}:"
        report = _listing(title, summary.problems, bad, sources)
        if counts["too_long"]:
            report += (
                f"\nThe model's context of {labelling.context:,} tokens is too short for "
                f"{counted(counts['too_long'], 'row')}. --model_max_length {labelling.context} cuts rows to it, and a "
                "larger value stretches the context."
            )
        if bad == counts["rows"] and not counts["too_long"]:
            raise UserError(report)
        if bad == counts["rows"]:
            raise UserError(f"{report}\n--skip_bad_rows would drop them and leave no row.")
        if not skip_bad_rows:
            raise UserError(f"{report}\nFix them, or drop them with --skip_bad_rows.")
        logger.warning("%s\nThey are skipped.", report)
    if not counts["examples"] and not counts["nothing_to_learn"]:
        raise UserError(f"Every usable row of the {what} is rejected, or has only masked answers.")
    if not counts["examples"]:
        raise UserError(
            f"No row of the {what} has an answer within its first {labelling.max_length:,} tokens, so there is nothing "
            "to learn. Raise --model_max_length (--max_seq_length)."
        )
    _warn_of_losses(summary, what, labelling)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _listing(title: str, first: list[tuple[int, str]], total: int, sources: Sequence[Source]) -> str:
    lines = [title, *(f"  {sources[source]}, {text}" for source, text in first)]
    if total > len(first):
        lines.append(f"  ... and {total - len(first):,} more")
    return "\n".join(lines)


def _warn_of_losses(summary: Summary, what: str, labelling: Labelling) -> None:
    counts = summary.counts
    if counts["tokens_lost"]:
        remedy = "An answer that is cut has no end token. A new run cuts only if given --model_max_length."
        if counts["text"] and not labelling.block_size:
            remedy = (
                f"Cut plain text into pieces with --block_size {labelling.max_length}, or raise --model_max_length."
            )
        logger.warning(
            "The %s loses %s, in %s, to the max length of %s. %s",
            what,
            summary.lost_tokens,
            counted(counts["truncated"] + counts["nothing_to_learn"], "row"),
            f"{labelling.max_length:,}",
            remedy,
        )
