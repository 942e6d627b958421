"""The fixed batch that an export is checked on, and the means to run a model on it in place."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..data.examples import Example, Examples
from ..data.read.tokens import IGNORE_INDEX
from ..model.assets import ModelAssets
from ..model.kernels.linear import dequantized
from ..model.kernels.recurrent import without_libraries
from ..model.kernels.replacing import Forwards, forwards_replaced

# For some of a model's parameters, a function that gives the value to compute with instead.
Overrides = Mapping[torch.Tensor, Callable[[], torch.Tensor]]

CPU = torch.device("cpu")
SENTENCE = (
    "The ferry leaves the harbour at 7:45, so we packed bread, cheese and two bottles of water the evening before."
)

_SENTENCE_TOKENS = 32
_ROWS = 4
_ROW_TOKENS = 128


class Outputs(NamedTuple):
    """A model's results on the batch."""

    logits: torch.Tensor  # On the sentence: (positions, vocabulary).
    losses: torch.Tensor  # (supervised tokens of the examples,). Empty for a batch that has only the sentence.


@dataclass(frozen=True)
class Reference:
    """The trained model's outputs, which its export must match."""

    outputs: Outputs
    exact: bool  # Whether it was computed in full fp32.
    on_cpu: bool  # If not, the model may be one that runs only on a GPU.

    def logits_only(self) -> "Reference":
        """Return a copy without the losses, for an export whose loss is held only to the run's gain."""
        return replace(self, outputs=self.outputs._replace(losses=torch.empty(0)))


@dataclass(frozen=True)
class CheckBatch:
    """A fixed sentence, and then any examples of the run, padded on the right."""

    ids: torch.Tensor  # (rows, positions)
    labels: torch.Tensor  # (rows, positions), unshifted, and all masked in the sentence.
    sentence_length: int
    # The rows of rejected answers. Their losses count negatively, so that the mean is what DPO lowers.
    rejected: frozenset[int] = frozenset()

    @classmethod
    def of(cls, assets: ModelAssets, examples: Examples | tuple[()] = ()) -> "CheckBatch":
        """Build the batch from the sentence and from excerpts of up to four of `examples`, evenly spaced."""
        context = getattr(assets.config.get_text_config(), "max_position_embeddings", None) or _ROW_TOKENS + 1
        # Dynamic RoPE forgets the scaling of a longer input only at one that is shorter than the context.
        length = min(_ROW_TOKENS, context - 1)
        sentence = assets.tokenizer.encode(SENTENCE)
        sentence[1:1] = [len(assets.tokenizer) - 2, len(assets.tokenizer) - 1]  # Added tokens are the last.
        ids = [torch.tensor(sentence[: min(_SENTENCE_TOKENS, length)])]
        labels = [torch.full_like(ids[0], IGNORE_INDEX)]
        chosen, rejected = _evenly_spaced(np.arange(len(examples)), _ROWS), []
        if examples and examples.are_pairs:  # The first pair and the last.
            chosen, rejected = (_evenly_spaced(np.flatnonzero(examples.rejected == side), 2) for side in (False, True))
        for index in chosen + rejected:
            example = examples[index]
            kept = _excerpt_positions(example, length)
            ids.append(torch.from_numpy(example.input_ids[kept]))
            labels.append(torch.from_numpy(example.labels[kept]))
        rejected_rows = frozenset(range(1 + len(chosen), len(ids)))
        return cls(pad_sequence(ids, True), pad_sequence(labels, True, IGNORE_INDEX), len(ids[0]), rejected_rows)

    def reduce_logits(self, logits_by_row: Iterable[torch.Tensor]) -> Outputs:
        """Reduce each row's logits, (positions, vocabulary), to the sentence's logits and the examples' losses."""
        rows = iter(logits_by_row)
        on_sentence = next(rows)[: self.sentence_length].float().cpu()
        losses = [torch.empty(0)]
        for row, (logits, labels) in enumerate(zip(rows, self.labels[1:], strict=True), 1):
            targets = labels[1:].to(logits.device)
            supervised = targets != IGNORE_INDEX
            own = F.cross_entropy(logits[:-1][supervised].float(), targets[supervised], reduction="none").cpu()
            losses.append(-own if row in self.rejected else own)
        return Outputs(on_sentence, torch.cat(losses))


