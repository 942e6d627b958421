"""The rows of tokens that a base has not learned: those that a run adds, and those that pre-training never saw."""

import logging
import math
import random
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from ...config import Config
from ...state import StateReader
from ..architecture import Architecture
from ..generation import stop_ids
from ..lora.adapter_weights import stored_vocabulary
from .tokenizer import added_token_ids

logger = logging.getLogger(__name__)

_PAIRS = 16  # The mean difference of this many pairs of rows is about a third as long as a row.
_FIRST_COLUMNS = 128


def trained_token_rows(
    config: Config, architecture: Architecture, tokenizer: Any, untrained: Sequence[int] = ()
) -> list[int]:
    """The tokens whose rows train beside an adapter. Added ones come last, so that a later run can add more."""
    if tokenizer is None:
        return []
    stored_rows = max(architecture.config.get_text_config().vocab_size, _rows_of_given_adapter(config))
    added = sorted({*added_token_ids(config, tokenizer), *range(stored_rows, len(tokenizer))})
    return list(dict.fromkeys([*untrained, *added]))


def vocabulary_rows(config: Config, tokenizer: Any) -> int:
    """The least number of rows that the embedding needs."""
    return max(len(tokenizer), _rows_of_given_adapter(config))


def _rows_of_given_adapter(config: Config) -> int:
    return stored_vocabulary(Path(config.lora_weight_path)) if config.lora_weight_path else 0


def untrained_tokens(tokens: Sequence[int], embedding_weight: torch.Tensor) -> list[int]:
    """Those `tokens` whose rows are near zero or near copies of other rows.

    Tokens that pre-training never saw either decay towards zero or, in a tied embedding, all drift the same way.
    """
    weight = embedding_weight.detach()
    ids = [index for index in tokens if index < len(weight)]
    if not ids:
        return []
    rows = weight[ids].float()
    typical = weight[:: max(1, len(weight) // 4096)].float().norm(dim=1).median()
    twins = _count_near(rows, weight, 0.1 * typical) - 1
    untrained = (rows.norm(dim=1) < 0.1 * typical) | (twins >= 2)
    return [index for index, bad in zip(ids, untrained, strict=True) if bad]


def _count_near(rows: torch.Tensor, table: torch.Tensor, radius: torch.Tensor) -> torch.Tensor:
    """Count, for each of `rows`, the rows of `table` that are nearer to it than `radius`."""
    counts = torch.zeros(len(rows), dtype=torch.long)
    for block in table.split(8192):
        # Rows are at least as far apart as their first columns, which rule out nearly all of the table unread.
        may_be_near = torch.cdist(rows[:, :_FIRST_COLUMNS], block[:, :_FIRST_COLUMNS].float()) < radius
        counts += (torch.cdist(rows, block[may_be_near.any(dim=0)].float()) < radius).sum(dim=1)
    return counts


def untrained_in_checkpoint(tokens: Sequence[int], saved: StateReader, model: Any) -> list[int]:
    """Those `tokens` that look untrained in the embedding that `saved` has for `model`, if it has one."""
    embedding = model.get_input_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is embedding)
    if name not in saved.shapes:
        return []
    shape = saved.shapes[name]
    return untrained_tokens(tokens, saved.read("weight", name, 0, math.prod(shape)).view(shape))


@torch.no_grad()
def restart_rows(model: Any, tokenizer: Any, tokens: Sequence[int], stops: Collection[int], seed: int) -> None:
    """Move the rows of the untrained `tokens` apart from their copies, in a way that depends only on `seed`.

    A token that is one of n copies cannot get more than 1/n of the probability, and fine-tuning's learning rates take
    thousands of updates to part them. A token in `stops` starts beside the one at which pre-training's texts ended, so
    that the model need only learn to use it sooner.
    """
    if not tokens:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    end_of_text = _end_of_text(model.config, tokenizer, embedding.weight)
    for token in tokens:
        start = end_of_text if token in stops and end_of_text is not None else token
        others = random.Random(f"{seed}/{token}").choices(range(len(embedding.weight)), k=2 * _PAIRS)
        for table in {embedding.weight, head.weight}:
            added, subtracted = table[others].double().chunk(2)
            table[token] = table[start].double() + (added - subtracted).mean(dim=0)
        if getattr(head, "bias", None) is not None:
            head.bias[token] = head.bias[start]
    names = ", ".join(tokenizer.convert_ids_to_tokens(tokens))
    logger.info("The embeddings of %s look untrained, so their rows train from new values.", names)


def _end_of_text(base_config: Any, tokenizer: Any, embedding_weight: torch.Tensor) -> int | None:
    """The first EOS token of the base that pre-training has seen."""
    ends = [*stop_ids(base_config.get_text_config()), tokenizer.eos_token_id]
    ends = [token for token in ends if token is not None and token < len(embedding_weight)]
    untrained = untrained_tokens(ends, embedding_weight)
    return next((token for token in ends if token not in untrained), None)
