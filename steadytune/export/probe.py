"""The tokens that an export is tried on, and the means to run a model on them where it lies.

Whether an export's outputs are the trained model's, within what rounding explains.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.rnn import pad_sequence

from ..data.examples import Example, Examples
from ..data.read.tokens import IGNORED
from ..model.assets import ModelAssets
from ..model.kernels.linear import dequantized
from ..model.kernels.recurrent import without_libraries
from ..model.kernels.replacing import Forwards, forwards_replaced
from ..model.loading.lending import OneWeightAtATime, Values

CPU = torch.device("cpu")
SENTENCE = (
    "The ferry leaves the harbour at 7:45, so we packed bread, cheese and two bottles of water the evening before."
)

_SENTENCE_TOKENS = 32
_ROWS = 4
_ROW_TOKENS = 128


class Outputs(NamedTuple):
    """What a model makes of a probe."""

    logits: torch.Tensor  # On the sentence: (positions, vocabulary).
    losses: torch.Tensor  # Of each supervised token of the examples. Empty for a probe that has none.


@dataclass(frozen=True)
class Probe:
    """A fixed sentence, and then any examples of the run, padded on the right."""

    ids: torch.Tensor  # (rows, positions)
    labels: torch.Tensor  # Unshifted, and all masked in the sentence.
    sentence_length: int

    @classmethod
    def of(cls, assets: ModelAssets, examples: Examples | None = None) -> "Probe":
        context = getattr(assets.config.get_text_config(), "max_position_embeddings", None) or _ROW_TOKENS + 1
        # Dynamic RoPE forgets the scaling of a longer input only at one that is shorter than the context.
        length = min(_ROW_TOKENS, context - 1)
        sentence = assets.tokenizer.encode(SENTENCE)
        sentence[1:1] = [len(assets.tokenizer) - 2, len(assets.tokenizer) - 1]  # Added tokens are the last.
        ids = [torch.tensor(sentence[: min(_SENTENCE_TOKENS, length)])]
        labels = [torch.full_like(ids[0], IGNORED)]
        for example in _spread_over(examples) if examples is not None else ():
            kept = _excerpt(example, length)
            ids.append(torch.from_numpy(example.input_ids[kept]))
            labels.append(torch.from_numpy(example.labels[kept]))
        return cls(pad_sequence(ids, True), pad_sequence(labels, True, IGNORED), len(ids[0]))

    def outputs(self, logits_by_row: Iterable[torch.Tensor]) -> Outputs:
        """Reduce a model's logits, which come as (positions, vocabulary) for each row, to what a check compares."""
        rows = iter(logits_by_row)
        on_sentence = next(rows)[: self.sentence_length].float().cpu()
        losses = [torch.empty(0)]
        for logits, labels in zip(rows, self.labels[1:], strict=True):
            targets = labels[1:].to(logits.device)
            supervised = targets != IGNORED
            losses.append(F.cross_entropy(logits[:-1][supervised].float(), targets[supervised], reduction="none").cpu())
        return Outputs(on_sentence, torch.cat(losses))


def _spread_over(examples: Examples) -> list[Example]:
    return [examples[index] for index in np.linspace(0, len(examples) - 1, min(_ROWS, len(examples)), dtype=int)]


