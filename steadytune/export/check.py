"""Checks an export by what it computes: loaded by the stock libraries, it must give the trained model's logits."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoTokenizer

from ..errors import RunError, one_line
from ..model.assets import ModelAssets

logger = logging.getLogger(__name__)

# Stand-ins for a model's parameters: each function gives the value to compute with.
Values = Mapping[torch.Tensor, Callable[[], torch.Tensor]]

_TEXT = "The ferry leaves the harbour at 7:45, so we packed bread, cheese and two bottles of water the evening before."
_MOST_TOKENS = 32
# Relative differences that need no further look. In 16 bits, that is two units of bf16's last place.
_CLOSE_IN_32_BITS = 1e-3
_CLOSE_IN_16_BITS = 2**-6
# Two computations that round in different places differ by a small multiple of what either differs from the exact one.
_ROUNDING_MARGIN = 4


@dataclass(frozen=True)
class Expected:
    """What the trained model computes."""

    ids: torch.Tensor
    logits: torch.Tensor
    exact: bool  # Whether it was computed in full fp32.


def probe_ids(assets: ModelAssets) -> torch.Tensor:
    """A sentence that holds the vocabulary's last tokens too, since added ones are there."""
    ids = assets.tokenizer.encode(_TEXT)
    ids[1:1] = [len(assets.tokenizer) - 2, len(assets.tokenizer) - 1]
    context = getattr(assets.config.get_text_config(), "max_position_embeddings", None) or _MOST_TOKENS
    return torch.tensor([ids[: min(_MOST_TOKENS, context)]])


class _OneWeightAtATime(TorchFunctionMode):
    """Hands each operation its weights in `dtype`, and keeps none of them.

    So the model itself can stay mapped from its files in 16 bits, or hold no weights at all.
    """

    def __init__(self, dtype: torch.dtype, values: Values) -> None:
        super().__init__()
        self._dtype, self._values = dtype, values

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, self._value, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _value(self, parameter: torch.Tensor) -> torch.Tensor:
        value = self._values[parameter]() if parameter in self._values else parameter
        return value.to(self._dtype) if value.is_floating_point() else value


def logits_of(model: Any, ids: torch.Tensor, values: Values, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Computed on the CPU, with the model's plainest attention: the others leave out soft-capping."""
    model.eval().config._attn_implementation = "eager"
    with torch.no_grad(), _OneWeightAtATime(dtype, values):
        return model(input_ids=ids, use_cache=False).logits.float()


def expected_of(model: Any, values: Values, assets: ModelAssets) -> Expected:
    """For a trained model that no engine holds."""
    ids = probe_ids(assets)
    try:
        return Expected(ids, logits_of(model, ids, values), exact=True)
    except (RuntimeError, ValueError, ImportError) as error:  # Remote code may run only on a GPU.
        raise RunError(f"The model does not run here, so the export needs --skip_check: {one_line(error)}") from None


def check_logits(load: Callable[[], tuple[Any, Values]], expected: Expected, stored: torch.dtype, folder: Path) -> None:
    """`load` reads the export, whose weights were rounded to `stored`. `folder` is its name in messages."""
    exact = expected.exact and stored == torch.float32
    allowed = _CLOSE_IN_32_BITS if exact else _CLOSE_IN_16_BITS
    try:
        model, values = load()
        logits = logits_of(model, expected.ids, values)
        difference = _difference(logits, expected.logits)
        if difference > allowed and not exact:
            # How far rounding moves the logits varies a hundredfold between models, so it is measured on this one.
            rounding = _difference(logits_of(model, expected.ids, values, torch.bfloat16), logits)
            allowed = max(allowed, _ROUNDING_MARGIN * rounding)
    except RunError:
        raise
    except Exception as error:  # Whatever stops a model here would stop it in the user's hands.
        raise _failure(folder, f"it does not load and run ({type(error).__name__}: {one_line(error)[:300]})") from None
    if not difference <= allowed:
        raise _failure(
            folder,
            f"its logits differ from the trained model's by {difference:.2%}, and rounding explains {allowed:.2%}",
        )


def _difference(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the spread of the logits, at the median position.

    The median, because rounding can send a single token to another expert of a mixture, which changes all its logits.
    """
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).median())


def _failure(folder: Path, reason: str) -> RunError:
    return RunError(
        f"The export for {folder} failed its check, and was not kept: {reason}. "
        "`steadytune checkpoint export` tries again from a checkpoint, and with --skip_check writes it regardless."
    )


def check_tokenizer(draft: Path, assets: ModelAssets, trust_remote_code: bool) -> None:
    """Only a warning: for some model types, AutoTokenizer overrules the tokenizer's class whatever the files say."""
    trained = assets.tokenizer
    text = f" {_TEXT}\n{trained.eos_token}{_TEXT}{trained.convert_ids_to_tokens(len(trained) - 1)} "
    if AutoTokenizer.from_pretrained(draft, trust_remote_code=trust_remote_code).encode(text) != trained.encode(text):
        logger.warning(
            "AutoTokenizer splits text differently for the export than in training. "
            "Load it with PreTrainedTokenizerFast.from_pretrained, which follows its tokenizer.json."
        )
