"""The embedding rows of tokens that a base has not learned: those that a run adds, and those left untrained."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..config import Config
from ..data.prepare import Prepared
from ..distributed.world import World
from ..errors import first_few
from ..identity import ContinuedRun
from ..standalone.resize import initialize_rows, resize_embeddings, token_tables
from ..state import StateReader
from .architecture import Architecture
from .families.wrappers import freeze_towers
from .generation import stop_ids
from .loading.tokenizer import added_token_ids, published_length, saved_length
from .lora.adapter_weights import stored_vocabulary
from .lora.attach import tokens_without_given_rows, unlearnable_tokens
from .parameters import ADAPTER, trains_in_full

logger = logging.getLogger(__name__)

_FIRST_COLUMNS = 128


def prepare_tokens(
    model: Any,
    config: Config,
    tokenizer: Any,
    data: Prepared,
    world: World,
    continued: ContinuedRun | None,
    starts_training: bool,
) -> list[int]:
    """Resize the embedding and the head. If the run `starts_training`, initialize new and untrained tokens' rows.

    A run whose labels were corrected initializes the new tokens too. Its checkpoint then replaces those that it has.
    Only rows that will train are initialized. A checkpoint then holds them all, so a resume and an export need not know
    how they began. Returns the tokens whose rows must train beside an adapter, though the run did not add them.
    """
    old_rows = len(model.get_input_embeddings().weight)
    with world.fail_together():
        resize_and_freeze(model, config, tokenizer)
    if (rows := len(model.get_input_embeddings().weight)) > old_rows:
        message = "The tokenizer has %d tokens, so the embedding and the head grow from %d rows to %d."
        logger.info(message, len(tokenizer), old_rows, rows)
    untrained_before = continued_untrained_tokens(continued)
    if not (starts_training or (continued and continued.corrected)):
        return untrained_before

    first_new = first_new_token(config, tokenizer, old_rows)
    new = tokens_without_given_rows(config, model, range(first_new, len(tokenizer)))
    untrained = []
    if starts_training and (continued is None or config.lora):  # A whole model's checkpoint brings its own rows.
        untrained = world.on_rank_zero(lambda: _untrained_in_use(model, config, tokenizer, data, old_rows, first_new))
    if untrained:
        names = first_few(tokenizer.convert_ids_to_tokens(untrained))
        logger.info("The embeddings of %s look untrained, so their rows train from new values.", names)

    if fresh := [*untrained, *new]:
        eos = world.on_rank_zero(lambda: first_trained_eos(model, tokenizer, first_new))
        start_beside = {} if eos is None else dict.fromkeys(data.stop_token_ids, eos)
        for table in _trainable_token_tables(model, config):
            initialize_rows(table, fresh, first_new, start_beside, config.seed)
    added = added_token_ids(config, tokenizer)
    return untrained_before + [token for token in untrained if token not in added]


def resize_and_freeze(model: Any, config: Config, tokenizer: Any) -> None:
    """Resize the embeddings for the tokenizer, if there is one, and freeze vision and audio towers, in place."""
    if tokenizer is not None:
        resize_embeddings(model, max(len(tokenizer), _given_adapter_vocab_size(config)), config.seed)
    freeze_towers(model)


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


def continued_untrained_tokens(continued: ContinuedRun | None) -> list[int]:
    """Return the tokens whose rows the continued run trains beside its adapter because they looked untrained."""
    adapter = continued.adapter if continued else None
    return list(adapter.untrained_tokens or ()) if adapter else []


def _given_adapter_vocab_size(config: Config) -> int:
    return stored_vocabulary(Path(config.lora_weight_path)) if config.lora_weight_path else 0


def _trainable_token_tables(model: Any, config: Config) -> list[torch.Tensor]:
    """Return the parameters with a row for each token, such as the embedding, whose new rows will train."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # Of a tied head, peft's token rows hold the weight and not the bias.
    frozen_bias = head.bias if config.lora and head.weight is embedding.weight else None
    return [table for table in token_tables(model).values() if table is not frozen_bias]


def _untrained_in_use(
    model: Any, config: Config, tokenizer: Any, data: Prepared, old_rows: int, first_new: int
) -> list[int]:
    """Return the tokens below `first_new` that the run uses or names, and that the base seems never to have learned."""
    in_data = data.train.tokens_among(list(tokenizer.added_tokens_decoder))
    candidates = {*data.template_token_ids, *in_data, *added_token_ids(config, tokenizer)}
    candidates = {token for token in candidates if token < first_new}
    tokens = untrained_tokens(sorted(candidates), model.get_input_embeddings().weight[:old_rows])
    return unlearnable_tokens(config, model, tokens) if config.lora else tokens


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
