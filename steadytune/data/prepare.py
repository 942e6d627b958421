"""From the data flags to examples that are ready to train on."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Config
from ..errors import UserError
from .build import Summary, build
from .cache import cache_key, cache_root, cached
from .examples import Example, Examples
from .labels.chat_format import ChatFormat
from .labels.encode import Encoder
from .labels.templates import Template, choose_templates
from .read.sources import Source, evaluation_sources, training_sources
from .usability import check

__all__ = ["Example", "Examples", "Prepared", "dump_labels", "prepare"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    train: Examples
    eval: Examples | None
    chat_template: str
    template_name: str
    stop_token_ids: list[int]
    template_token_ids: list[int]
    max_length: int
    day: str
    summary: Summary  # Of the training files, held-out rows included.
    eval_summary: Summary | None  # Of --eval_data_path.

    @property
    def plain_text(self) -> bool:
        """Whether every usable training row is text with no template."""
        counts = self.summary.counts
        return counts["text"] == counts["rows"] - counts["bad"]


def prepare(
    config: Config,
    tokenizer: Any,
    max_length: int,
    day: str | None = None,
    train_rows: Any = None,
    eval_rows: Any = None,
) -> Prepared:
    """Tokenizes the data, or finds it in the cache. Any number of processes may call this at once.

    `day` is an ISO date to stand for today, so that a template which writes the date gives the tokens it gave then.
    `train_rows` and `eval_rows` take the place of the data flags, each as a `datasets.Dataset` or a list of dicts.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{type(tokenizer).__name__} gives no token offsets, which labels need. "
            "Name a tokenizer that has a tokenizer.json with --tokenizer_name."
        )
    if tokenizer.eos_token is None:
        raise UserError("The tokenizer has no EOS token. Set eos_token in its tokenizer_config.json.")
    day = day or date.today().isoformat()
    for_chats, for_instructions = (
        replace(template, day=day) if "strftime_now" in template.source else template
        for template in choose_templates(config, tokenizer)
    )
    templates = (for_chats, for_instructions)
    settings = cache_key(
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.special_tokens_map,
        templates,
        max_length,
        config.use_special_tokens,
    )

    def load(sources: Sequence[Source], what: str) -> tuple[Path, Summary]:
        def make(path: Path) -> Summary:
            encoder = Encoder(tokenizer, templates, max_length, config.use_special_tokens)
            return build(sources, encoder, path, config.preprocessing_num_workers)

        key = cache_key(settings, [source.digest() for source in sources])
        path, summary = cached(cache_root(config.cache_dir) / key, make, config.overwrite_cache)
        # Bad rows are cached too, so that neither the other ranks nor a rerun with --skip_bad_rows tokenize again.
        check(summary, sources, what, max_length, config.skip_bad_rows)
        return path, summary

    eval_files = evaluation_sources(config, eval_rows)
    path, summary = load(training_sources(config, train_rows), "training data")
    train, held_out, eval_summary = Examples(path), None, None
    if eval_files:
        eval_path, eval_summary = load(eval_files, "evaluation data")
        held_out = Examples(eval_path)
    elif config.eval_fraction:
        held = _hold_out(train.rows, config.eval_fraction, config.order_seed)
        train, held_out = Examples(path, ~held), Examples(path, held)

    counts = summary.counts
    chat = ChatFormat(_template_to_export(templates, summary), tokenizer)
    templated = counts["chat"] + counts["sharegpt"] + counts["instruction"] > 0
    if templated and not chat.stop_tokens:
        logger.warning(
            "The template ends answers with %r, which is not one token here, so generation will not stop at it. "
            "Add it with --add_tokens.",
            chat.closing.strip(),
        )
    stops = chat.stop_tokens + [tokenizer.eos_token] * (counts["text"] > 0 or not chat.stop_tokens)
    return Prepared(
        train=train,
        eval=held_out,
        chat_template=chat.template.source,
        template_name=chat.template.name,
        stop_token_ids=tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops))),
        template_token_ids=sorted(
            tokenizer.convert_tokens_to_ids(list(chat.emitted) if templated else [tokenizer.eos_token])
        ),
        max_length=max_length,
        day=day,
        summary=summary,
        eval_summary=eval_summary,
    )


def _template_to_export(templates: tuple[Template, Template], summary: Summary) -> Template:
    for_chats, for_instructions = templates
    chats, instructions = summary.counts["chat"] + summary.counts["sharegpt"], summary.counts["instruction"]
    template = for_instructions if instructions > chats else for_chats
    if chats and instructions and for_chats != for_instructions:
        logger.warning(
            "The data mixes chats (template %s) and instruction rows (template %s), and the model is saved with %s. "
            "Give --template to train all rows on one.",
            for_chats.name,
            for_instructions.name,
            template.name,
        )
    return template


def _hold_out(rows: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which examples to evaluate on. The examples of one row stay together, as they share their text."""
    distinct = np.unique(rows)
    if len(distinct) < 2:
        raise UserError("--eval_fraction needs at least 2 usable rows, and the data has 1.")
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
    # PCG64's raw stream is fixed across NumPy versions, which its shuffles are not.
    order = np.argsort(np.random.PCG64(seed).random_raw(len(distinct)), kind="stable")
    return np.isin(rows, distinct[order[:count]])


def dump_labels(examples: Examples, path: str | PathLike[str]) -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            for row, input_ids, labels in examples:
                print(json.dumps({"row": row, "input_ids": input_ids.tolist(), "labels": labels.tolist()}), file=file)
    except OSError as error:
        raise UserError(f"Cannot write --dump_labels {path}: {error.strerror}.") from None
