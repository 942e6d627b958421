"""Gives a loaded base a row for each of the tokenizer's tokens, and first values to the rows that it never learned."""

import logging
from typing import Any

from ..config import Config
from ..data.prepare import Prepared
from ..distributed.world import World
from ..identity import Continued
from . import build
from .loading import vocabulary
from .loading.base_model import BaseModelRef
from .lora.settings import unlearnable_tokens

logger = logging.getLogger(__name__)


def prepare_tokens(
    model: Any,
    config: Config,
    base: BaseModelRef,
    tokenizer: Any,
    data: Prepared,
    world: World,
    continued: Continued | None,
    starts_training: bool,
) -> list[int]:
    """Resize the embedding and the head. Returns the base's tokens that look untrained, and whose rows must train."""
    _resize(model, config, base, tokenizer, world)
    untrained = build.continued_untrained_tokens(continued)
    if starts_training and (continued is None or config.lora):  # A whole model's checkpoint brings its own rows.
        untrained += _restart_untrained_rows(model, config, base, tokenizer, data, world)
    return untrained


def _resize(model: Any, config: Config, base: BaseModelRef, tokenizer: Any, world: World) -> None:
    with world.together():
        build.resize_and_freeze(model, config, tokenizer)
    if (rows := len(model.get_input_embeddings().weight)) > base.vocabulary:
        wording = "The tokenizer has %d tokens, so the embedding and the head grow from %d rows to %d."
        logger.info(wording, len(tokenizer), base.vocabulary, rows)


def _restart_untrained_rows(
    model: Any, config: Config, base: BaseModelRef, tokenizer: Any, data: Prepared, world: World
) -> list[int]:
    """Returns the template's tokens that look untrained, and whose rows now have new values and must train."""
    stored = model.get_input_embeddings().weight[: base.vocabulary]
    tokens = world.on_leader(lambda: vocabulary.untrained_tokens(data.template_token_ids, stored))
    if config.lora:
        tokens = unlearnable_tokens(config, model, tokens)
    vocabulary.restart_rows(model, tokenizer, tokens, data.stop_token_ids, config.seed)
    return tokens
