"""Give a transformers model rows for new tokens, partitioned by ZeRO-3 or not. This file works when copied alone.

old_length, eos = len(tokenizer), tokenizer.eos_token_id
tokenizer.add_tokens(["<|user|>", "<|end|>"], special_tokens=True)
end = tokenizer.convert_tokens_to_ids("<|end|>")
resize_embeddings(model, len(tokenizer), old_length=old_length, start_beside={end: eos})
"""

import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

# A new row is a weighted average of this many old ones. Fewer would resemble one existing token; more would pull all
# new rows to the mean, where the model cannot tell them apart.
_PARENTS = 8
_PAIRS = 16  # The mean difference of this many pairs of rows is about a third as long as a row.


def resize_embeddings(
    model: Any,
    length: int,
    seed: int = 0,
    *,
    old_length: int | None = None,
    start_beside: Mapping[int, int] | None = None,
) -> tuple[int, int]:
    """Give each of the `token_tables` at least `length` rows, and return the old and new row counts.

    Call it on every rank, before making the optimizer and before wrapping the model in peft, DDP or FSDP.

    `old_length` is the tokenizer's length before tokens were added. A padded vocabulary, such as Qwen's, has spare rows
    past it, which are all alike. The tokens that land there are initialized as those on new rows are.

    `start_beside` maps a new end token to the EOS token of pre-training. See `initialize_rows`.
    """
    old_rows = _rows(model.get_input_embeddings().weight)
    trained_rows = old_rows if old_length is None else min(old_length, old_rows)
    if length <= trained_rows:
        return old_rows, old_rows

    _check_can_resize(model)
    if start_beside and max(start_beside.values()) >= trained_rows:
        raise ValueError("start_beside must map each new token to an old one. Read the EOS id before changing it.")
    if length > old_rows:
        _grow_tables(model, old_rows, length, seed)
    if trained_rows < old_rows or start_beside:
        for table in token_tables(model).values():
            initialize_rows(table, range(trained_rows, length), trained_rows, start_beside or {}, seed)
    return old_rows, max(old_rows, length)


@torch.no_grad()
def initialize_rows(
    table: torch.Tensor, tokens: Sequence[int], known: int, start_beside: Mapping[int, int], seed: int = 0
) -> None:
    """Give `tokens` distinct rows in one of the `token_tables`, made in place from its first `known` rows.

    A row is an average of known rows, the same ones in the embedding, the head and its bias. A token's logit therefore
    starts as an average of old logits, so it cannot outrank the token that the model would have chosen.

    An end token must come to outrank them all, which at fine-tuning's learning rates is too far from an average. So a
    token in `start_beside` starts near the token that it maps to, and the model need only learn to end sooner.
    """
    if table.is_meta or not table.is_floating_point():  # Any row of a table of indices will do.
        return
    with _gathered(table, writes=True):
        for token in tokens:
            if token in start_beside:
                table[token] = _row_beside(table[:known], start_beside[token], token, seed)
            else:
                table[token] = _average_row(table[:known], token, seed)


def _grow_tables(model: Any, old: int, length: int, seed: int) -> None:
    """Replace every token table with one of `length` rows, and update the sizes in the modules and the config."""
    head, tables = model.get_output_embeddings(), token_tables(model).values()
    # Keyed by identity, so that all owners of a tied weight get the same parameter back.
    grown = {id(table): _grow(table, length, seed) for table in tables}
    for module in model.modules():
        own = [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]
        for name, table in own:
            if id(table) in grown:
                setattr(module, name, grown[id(table)])
                if isinstance(module, nn.Embedding):
                    module.num_embeddings = length
        # Models copy the config's size when they are built, and some shape their logits by that copy.
        _replace_sizes(module, old, length)
    if head is not None:
        head.out_features = length
    set_vocabulary_size(model.config, length)


