"""Checks an export by what it computes: loaded by the stock libraries, it must give the trained model's logits."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from ..errors import RunError, with_type
from ..model.assets import ModelAssets
from ..model.kernels.recurrent import without_libraries
from ..model.loading.lending import OneWeightAtATime, Values

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")

_TEXT = "The ferry leaves the harbour at 7:45, so we packed bread, cheese and two bottles of water the evening before."
# Tokenizers differ in how they treat white space, digits and other scripts.
_HARD_TEXT = "def f(x):\n\n    return x**2  # It's 1234567.\r\n\tПривет, cafe\u0301 你好!"
_MOST_TOKENS = 32
# Relative differences that need no further look. In 16 bits, that is two units of bf16's last place.
_CLOSE_IN_32_BITS = 1e-3
_CLOSE_IN_16_BITS = 2**-6
# Two computations that round in different places differ by a small multiple of what either differs from the exact one.
_ROUNDING_MARGIN = 4
# Rounding moves the worst token's logit by up to this many times what it moves a typical one.
_WORST_TOKEN_MARGIN = 8


@dataclass(frozen=True)
class Expected:
    """What the trained model computes."""

    ids: torch.Tensor
    logits: torch.Tensor
    exact: bool  # Whether it was computed in full fp32.
    on_cpu: bool  # If not, the model may be one that runs only on a GPU.


def probe_ids(assets: ModelAssets) -> torch.Tensor:
    """A sentence that holds the vocabulary's last tokens too, since added ones are there."""
    ids = assets.tokenizer.encode(_TEXT)
    ids[1:1] = [len(assets.tokenizer) - 2, len(assets.tokenizer) - 1]
    context = getattr(assets.config.get_text_config(), "max_position_embeddings", None) or _MOST_TOKENS + 1
    # Dynamic RoPE forgets the scaling of a longer input only at one that is shorter than the context.
    return torch.tensor([ids[: min(_MOST_TOKENS, context - 1)]])


def logits_of(
    model: Any, ids: torch.Tensor, values: Values, dtype: torch.dtype = torch.float32, device: torch.device = CPU
) -> torch.Tensor:
    """Compute the logits on `device`, and return them on the CPU, where the model stays.

    It runs on its plainest attention, since the others leave out soft-capping, and on no library's recurrent kernel.
    """
    model.eval().config._attn_implementation = "eager"
    lending = OneWeightAtATime(model.parameters(), dtype, device, values, model.buffers())
    with torch.no_grad(), without_libraries(model), lending:
        return model(input_ids=ids.to(device), use_cache=False).logits.float().cpu()


def expected_of(model: Any, values: Values, assets: ModelAssets) -> Expected | None:
    """For a trained model that no engine holds. None if it does not run on the CPU."""
    ids = probe_ids(assets)
    try:
        return Expected(ids, logits_of(model, ids, values), exact=True, on_cpu=True)
    except RunError:
        raise
    except Exception as error:  # Code that needs a GPU can fail in any way without one.
        warn_unchecked(f"the model does not run on the CPU ({with_type(error)})")
        return None


def check_logits(
    load: Callable[[], tuple[Any, Values]],
    expected: Expected,
    stored: torch.dtype,
    folder: Path,
    device: torch.device = CPU,
) -> None:
    """Raise unless the export gives the expected logits. `folder` is its name in messages.

    `load` reads the export, whose weights were rounded to `stored`. If `device` is a GPU, the export is tried there
    first. Only the CPU fails it.
    """
    try:
        model, values = load()
    except Exception as error:  # Whatever stops a model here would stop it in the user's hands.
        raise _failure(folder, f"it does not load ({with_type(error)})") from None
    if device != CPU:
        with suppress(Exception):  # The engine may have left no room, or the model may not run there in this way.
            difference, allowed = _compare(model, values, expected, stored, device)
            if difference <= allowed:
                return
    try:
        difference, allowed = _compare(model, values, expected, stored, CPU)
    except Exception as error:
        if expected.on_cpu:
            raise _failure(folder, f"it does not run ({with_type(error)})") from None
        warn_unchecked(f"the model does not run on the CPU ({with_type(error)})")
        return
    if not difference <= allowed:  # Written so, a difference that is NaN fails too.
        raise _failure(
            folder,
            f"its logits differ from the trained model's by {difference:.2%}, and rounding explains {allowed:.2%}",
        )


def warn_unchecked(reason: str) -> None:
    logger.warning("The export's logits are not checked, because %s.", reason)


def _compare(
    model: Any, values: Values, expected: Expected, stored: torch.dtype, device: torch.device
) -> tuple[float, float]:
    """How far the model's logits are from the expected ones, and how far rounding may take them."""
    logits = logits_of(model, expected.ids, values, torch.float32, device)
    difference = _difference(logits, expected.logits)
    if expected.exact and stored == torch.float32:
        return difference, _CLOSE_IN_32_BITS
    if difference <= _CLOSE_IN_16_BITS:
        return difference, _CLOSE_IN_16_BITS
    # How far rounding moves the logits varies a hundredfold between models, so it is measured on this one.
    rounding = _difference(logits_of(model, expected.ids, values, torch.bfloat16, device), logits)
    return difference, max(_CLOSE_IN_16_BITS, _ROUNDING_MARGIN * rounding)


def _difference(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the spread of the logits, at the median position. Both have the shape (1, positions, vocabulary).

    The median, because rounding can send a single token to another expert of a mixture, which changes all its logits.
    """
    logits, expected = (each[0] - each[0].mean(-1, keepdim=True) for each in (logits, expected))
    errors = (logits - expected).abs() / _root_mean_square(expected).clamp(min=1e-20)
    overall = _root_mean_square(errors).median()
    # One wrong row of the head, such as the end token's, would be lost in the mean over a whole vocabulary.
    worst_token = errors.median(dim=0).values.max()
    return float(torch.maximum(overall, worst_token / _WORST_TOKEN_MARGIN))


def _root_mean_square(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def _failure(folder: Path, reason: str) -> RunError:
    return RunError(
        f"The export for {folder} failed its check, and was not kept: {reason}. "
        "`steadytune checkpoint export` tries again from a checkpoint, and with --skip_check writes it regardless."
    )


def check_tokenizer(draft: Path, assets: ModelAssets, trust_remote_code: bool, folder: Path) -> None:
    try:
        alike = tokenizes_as_trained(draft, assets, trust_remote_code)
    except Exception as error:  # tokenizers raises a plain Exception.
        raise _failure(folder, f"its tokenizer does not load ({with_type(error)})") from None
    if not alike:
        raise _failure(folder, "its tokenizer splits text differently than in training")


def tokenizes_as_trained(draft: Path, assets: ModelAssets, trust_remote_code: bool) -> bool:
    """For some model types, AutoTokenizer overrules the tokenizer's class whatever the files say."""
    trained = assets.tokenizer
    text = f" {_TEXT}\n{trained.eos_token}{_HARD_TEXT}{trained.convert_ids_to_tokens(len(trained) - 1)} "
    exported = AutoTokenizer.from_pretrained(draft, trust_remote_code=trust_remote_code)
    return exported.encode(text) == trained.encode(text)