def _excerpt(example: Example, length: int) -> np.ndarray:
    """Choose at most `length` positions: the example's opening, and the tokens around the start of its first answer."""
    answer_start = int(np.argmax(example.labels != IGNORED))
    end = min(max(answer_start + length // 2, length), len(example.labels))
    if end <= length:
        return np.arange(end)
    opening = length // 8  # Many models go astray without their first tokens.
    return np.append(np.arange(opening), np.arange(end - length + opening, end))


@dataclass
class ProbedModel:
    """Runs a stock model on a probe, in any dtype and on any device, without moving or converting it as a whole."""

    model: Any
    probe: Probe
    device: torch.device = CPU
    values: Values = field(default_factory=dict)
    _computed: dict[tuple[Any, ...], Outputs] = field(default_factory=dict)

    def outputs(self, stack_dtype: torch.dtype = torch.float32) -> Outputs:
        """Compute in fp32 on the run's device or, failing that, on the CPU. `stack_dtype` is as in `outputs_on`."""
        if self.device != CPU:
            with suppress(Exception):  # The engine may have left no room, or the model may not run there in this way.
                return self.outputs_on(self.device, torch.float32, stack_dtype)
        return self.outputs_on(CPU, torch.float32, stack_dtype)

    def outputs_on(self, device: torch.device, dtype: torch.dtype, stack_dtype: torch.dtype = torch.float32) -> Outputs:
        """Compute in `dtype` on `device`. Stacked experts are rounded to `stack_dtype` once their adapter is added."""
        key = (device, dtype, stack_dtype)
        if key not in self._computed:
            with _rounding_adapted_stacks(stack_dtype):
                logits = logits_of(self.model, self.probe.ids, self.values, dtype, device)
            self._computed[key] = self.probe.outputs(logits)
        return self._computed[key]


def logits_of(
    model: Any, ids: torch.Tensor, values: Values, dtype: torch.dtype = torch.float32, device: torch.device = CPU
) -> torch.Tensor:
    """Compute the logits on `device`, one weight at a time.

    The model runs on its plainest attention, since the others leave out soft-capping, and on no library's recurrent
    or 4-bit kernel.
    """
    model.eval().config._attn_implementation = "eager"
    four_bit = [each for each in model.modules() if isinstance(each, nn.Linear) and hasattr(each.weight, "quant_state")]
    forwards: Forwards = {layer: partial(_dequantized_linear, layer) for layer in four_bit}
    weights = [each for each in model.parameters() if not hasattr(each, "quant_state")]
    lending = OneWeightAtATime(weights, dtype, device, values, model.buffers())
    with torch.no_grad(), without_libraries(model), forwards_replaced(forwards), lending:
        return model(input_ids=ids.to(device), use_cache=False).logits


def _dequantized_linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return F.linear(inputs, dequantized(layer.weight, inputs.dtype).to(inputs.device), layer.bias)


@contextmanager
def _rounding_adapted_stacks(dtype: torch.dtype) -> Iterator[None]:
    """Round as peft does, which adds an adapter into the stacked experts at each call, in the experts' own dtype."""

    def rounded(module: nn.Module, _inputs: Any, weight: Any) -> Any:
        return weight.to(dtype).to(weight.dtype) if isinstance(module, ParametrizationList) else None

    with nn.modules.module.register_module_forward_hook(rounded):
        yield


# Differences that need no further look: relative in the logits, and absolute in the loss. In 16 bits, that is two units
# of bf16's last place.
_CLOSE_IN_32_BITS = 1e-3
_CLOSE_IN_16_BITS = 2**-6
# Two computations that round in different places differ by a small multiple of what either differs from the exact one.
_ROUNDING_MARGIN = 4
# Rounding moves the worst token's logit by up to this many times what it moves a typical one.
_WORST_TOKEN_MARGIN = 8


@dataclass(frozen=True)
class Expected:
    """What the trained model computes."""

    outputs: Outputs
    exact: bool  # Whether it was computed in full fp32.
    on_cpu: bool  # If not, the model may be one that runs only on a GPU.

    def logits_only(self) -> "Expected":
        """For an export whose loss may move by more than a computation's own rounding, and is judged by the gain."""
        return replace(self, outputs=self.outputs._replace(losses=torch.empty(0)))


def mismatch(export: ProbedModel, expected: Expected, stored: torch.dtype, device: torch.device) -> str | None:
    """Say how the export differs from the trained model, if by more than rounding explains."""
    own, wanted = export.outputs_on(device, torch.float32), expected.outputs
    in_logits = _difference(own.logits, wanted.logits)
    in_loss = abs(_mean(own.losses - wanted.losses)) if len(wanted.losses) else 0.0
    exact = expected.exact and stored == torch.float32
    allowed_in_logits = allowed_in_loss = _CLOSE_IN_32_BITS if exact else _CLOSE_IN_16_BITS
    if max(in_logits, in_loss) > allowed_in_logits and not exact:
        # How far rounding moves the outputs varies a hundredfold between models, so it is measured on this one.
        rounded = export.outputs_on(device, torch.bfloat16)
        allowed_in_logits = max(allowed_in_logits, _ROUNDING_MARGIN * _difference(rounded.logits, own.logits))
        allowed_in_loss = max(allowed_in_loss, _ROUNDING_MARGIN * _mean((rounded.losses - own.losses).abs()))
    if not in_logits <= allowed_in_logits:  # Written so, a difference that is NaN fails too.
        return (
            f"its logits differ from the trained model's by {in_logits:.2%}, and rounding explains "
            f"{allowed_in_logits:.2%}"
        )
    if not in_loss <= allowed_in_loss:
        return f"its loss on some examples is {_mean(own.losses):.4f}, and should be {_mean(wanted.losses):.4f}"
    return None


def _mean(losses: torch.Tensor) -> float:
    return float(losses.sum()) / max(len(losses), 1)


def _difference(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the spread of the logits, at the median position. Both have the shape (positions, vocabulary).

    The median, because rounding can send a single token to another expert of a mixture, which changes all its logits.
    """
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    errors = (logits - expected).abs() / _root_mean_square(expected).clamp(min=1e-20)
    overall = _root_mean_square(errors).median()
    # One wrong row of the head, such as the end token's, would be lost in the mean over a whole vocabulary.
    worst_token = errors.median(dim=0).values.max()
    return float(torch.maximum(overall, worst_token / _WORST_TOKEN_MARGIN))


def _root_mean_square(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()