def token_tables(model: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that have a row for each token, by name. A tied weight is listed once.

    Besides the embedding and the head, a model may have embeddings for each layer, or a table of each token's experts.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = _rows(embedding.weight)
    tables = [embedding.weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    for name, module in model.named_modules():
        # The name tells these from a table of positions that happens to be as long.
        if isinstance(module, nn.Embedding) and "token" in name.rpartition(".")[2] and _rows(module.weight) == rows:
            tables.append(module.weight)
    saved = model.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers():
        if name in saved and buffer.dtype == torch.long and buffer.shape[:1] == (rows,):
            tables.append(buffer)
    identities = {id(table) for table in tables}
    return {name: each for name, each in [*model.named_parameters(), *model.named_buffers()] if id(each) in identities}


def set_vocabulary_size(config: Any, length: int) -> None:
    """Change `vocab_size`, and the settings that give the same size for other tables."""
    text = config.get_text_config()
    old = text.vocab_size
    _replace_sizes(config, old, length)
    _replace_sizes(text, old, length)
    text.vocab_size = length


def with_more_rows(old: torch.Tensor, length: int, seed: int = 0) -> torch.Tensor:
    """Return a copy of a table that is grown to `length` rows, each new one a seeded average of old ones."""
    table = old.new_empty((length, *old.shape[1:]))
    if not old.is_meta:
        table[: len(old)] = old
        for row in range(len(old), length):
            table[row] = _average_row(old, row, seed)
    return table


def _replace_sizes(owner: Any, old: int, length: int) -> None:
    """Set to `length` each of `owner`'s attributes that is named vocab_size... and equals `old`."""
    for name, value in list(vars(owner).items()):
        if name.startswith("vocab_size") and value == old:
            setattr(owner, name, length)


def _check_can_resize(model: Any) -> None:
    """Raise `ValueError` if the embedding or head is wrapped by peft, sharded, quantized, or of another size."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    parameters = [table for table in token_tables(model).values() if isinstance(table, nn.Parameter)]
    if any(hasattr(module, "base_layer") or hasattr(module, "original_module") for module in modules):
        raise ValueError("peft has wrapped the embedding or the head. Resize before calling get_peft_model.")
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        raise ValueError("The embedding is already sharded. Resize before applying FSDP or tensor parallelism.")
    if not all(parameter.is_floating_point() for parameter in parameters):
        raise ValueError("A quantized embedding or head cannot grow. Leave both out of the quantization.")
    if len(rows := {_rows(parameter) for parameter in parameters}) > 1:
        raise ValueError(f"The embedding and the head must have equally many rows, and they have {sorted(rows)}.")


def _rows(parameter: torch.Tensor) -> int:
    """Return a table's row count. Under ZeRO-3 its shape is (0,), and the real one is in `ds_shape`."""
    return getattr(parameter, "ds_shape", parameter.shape)[0]


def _gathered(parameter: torch.Tensor, writes: bool = False) -> AbstractContextManager[object]:
    """Return a context in which a ZeRO-3 parameter is gathered. With `writes`, rank 0's changes are kept."""
    if not hasattr(parameter, "ds_shape"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([parameter], modifier_rank=0 if writes else None)


@torch.no_grad()
def _grow(parameter: torch.Tensor, length: int, seed: int) -> torch.Tensor:
    """Return a new parameter or buffer with `length` rows, which ZeRO-3 partitions if it did the old one."""
    if not isinstance(parameter, nn.Parameter):
        return with_more_rows(parameter, length, seed)
    with _gathered(parameter):
        table = with_more_rows(parameter.detach(), length, seed)
    grown = nn.Parameter(table, requires_grad=parameter.requires_grad)
    if hasattr(parameter, "convert_to_zero_parameters"):
        parameter.convert_to_zero_parameters([grown])
    return grown


def _average_row(old: torch.Tensor, row: int, seed: int) -> torch.Tensor:
    """Return the initial value of the new row `row`: a seeded, weighted average of a few rows of `old`."""
    # One generator a row: its values do not depend on how many rows are added, and no global random state moves.
    draw = random.Random(f"{seed}/{row}")
    parents = [int(draw.random() * len(old)) for _ in range(_PARENTS)]
    if not old.is_floating_point():  # Indices have no average.
        return old[parents[0]]
    total, divisor = torch.zeros(old.shape[1:], dtype=torch.float64, device="cpu"), 0.0
    # Elementwise sums in a fixed order: a reduction kernel would round differently at another thread count.
    for parent in old[parents].cpu().double():
        weight = 0.5 + draw.random()
        total += weight * parent
        divisor += weight
    return total / divisor


def _row_beside(old: torch.Tensor, neighbour: int, row: int, seed: int) -> torch.Tensor:
    """Return the row of `neighbour` plus seeded noise. A frozen head could never tell two equal rows apart."""
    others = random.Random(f"{seed}/{row}").choices(range(len(old)), k=2 * _PAIRS)
    added, subtracted = old[others].cpu().double().chunk(2)
    return old[neighbour].cpu().double() + sum(added - subtracted) / _PAIRS
