"""Finds template tokens that pre-training never saw."""

import logging
from typing import Any

import torch

from ..data.prepare import Prepared

logger = logging.getLogger(__name__)


def warn_untrained_tokens(prepared: Prepared, tokenizer: Any, embedding_weight: torch.Tensor) -> None:
    """Warns of template tokens whose rows are near zero or near copies of other rows.

    Tokens that pre-training never saw either decay towards zero or, in a tied embedding, all drift the same way.
    """
    weight = embedding_weight.detach()
    ids = [index for index in prepared.template_token_ids if index < len(weight)]
    if not ids:
        return
    rows = weight[ids].float()
    typical = weight[:: max(1, len(weight) // 4096)].float().norm(dim=1).median()
    twins = sum((torch.cdist(rows, block.float()) < 0.1 * typical).sum(dim=1) for block in weight.split(8192)) - 1
    untrained = (rows.norm(dim=1) < 0.1 * typical) | (twins >= 2)
    if names := [tokenizer.convert_ids_to_tokens(index) for index, bad in zip(ids, untrained, strict=True) if bad]:
        logger.warning(
            "The template relies on %s, whose embeddings look untrained, as in a base model. The model may be slow to "
            "learn where turns end, above all with LoRA. Start from the chat model, or use --template vicuna.",
            ", ".join(names),
        )
