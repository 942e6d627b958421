"""Gives a loaded base a row for each of the tokenizer's tokens, and first values to the rows that it never learned."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..config import Config
from ..data.prepare import Prepared
from ..distributed.world import World
from ..identity import ContinuedRun
from ..standalone.resize import initialize_rows, token_tables
from . import build
from .loading import vocabulary
from .loading.fingerprint import BaseModelRef
from .loading.tokenizer import added_token_ids, published_length
from .lora.settings import tokens_without_given_rows, unlearnable_tokens
from .parameters import ADAPTER, trains_in_full

logger = logging.getLogger(__name__)

_TOKENS_IN_LOG = 8


def prepare_tokens(
    model: Any,
    config: Config,
    base: BaseModelRef,
    tokenizer: Any,
    data: Prepared,
    world: World,
    continued: ContinuedRun | None,
    starts_training: bool,
) -> list[int]:
    """Resize the tables of tokens. If the run `starts_training`, initialize the rows of new and untrained tokens.

    A run whose labels were corrected initializes the new tokens too. Its checkpoint then replaces those that it has.
    Only rows that will train are initialized. A checkpoint then holds them all, so a resume and an export need not know
    how they began. Returns the tokens whose rows must train beside an adapter, though the run did not add them.
    """
    with world.fail_together():
        build.resize_and_freeze(model, config, tokenizer)
    if (rows := len(model.get_input_embeddings().weight)) > base.vocabulary:
        message = "The tokenizer has %d tokens, so the embedding and the head grow from %d rows to %d."
        logger.info(message, len(tokenizer), base.vocabulary, rows)
    untrained_before = build.continued_untrained_tokens(continued)
    if not (starts_training or (continued and continued.corrected)):
        return untrained_before

    first_new = vocabulary.first_new_token(config, tokenizer, base.vocabulary)
    new = tokens_without_given_rows(config, model, range(first_new, len(tokenizer)))
    untrained = []
    if starts_training and (continued is None or config.lora):  # A whole model's checkpoint brings its own rows.
        untrained = world.on_rank_zero(lambda: _untrained_tokens(model, config, tokenizer, data, base, first_new))
    if untrained:
        names = ", ".join(tokenizer.convert_ids_to_tokens(untrained[:_TOKENS_IN_LOG]))
        more = f" and {len(untrained) - _TOKENS_IN_LOG:,} more" if len(untrained) > _TOKENS_IN_LOG else ""
        logger.info("The embeddings of %s%s look untrained, so their rows train from new values.", names, more)

    if fresh := [*untrained, *new]:
        eos = world.on_rank_zero(lambda: vocabulary.first_trained_eos(model, tokenizer, first_new))
        start_beside = {} if eos is None else dict.fromkeys(data.stop_token_ids, eos)
        for table in _trainable_token_tables(model, config):
            initialize_rows(table, fresh, first_new, start_beside, config.seed)
    added = added_token_ids(config, tokenizer)
    return untrained_before + [token for token in untrained if token not in added]


@contextmanager
def keeping_new_rows(adapted: Any, config: Config, tokenizer: Any) -> Iterator[None]:
    """Restore the initial rows of this run's new tokens after the block, in which a given adapter loads.

    One that brings a padded embedding would put its spare rows there. Only its own tokenizer shows that they are spare.
    """
    has_own_tokenizer = config.lora_weight_path and config.tokenizer_name == config.lora_weight_path
    new = range(published_length(tokenizer), len(tokenizer)) if has_own_tokenizer else range(0)
    places = []
    for module in adapted.modules() if new else ():
        if hasattr(module, "trainable_tokens_delta") and ADAPTER in module.trainable_tokens_delta:
            rows = [row for row, token in enumerate(module.token_indices[ADAPTER]) if token in new]
            places.append((module.trainable_tokens_delta[ADAPTER].data, rows))
    for layer in (adapted.get_input_embeddings(), adapted.get_output_embeddings()) if new else ():
        if trains_in_full(layer):
            places += [(table.data, list(new)) for table in layer.modules_to_save[ADAPTER].parameters()]
    initial_rows = [table[rows] for table, rows in places]
    yield
    for (table, rows), values in zip(places, initial_rows, strict=True):
        table[rows] = values


def _untrained_tokens(
    model: Any, config: Config, tokenizer: Any, data: Prepared, base: BaseModelRef, first_new: int
) -> list[int]:
    """Return the tokens below `first_new` that the run uses or names, and that the base seems never to have learned."""
    in_data = data.train.tokens_among(list(tokenizer.added_tokens_decoder))
    candidates = {*data.template_token_ids, *in_data, *added_token_ids(config, tokenizer)}
    candidates = {token for token in candidates if token < first_new}
    tokens = vocabulary.untrained_tokens(sorted(candidates), model.get_input_embeddings().weight[: base.vocabulary])
    return unlearnable_tokens(config, model, tokens) if config.lora else tokens


def _trainable_token_tables(model: Any, config: Config) -> list[torch.Tensor]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # Of a tied head, peft's token rows hold the weight and not the bias.
    frozen_bias = head.bias if config.lora and head.weight is embedding.weight else None
    return [table for table in token_tables(model).values() if table is not frozen_bias]
