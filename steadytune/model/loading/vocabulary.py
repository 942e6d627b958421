"""The rows of tokens that a base has not learned: those that a run adds, and those that pre-training never saw."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...config import Config
from ...data.prepare import Prepared
from ...state import Kind, StateReader
from ..architecture import Architecture
from ..generation import stop_ids
from ..lora.adapter_weights import stored_vocabulary
from .tokenizer import added_token_ids, published_length, saved_length

_FIRST_COLUMNS = 128


def first_new_token(config: Config, tokenizer: Any, stored_rows: int) -> int:
    """The id from which on the tokens are new to the model, whether they land on spare rows or on new ones.

    A tokenizer from elsewhere may lack tokens that the model has learned, so it says nothing of the stored rows.
    """
    came_with_weights = config.tokenizer_name in (None, config.model_name_or_path, config.lora_weight_path)
    return min(published_length(tokenizer), stored_rows) if came_with_weights else stored_rows


def tokens_in_use(data: Prepared, tokenizer: Any) -> list[int]:
    """The template's tokens, and the tokenizer's other added tokens that the training data has."""
    return sorted({*data.template_token_ids, *data.train.tokens_among(list(tokenizer.added_tokens_decoder))})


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


def end_of_text(model: Any, tokenizer: Any, known: int) -> int | None:
    """The first EOS token of the base that pre-training has seen. The tokens from `known` on are new."""
    ends = [*stop_ids(model.config.get_text_config()), tokenizer.eos_token_id]
    ends = [token for token in ends if token is not None and token < known]
    untrained = untrained_tokens(ends, model.get_input_embeddings().weight)
    return next((token for token in ends if token not in untrained), None)


@dataclass(frozen=True)
class _FirstRows:
    """A checkpoint whose tensors end where `shapes` says."""

    saved: StateReader
    shapes: Mapping[str, tuple[int, ...]]

    def read(self, kind: Kind, name: str, start: int, stop: int) -> torch.Tensor:
        return self.saved.read(kind, name, start, stop)


def without_spare_rows(saved: StateReader, folder: Path, config: Config, model: Any, tokenizer: Any) -> StateReader:
    """The checkpoint in `folder`, less the spare rows that would overwrite those of the tokens that this run adds."""
    rows = model.config.get_text_config().vocab_size
    known = saved_length(folder, config)
    if known is None or not first_new_token(config, tokenizer, rows) <= known < len(tokenizer):
        return saved
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = {*embedding.parameters(), *head.parameters()}
    shapes = dict(saved.shapes)
    for name, parameter in model.named_parameters():
        is_token_table = (parameter in ends or "token" in name) and parameter.shape[:1] == (rows,)
        if is_token_table and name in shapes:
            shapes[name] = (min(known, shapes[name][0]), *shapes[name][1:])
    return _FirstRows(saved, shapes)