def _evenly_spaced(indices: np.ndarray, most: int) -> list[int]:
    return indices[np.linspace(0, len(indices) - 1, min(most, len(indices)), dtype=int)].tolist()


def _excerpt_positions(example: Example, length: int) -> np.ndarray:
    """Choose at most `length` positions: the example's opening, and the tokens around the start of its first answer."""
    answer_start = int(np.argmax(example.labels != IGNORE_INDEX))
    end = min(max(answer_start + length // 2, length), len(example.labels))
    if end <= length:
        return np.arange(end)
    opening = length // 8  # Many models go astray without their first tokens.
    return np.append(np.arange(opening), np.arange(end - length + opening, end))


@dataclass
class ModelRunner:
    """Runs a stock model on the batch, in any dtype and on any device, without moving or casting it as a whole."""

    model: Any
    batch: CheckBatch
    device: torch.device = CPU
    overrides: Overrides = field(default_factory=dict)
    _cache: dict[tuple[Any, ...], Outputs] = field(default_factory=dict)

    def run(self, experts_dtype: torch.dtype = torch.float32) -> Outputs:
        """Return the model's outputs in fp32, from the runner's device or, if that fails, from the CPU."""
        if self.device != CPU:
            with suppress(Exception):  # The engine may have left no room, or the model may not run there in this way.
                return self.run_on(self.device, torch.float32, experts_dtype)
        return self.run_on(CPU, torch.float32, experts_dtype)

    def run_on(self, device: torch.device, dtype: torch.dtype, experts_dtype: torch.dtype = torch.float32) -> Outputs:
        """Return the model's outputs in `dtype` on `device`, with adapted experts rounded to `experts_dtype`."""
        key = (device, dtype, experts_dtype)
        if key not in self._cache:
            with nn.modules.module.register_module_forward_hook(partial(_round_adapted_experts, experts_dtype)):
                logits = compute_logits(self.model, self.batch.ids, self.overrides, dtype, device)
            self._cache[key] = self.batch.reduce_logits(logits)
        return self._cache[key]


def compute_logits(
    model: Any, ids: torch.Tensor, overrides: Overrides, dtype: torch.dtype = torch.float32, device: torch.device = CPU
) -> torch.Tensor:
    """Return the model's logits, (rows, positions, vocabulary), computed on `device` one weight at a time.

    It uses eager attention, since the others leave out soft-capping, and no library's recurrent or 4-bit kernel.
    """
    model.eval().config._attn_implementation = "eager"
    four_bit = [each for each in model.modules() if isinstance(each, nn.Linear) and hasattr(each.weight, "quant_state")]
    forwards: Forwards = {layer: partial(_dequantized_linear, layer) for layer in four_bit}
    upcasting = _OneWeightAtATime(model, overrides, dtype, device)
    with torch.no_grad(), without_libraries(model), forwards_replaced(forwards), upcasting:
        return model(input_ids=ids.to(device), use_cache=False).logits


class _OneWeightAtATime(TorchFunctionMode):
    """Hands each operation its weights on `device` and in `dtype`, and keeps none of them. For use without gradients.

    So the model itself can stay mapped from its files in 16 bits, or with `overrides` hold no weights at all.
    """

    def __init__(self, model: Any, overrides: Overrides, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._weights = {each for each in model.parameters() if not hasattr(each, "quant_state")}
        self._buffers = set(model.buffers())  # They keep their own dtype.
        self._overrides, self._dtype, self._device = overrides, dtype, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._move_and_cast, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _move_and_cast(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._weights:
            return tensor.to(self._device) if tensor in self._buffers else tensor
        value = self._overrides[tensor]() if tensor in self._overrides else tensor
        moved = value.to(self._device)  # One call that also changed the dtype would convert on the host.
        return moved.to(self._dtype) if moved.is_floating_point() else moved


def _dequantized_linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return F.linear(inputs, dequantized(layer.weight, inputs.dtype).to(inputs.device), layer.bias)


def _round_adapted_experts(dtype: torch.dtype, module: nn.Module, _inputs: Any, weight: Any) -> Any:
    """Round stacked experts to `dtype` once their adapter is added, as peft does at each call. A forward hook."""
    return weight.to(dtype).to(weight.dtype) if isinstance(module, ParametrizationList) else None
