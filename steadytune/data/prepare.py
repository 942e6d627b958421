"""From the data flags to examples that are ready to train on."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config import Config
from ..errors import UserError
from ..hashing import hash_json
from .examples import Examples
from .labels.chat_format import ChatFormat
from .labels.encode import Labelling
from .labels.questions import Question
from .labels.reasoning import ReasoningFormat
from .labels.templates import choose_templates
from .read.names import ReadOptions
from .read.sources import evaluation_groups, training_groups
from .result_file import LABEL_FIELDS, ResultFile
from .selection import first_units, hold_out, weighted
from .summary import Summary
from .tokenized import Loader, pluralize

logger = logging.getLogger(__name__)

# Examples up to this long always count towards the size of a micro-batch, however rare they are.
_ORDINARY_LENGTH = 2048
_MAX_FLAG_CHARS = 1024
# Besides the files and the tokenizer, these decide the training examples.
_DECIDING_FLAGS = (
    *("model_max_length", "drop_reasoning", "chat_template_kwargs", "tags_in_text"),
    *("template", "chat_template_path", "eos_token", "use_special_tokens", "train_on", "block_size"),
    *("dataset_train_split", "columns", "dataset_text_field", "data_weights", "max_train_samples"),
    *("eval_fraction", "validation_split_percentage", "objective"),
)


class SourceShare(NamedTuple):
    """What one --data_path adds to the training examples."""

    name: str
    weight: float
    examples: int
    supervised: int


class Thinking(NamedTuple):
    """A setting of the template's thinking switch that was chosen from the answers."""

    reasoned: bool
    kwargs: dict[str, Any]
    answers: int


@dataclass(frozen=True)
class Prepared:
    purpose: str
    train: Examples
    eval: Examples | None
    chat_template: str
    template_name: str
    plain_text: bool  # Whether the model learns to continue text, and no template.
    stop_token_ids: list[int]
    template_token_ids: list[int]
    thinking: list[Thinking]
    max_length: int  # --model_max_length, or else the length of the longest example.
    truncates: bool
    day: str
    summary: Summary  # Of the training files, rows that are held out or not sampled included.
    eval_summary: Summary | None  # Of evaluation data that is not held out.
    shares: list[SourceShare]
    flags: dict[str, str]  # As a checkpoint records them, to tell what changed.
    source_digests: list[str]  # Of the training files or datasets, for the same purpose.
    # Reads the rows of `train` again, as in `Loader.questions`.
    questions: Callable[[], Iterator[tuple[int, Question]]] = field(compare=False, repr=False)

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        """Return the template arguments that most answers are trained under."""
        commonest = self.summary.template_kwargs.most_common(1)
        return json.loads(commonest[0][0]) if commonest else {}

    @property
    def system_prompt(self) -> str | None:
        """Return the system prompt that every conversation has, or None if there is no such prompt."""
        prompts = list(self.summary.system_prompts)
        return prompts[0] if len(prompts) == 1 and prompts[0] else None

    def micro_batch_tokens(self, per_device: int) -> int:
        """Return a micro-batch's token budget: `per_device` times the max length, with rare outliers left out."""
        if self.train.are_pairs:
            per_device *= 2
        if self.truncates:
            return per_device * self.max_length
        usual = max(int(np.percentile(self.train.lengths, 90, method="lower")), _ORDINARY_LENGTH)
        return max(per_device * min(usual, self.max_length), self.max_length)


