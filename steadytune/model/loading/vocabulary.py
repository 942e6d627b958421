"""The rows of tokens that a base has not learned: those that a run adds, and those that pre-training never saw."""

import math
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...config import Config
from ...state import StateReader
from ..architecture import Architecture
from ..generation import stop_ids
from ..lora.adapter_weights import stored_vocabulary
from .tokenizer import added_token_ids, published_length, saved_length

_FIRST_COLUMNS = 128


def first_new_token(config: Config, tokenizer: Any, stored_rows: int) -> int:
    """Return the id from which on the tokens are new to the model, whether they land on spare rows or on new ones.

    A tokenizer from elsewhere may lack tokens that the model has learned, so it says nothing of the stored rows.
    """
    came_with_weights = config.tokenizer_name in (None, config.model_name_or_path, config.lora_weight_path)
    return min(published_length(tokenizer), stored_rows) if came_with_weights else stored_rows


def trained_token_rows(
    config: Config, architecture: Architecture, tokenizer: Any, untrained: Sequence[int] = ()
) -> list[int]:
    """Return the tokens whose rows train beside an adapter. Added ones come last, so that a later run can add more."""
    if tokenizer is None:
        return []
    stored_rows = max(architecture.config.get_text_config().vocab_size, _given_adapter_vocab_size(config))
    added = sorted({*added_token_ids(config, tokenizer), *range(stored_rows, len(tokenizer))})
    return list(dict.fromkeys([*untrained, *added]))


def vocabulary_rows(config: Config, tokenizer: Any) -> int:
    """Return the least number of rows that the embedding needs."""
    return max(len(tokenizer), _given_adapter_vocab_size(config))


def _given_adapter_vocab_size(config: Config) -> int:
    return stored_vocabulary(Path(config.lora_weight_path)) if config.lora_weight_path else 0


def untrained_tokens(tokens: Sequence[int], embedding_weight: torch.Tensor) -> list[int]:
    """Return those `tokens` whose embedding rows are near zero or near copies of other rows.

    Tokens that pre-training never saw either decay towards zero or, in a tied embedding, all drift the same way.
    """
    weight = embedding_weight.detach()
    ids = [index for index in tokens if index < len(weight)]
    if not ids:
        return []
    rows = weight[ids].float()
    typical = weight[:: max(1, len(weight) // 4096)].float().norm(dim=1).median()
    near_copies = _count_near(rows, weight, 0.1 * typical) - 1
    untrained = (rows.norm(dim=1) < 0.1 * typical) | (near_copies >= 2)
    return [index for index, is_untrained in zip(ids, untrained, strict=True) if is_untrained]


def _count_near(rows: torch.Tensor, table: torch.Tensor, radius: torch.Tensor) -> torch.Tensor:
    """Count, for each of `rows`, the rows of `table` that are nearer to it than `radius`."""
    counts = torch.zeros(len(rows), dtype=torch.long)
    for block in table.split(8192):
        # Rows are at least as far apart as their first columns, which rule out nearly all of the table unread.
        may_be_near = torch.cdist(rows[:, :_FIRST_COLUMNS], block[:, :_FIRST_COLUMNS].float()) < radius
        counts += (torch.cdist(rows, block[may_be_near.any(dim=0)].float()) < radius).sum(dim=1)
    return counts


def untrained_in_checkpoint(tokens: Sequence[int], saved: StateReader, model: Any) -> list[int]:
    """Return those `tokens` that look untrained in the embedding that `saved` has for `model`, if it has one."""
    embedding = model.get_input_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is embedding)
    if name not in saved.shapes:
        return []
    shape = saved.shapes[name]
    return untrained_tokens(tokens, saved.read("weight", name, 0, math.prod(shape)).view(shape))


def first_trained_eos(model: Any, tokenizer: Any, first_new: int) -> int | None:
    """Return the base's first EOS token that pre-training has seen, or None. Tokens from `first_new` on are new."""
    eos_ids = [*stop_ids(model.config.get_text_config()), tokenizer.eos_token_id]
    eos_ids = [token for token in eos_ids if token is not None and token < first_new]
    untrained = untrained_tokens(eos_ids, model.get_input_embeddings().weight)
    return next((token for token in eos_ids if token not in untrained), None)


def without_spare_rows(saved: StateReader, folder: Path, config: Config, model: Any, tokenizer: Any) -> StateReader:
    """Return `saved` without its embeddings' padding rows, which would overwrite those of this run's new tokens."""
    rows = model.config.get_text_config().vocab_size
    saved_tokens = saved_length(folder, config)
    if saved_tokens is None or not first_new_token(config, tokenizer, rows) <= saved_tokens < len(tokenizer):
        return saved
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    end_parameters = {*embedding.parameters(), *head.parameters()}
    shapes = dict(saved.shapes)
    for name, parameter in model.named_parameters():
        is_token_table = (parameter in end_parameters or "token" in name) and parameter.shape[:1] == (rows,)
        if is_token_table and name in shapes:
            shapes[name] = (min(saved_tokens, shapes[name][0]), *shapes[name][1:])
    return SimpleNamespace(shapes=shapes, read=saved.read)
