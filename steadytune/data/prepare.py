"""From the data flags to examples that are ready to train on."""

import json
import logging
from dataclasses import dataclass, replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import UserError
from .cache import cache_root
from .examples import Example, Examples
from .labels.chat_format import ChatFormat
from .labels.encode import Labelling
from .labels.templates import Template, choose_templates
from .read.names import Renames
from .read.sources import evaluation_groups, training_groups
from .selection import first_examples, hold_out, weighted
from .summary import Summary
from .tokenized import Loader

__all__ = ["Example", "Examples", "Prepared", "dump_labels", "prepare"]

logger = logging.getLogger(__name__)

# Besides the files, the tokenizer and the max length, these decide the training examples.
_DECIDING_FLAGS = (
    *("template", "chat_template_path", "eos_token", "use_special_tokens", "train_on", "block_size"),
    *("dataset_train_split", "columns", "dataset_text_field", "data_weights", "max_train_samples"),
    *("eval_fraction", "validation_split_percentage"),
)


class Share(NamedTuple):
    """What one --data_path adds to the training examples."""

    name: str
    weight: float
    examples: int
    supervised: int


@dataclass(frozen=True)
class Prepared:
    train: Examples
    eval: Examples | None
    chat_template: str
    template_name: str
    plain_text: bool  # Whether the model learns to continue text, and no template.
    stop_token_ids: list[int]
    template_token_ids: list[int]
    max_length: int
    day: str
    summary: Summary  # Of the training files, rows that are held out or not sampled included.
    eval_summary: Summary | None  # Of evaluation data that is not held out.
    shares: list[Share]
    flags: dict[str, str]  # As a checkpoint records them, to tell what changed.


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
    _check_tokenizer(tokenizer)
    day = day or date.today().isoformat()
    labelling = _labelling(config, tokenizer, max_length, day)
    loader = Loader(config, tokenizer, Renames.parse(config.columns, config.dataset_text_field), labelling)
    cache = cache_root(config.cache_dir)
    groups, eval_groups = training_groups(config, train_rows, cache), evaluation_groups(config, eval_rows, cache)

    data = loader.load(groups, "training data")
    chosen, evaluation, eval_summary = data.everything, None, None
    if eval_groups:
        eval_data = loader.load(eval_groups, "evaluation data")
        evaluation = eval_data.select(first_examples(eval_data.everything, config.max_eval_samples))
        eval_summary = eval_data.summary
    elif fraction := config.eval_fraction or config.validation_split_percentage / 100:
        # Before weighting, so that no copy of a held-out row is trained on.
        chosen, held = hold_out(chosen, data.examples.units(), fraction, config.order_seed)
        evaluation = data.select(first_examples(held, config.max_eval_samples))
    if config.data_weights:
        chosen = weighted(chosen, data.examples.units(), config.data_weights, config.order_seed)
        if not any(map(len, chosen)):
            raise UserError("--data_weights leaves nothing to train on: the sources above 0 have no usable rows.")
    chosen = first_examples(chosen, config.max_train_samples)
    shares = [
        Share(group.name, weight, len(indices), int(data.examples.supervised[indices].sum()))
        for group, weight, indices in zip(groups, config.data_weights or [1.0] * len(groups), chosen, strict=True)
    ]

    summary = data.summary
    _tell_of_idle_flags(config, loader.renames, summary, eval_summary, evaluates=evaluation is not None)
    chat = ChatFormat(_template_to_export(labelling.templates, summary), tokenizer)
    # Tokenized rows are taken to follow the template that the user or the tokenizer names.
    names_a_template = config.template != "auto" or bool(tokenizer.chat_template)
    templated = summary.templated or (summary.counts["tokens"] > 0 and names_a_template)
    template_tokens = list(chat.emitted) if summary.templated else [tokenizer.eos_token]
    return Prepared(
        train=data.select(chosen),
        eval=evaluation,
        chat_template=chat.template.source,
        template_name=chat.template.name,
        plain_text=not templated,
        stop_token_ids=_stop_token_ids(config, tokenizer, chat, summary),
        template_token_ids=sorted(tokenizer.convert_tokens_to_ids(template_tokens)),
        max_length=max_length,
        day=day,
        summary=summary,
        eval_summary=eval_summary,
        shares=shares,
        flags={"model_max_length": str(max_length)}
        | {name: _spelled(getattr(config, name)) for name in _DECIDING_FLAGS},
    )


def _check_tokenizer(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{type(tokenizer).__name__} gives no token offsets, which labels need. "
            "Name a tokenizer that has a tokenizer.json with --tokenizer_name."
        )
    if tokenizer.eos_token is None:
        raise UserError("The tokenizer has no EOS token. Name one with --eos_token.")


def _labelling(config: Config, tokenizer: Any, max_length: int, day: str) -> Labelling:
    for_chats, for_instructions = (
        replace(template, day=day) if "strftime_now" in template.source else template
        for template in choose_templates(config, tokenizer)
    )
    block_size = config.block_size
    if block_size and block_size > max_length:
        logger.warning(
            "--block_size %d is beyond the max length, so pieces have %d tokens. --model_max_length raises that.",
            block_size,
            max_length,
        )
        block_size = max_length
    return Labelling((for_chats, for_instructions), max_length, block_size, config.use_special_tokens, config.train_on)


def _tell_of_idle_flags(
    config: Config, renames: Renames, summary: Summary, eval_summary: Summary | None, evaluates: bool
) -> None:
    both = Summary()
    both.add(summary)
    both.add(eval_summary or Summary())
    for ours, theirs in renames.pairs:
        if theirs not in both.renamed:
            logger.warning("--columns %s=%s has no effect: no usable row has that field.", ours, theirs)
    if renames.text_field and renames.text_field not in both.renamed:
        logger.info("--dataset_text_field has no effect: the rows are chats, or lack that field.")
    if config.block_size and not (both.counts["text"] or both.counts["tokens"]):
        logger.info("--block_size has no effect: no row is plain text.")
    if config.validation_split_percentage and eval_summary:
        logger.info("--validation_split_percentage has no effect: evaluation data is given.")
    if config.max_eval_samples and not evaluates:
        logger.info("--max_eval_samples has no effect: there is no evaluation data.")


def _stop_token_ids(config: Config, tokenizer: Any, chat: ChatFormat, summary: Summary) -> list[int]:
    stops = list(chat.stop_tokens)
    if summary.templated and not stops:
        logger.warning(
            "The template ends answers with %r, which is not one token here, so generation will not stop at it. "
            "Add it with --add_tokens.",
            chat.closing.strip(),
        )
    if not stops or config.eos_token or summary.counts["text"] or summary.counts["tokens"]:
        stops.append(tokenizer.eos_token)
    return tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops)))


def _spelled(value: Any) -> str:
    return " ".join(map(str, value if isinstance(value, tuple) else [value])) if value else "not given"


def _template_to_export(templates: tuple[Template, Template], summary: Summary) -> Template:
    for_chats, for_instructions = templates
    chats, instructions = summary.chats, summary.counts["instruction"]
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


def dump_labels(examples: Examples, path: str | PathLike[str]) -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            for row, input_ids, labels in examples:
                print(json.dumps({"row": row, "input_ids": input_ids.tolist(), "labels": labels.tolist()}), file=file)
    except OSError as error:
        raise UserError(f"Cannot write --dump_labels {path}: {error.strerror}.") from None