def prepare(
    config: Config,
    tokenizer: Any,
    context: int | None,
    day: str | None = None,
    train_rows: Any = None,
    eval_rows: Any = None,
    purpose: str = "training",
    keeps_unanswered: bool = False,
) -> Prepared:
    """Read and tokenize the data, through the cache, and choose the training and evaluation examples.

    Any number of processes may call this at once. `context` is the model's context length, if it has one.
    `purpose` is what the rows of --data_path are for: "training" or "evaluation".
    `keeps_unanswered` makes a row with no answer an example with no loss, where it would be a bad row.
    `day` is an ISO date to stand for today, so that a template which writes the date gives the tokens it gave then.
    `train_rows` and `eval_rows` take the place of the data flags, each as a `datasets.Dataset` or a list of dicts.
    """
    _check_tokenizer(tokenizer)
    day = day or date.today().isoformat()
    labelling = _labelling(config, tokenizer, context, day)
    options = replace(ReadOptions.from_config(config), keeps_unanswered=keeps_unanswered)
    loader = Loader(config, tokenizer, options, labelling)
    groups = training_groups(config, train_rows, trains=purpose == "training")
    eval_groups = evaluation_groups(config, eval_rows, groups)

    data = loader.load(groups, purpose)
    summary = data.summary
    for_chats, for_instructions = labelling.templates
    template = for_instructions if summary.counts["instruction"] and not summary.chats else for_chats
    loader = loader.with_template(template)
    chosen, units, evaluation, eval_summary = data.everything, data.examples.unit_numbers(), None, None
    if eval_groups:
        eval_data = loader.load(eval_groups, "evaluation")
        first = first_units(eval_data.everything, eval_data.examples.unit_numbers(), config.max_eval_samples)
        evaluation = eval_data.examples.select(first)
        eval_summary = eval_data.summary
    elif fraction := config.eval_fraction or config.validation_split_percentage / 100:
        # Before weighting, so that no copy of a held-out row is trained on.
        chosen, held = hold_out(chosen, data.examples, fraction, config.order_seed)
        left_out = len(data.examples) - sum(map(len, [*chosen, *held]))
        if left_out:
            logger.info(
                "Evaluation leaves out %s that training rows have too.", pluralize(left_out, "held-out example")
            )
        evaluation = data.examples.select(first_units(held, units, config.max_eval_samples))
    if config.data_weights:
        chosen = weighted(chosen, units, config.data_weights, config.order_seed)
        if not any(map(len, chosen)):
            raise UserError("--data_weights leaves nothing to train on: the sources above 0 have no usable rows.")
    counts_rows = purpose == "evaluation" or data.examples.are_pairs
    chosen = first_units(chosen, units if counts_rows else np.arange(len(units)), config.max_train_samples)
    shares = [
        SourceShare(group.name, weight, len(indices), int(data.examples.supervised[indices].sum()))
        for group, weight, indices in zip(groups, config.data_weights or [1.0] * len(groups), chosen, strict=True)
    ]

    _report_unused_flags(config, loader.options, summary, eval_summary, evaluates=evaluation is not None)
    chat = ChatFormat(template, tokenizer)
    for name in config.chat_template_kwargs or ():
        if name not in template.source:
            logger.info("--chat_template_kwargs %s has no effect: the template does not use it.", name)
    # Tokenized rows are taken to follow the template that the user or the tokenizer names.
    names_a_template = config.template != "auto" or bool(tokenizer.chat_template)
    templated = summary.templated or (summary.counts["tokens"] > 0 and names_a_template)
    template_tokens = list(chat.emitted) if summary.templated else [tokenizer.eos_token]
    train = data.examples.select(chosen)
    longest = max(int(examples.lengths.max()) for examples in (train, evaluation) if examples)
    return Prepared(
        purpose=purpose,
        train=train,
        eval=evaluation,
        chat_template=chat.template.source,
        template_name=chat.template.name,
        plain_text=not templated,
        stop_token_ids=_stop_token_ids(config, tokenizer, chat, summary),
        template_token_ids=sorted(tokenizer.convert_tokens_to_ids(template_tokens)),
        thinking=_thinking_settings(chat, summary),
        max_length=config.model_max_length or longest,
        truncates=bool(config.model_max_length),
        day=day,
        summary=summary,
        eval_summary=eval_summary,
        shares=shares,
        flags=data_flag_values(config),
        source_digests=data.source_digests,
        questions=lambda: loader.questions(groups, set(train.rows.tolist())),
    )


