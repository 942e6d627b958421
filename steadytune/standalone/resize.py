"""Grow a transformers model's vocabulary, partitioned by ZeRO-3 or not. This file works when copied alone."""

import random
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

# A new row is a weighted average of this many old ones. Fewer would resemble one existing token; more would pull all
# new rows to the mean, where the model cannot tell them apart.
_PARENTS = 8
_ROWS_AT_ONCE = 1024


def resize_embeddings(model: Any, length: int, seed: int = 0) -> tuple[int, int]:
    """Give the embedding and the output head at least `length` rows, and return the old and new row counts.

    Call it on every rank, before making the optimizer and before wrapping the model in peft, DDP or FSDP.

    The same old rows are averaged in the embedding, the head and its bias. A new token's logit therefore starts as an
    average of old logits, so it cannot outrank the token that the model would have chosen.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    old = _rows(embedding.weight)
    if length <= old:
        return old, old

    per_token = (embedding.weight, getattr(head, "weight", None), getattr(head, "bias", None))
    # Keyed by identity, so that a tied weight grows once and all of its owners get the same parameter back.
    unique = {id(parameter): parameter for parameter in per_token if parameter is not None}
    _check_can_grow((embedding, head), list(unique.values()))
    grown = {key: _grow(parameter, length, seed) for key, parameter in unique.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(parameter) in grown:
                setattr(module, name, grown[id(parameter)])
        # Models copy the config's size when they are built, and some shape their logits by that copy.
        if vars(module).get("vocab_size") == old:
            module.vocab_size = length
    embedding.num_embeddings = length
    if head is not None:
        head.out_features = length
    model.config.get_text_config().vocab_size = length
    return old, length


def _check_can_grow(modules: tuple[Any, Any], parameters: list[nn.Parameter]) -> None:
    if any(hasattr(module, "base_layer") or hasattr(module, "original_module") for module in modules):
        raise ValueError("peft has wrapped the embedding or the head. Resize before calling get_peft_model.")
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        raise ValueError("The embedding is already sharded. Resize before applying FSDP or tensor parallelism.")
    if not all(parameter.is_floating_point() for parameter in parameters):
        raise ValueError("A quantized embedding or head cannot grow. Leave both out of the quantization.")
    if len(rows := {_rows(parameter) for parameter in parameters}) > 1:
        raise ValueError(f"The embedding and the head must have equally many rows, and they have {sorted(rows)}.")


def _rows(parameter: nn.Parameter) -> int:
    # A parameter that ZeRO-3 has partitioned reports the shape (0,) and keeps its real one in `ds_shape`.
    return getattr(parameter, "ds_shape", parameter.shape)[0]


def _whole(parameter: nn.Parameter) -> AbstractContextManager[object]:
    if not hasattr(parameter, "ds_shape"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([parameter])


@torch.no_grad()
def _grow(parameter: nn.Parameter, length: int, seed: int) -> nn.Parameter:
    with _whole(parameter):
        old = parameter.detach()
        table = old.new_empty((length, *old.shape[1:]))
        if not old.is_meta:
            table[: len(old)] = old
            for start in range(len(old), length, _ROWS_AT_ONCE):
                stop = min(start + _ROWS_AT_ONCE, length)
                table[start:stop] = _new_rows(old, range(start, stop), seed)
    grown = nn.Parameter(table, requires_grad=parameter.requires_grad)
    if hasattr(parameter, "convert_to_zero_parameters"):
        parameter.convert_to_zero_parameters([grown])
    return grown


def _new_rows(old: torch.Tensor, rows: range, seed: int) -> torch.Tensor:
    # One generator a row: its values do not depend on how many rows are added, and no global random state moves.
    generators = [random.Random(f"{seed}/{row}") for row in rows]
    parents = [[int(draw.random() * len(old)) for _ in range(_PARENTS)] for draw in generators]
    weights = [[0.5 + draw.random() for _ in range(_PARENTS)] for draw in generators]
    table = old.reshape(len(old), -1)
    total = torch.zeros(len(rows), table.shape[1], dtype=torch.float64, device="cpu")
    divisor = torch.zeros(len(rows), 1, dtype=torch.float64, device="cpu")
    # Elementwise sums in a fixed order: a reduction kernel would round differently at another thread count.
    for parent, weight in zip(zip(*parents, strict=True), zip(*weights, strict=True), strict=True):
        share = total.new_tensor(weight)[:, None]
        total += share * table[list(parent)].cpu().double()
        divisor += share
    return (total / divisor).reshape(len(rows), *old.shape[1:])
