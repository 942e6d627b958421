"""Finds template tokens that pre-training never saw."""

import logging
from collections.abc import Collection
from typing import Any

import torch

from ..data.prepare import Prepared

logger = logging.getLogger(__name__)


def untrained_tokens(prepared: Prepared, embedding_weight: torch.Tensor) -> list[int]:
    """The template's tokens whose rows are near zero or near copies of other rows.

    Tokens that pre-training never saw either decay towards zero or, in a tied embedding, all drift the same way.
    """
    weight = embedding_weight.detach()
    ids = [index for index in prepared.template_token_ids if index < len(weight)]
    if not ids:
        return []
    rows = weight[ids].float()
    typical = weight[:: max(1, len(weight) // 4096)].float().norm(dim=1).median()
    twins = sum((torch.cdist(rows, block.float()) < 0.1 * typical).sum(dim=1) for block in weight.split(8192)) - 1
    untrained = (rows.norm(dim=1) < 0.1 * typical) | (twins >= 2)
    return [index for index, bad in zip(ids, untrained, strict=True) if bad]


def warn_untrained_tokens(
    prepared: Prepared, tokenizer: Any, embedding_weight: torch.Tensor, trained_rows: Collection[int] = ()
) -> None:
    """`trained_rows` are the tokens whose rows train beside an adapter, which is the cure."""
    found = untrained_tokens(prepared, embedding_weight)
    if cured := [token for token in found if token in trained_rows]:
        logger.info(
            "The embeddings of %s look untrained, so their rows train beside the adapter.",
            ", ".join(tokenizer.convert_ids_to_tokens(cured)),
        )
    if others := [token for token in found if token not in trained_rows]:
        logger.warning(
            "The template relies on %s, whose embeddings look untrained, as in a base model. The model may be slow to "
            "learn where turns end. Start from the chat model, or use --template vicuna.",
            ", ".join(tokenizer.convert_ids_to_tokens(others)),
        )