def _check_tokenizer(tokenizer: Any) -> None:
    """Raise `UserError` if the tokenizer gives no token offsets or has no EOS token."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{type(tokenizer).__name__} gives no token offsets, which labels need. "
            "Name a tokenizer that has a tokenizer.json with --tokenizer_name."
        )
    if tokenizer.eos_token is None:
        raise UserError("The tokenizer has no EOS token. Name one with --eos_token.")


def _labelling(config: Config, tokenizer: Any, context: int | None, day: str) -> Labelling:
    """Choose the templates, and gather the flags that decide tokens and labels. `day` is the templates' date."""
    for_chats, for_instructions = (
        replace(template, day=day) if "strftime_now" in template.source else template
        for template in choose_templates(config, tokenizer)
    )
    block_size, limit = config.block_size, config.model_max_length or context
    if block_size and limit and block_size > limit:
        logger.info("Pieces have %d tokens, as --block_size is beyond that limit. --model_max_length sets it.", limit)
        block_size = limit
    return Labelling(
        templates=(for_chats, for_instructions),
        max_length=config.model_max_length,
        context=context,
        block_size=block_size,
        mask_passages=config.use_special_tokens,
        train_on=config.train_on,
        drop_reasoning=config.drop_reasoning,
        tags_in_text=config.tags_in_text,
    )


def _report_unused_flags(
    config: Config, options: ReadOptions, summary: Summary, eval_summary: Summary | None, evaluates: bool
) -> None:
    """Log the data flags that have no effect. Raise `UserError` for one that names a field which no row has."""
    both = summary.joined(eval_summary)
    named = [(f"--columns {ours}={theirs}", theirs) for ours, theirs in options.pairs]
    if options.text_field not in (None, "text") and both.counts["text"]:
        named.append((f"--dataset_text_field {options.text_field}", str(options.text_field)))
    for flag, name in named:
        if name not in both.renamed:
            raise UserError(f"{flag} names a field that no usable row has. Check its spelling, or leave it out.")
    if options.text_field and options.text_field not in both.renamed:
        logger.info("--dataset_text_field has no effect: the rows are chats, or lack that field.")
    if config.block_size and not (both.counts["text"] or both.counts["tokens"]):
        logger.info("--block_size has no effect: no row is plain text.")
    if config.validation_split_percentage and eval_summary:
        logger.info("--validation_split_percentage has no effect: evaluation data is given.")
    if config.max_eval_samples and not evaluates:
        logger.info("--max_eval_samples has no effect: there is no evaluation data.")


def _stop_token_ids(config: Config, tokenizer: Any, chat: ChatFormat, summary: Summary) -> list[int]:
    """Return the ids at which generation should stop: the template's end tags, and EOS where rows end in it."""
    stops = [tag for tag in chat.end_tags if chat.added.fullmatch(tag)]
    if not stops or config.eos_token or summary.counts["text"] or summary.counts["tokens"]:
        stops.append(tokenizer.eos_token)
    return tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops)))


def _thinking_settings(chat: ChatFormat, summary: Summary) -> list[Thinking]:
    """Return the settings of the template's thinking switch that answers are trained under, with their counts."""
    if not (switch := ReasoningFormat(chat).switch):
        return []
    counts = summary.counts
    settings = [Thinking(True, switch.on, counts["thinking_on"]), Thinking(False, switch.off, counts["thinking_off"])]
    return [setting for setting in settings if setting.answers]


def describe_thinking(settings: Iterable[Thinking]) -> str:
    parts = [
        f"{json.dumps(kwargs)} for {pluralize(answers, 'answer')} {'with' if reasoned else 'without'} reasoning"
        for reasoned, kwargs, answers in settings
    ]
    return f"chat_template_kwargs set from the answers: {', '.join(parts)}"


def data_flag_values(config: Config) -> dict[str, str]:
    """Return the values of the flags that decide the training examples, as the text that a checkpoint stores."""
    return {name: _flag_text(getattr(config, name)) for name in _DECIDING_FLAGS}


def _flag_text(value: Any) -> str:
    """Return a flag's value as text for a message. A hash stands for a long text, such as a template."""
    if isinstance(value, str) and len(value) > _MAX_FLAG_CHARS:
        return f"(text {hash_json(value)[:8]})"
    return " ".join(map(str, value if isinstance(value, tuple) else [value])) if value else "not given"


def label_dump_file(path: str | PathLike[str]) -> ResultFile:
    return ResultFile("--dump_labels", Path(path), LABEL_FIELDS)


def dump_labels(examples: Examples, path: str | PathLike[str]) -> None:
    """Write each example's row number, input ids and labels to `path` as JSON Lines."""
    lines = ({"row": row, "input_ids": ids.tolist(), "labels": labels.tolist()} for row, ids, labels in examples)
    label_dump_file(path).write(lines)
