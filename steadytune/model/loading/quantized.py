"""Bases that are published quantized. transformers dequantizes them as they load, and they then train as any other."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from transformers import PretrainedConfig

from ...config import Config
from ...errors import UserError
from .fetch import stored_names, stored_tensors

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]

_DEQUANTIZED = ("fp8", "mxfp4")
_DEFAULT_FP8_BLOCK = (128, 128)  # As in transformers' FineGrainedFP8Config.
_FOUR_BIT_EXPERT = re.compile(r"\.experts\..*\.quant_state\.")
# What a quantized weight is stored with, or as. None of it is a tensor of its own once the weight is dequantized.
_QUANTIZATION_PART = re.compile(r".*(_scale_inv|activation_scale|\.qscale_weight|\.scale|_blocks|_scales|\.weight\..+)")


class FourBitWeight(NamedTuple):
    packed: torch.Tensor
    state: Any  # bitsandbytes' QuantState.


def published_quantization(name: str, cache_dir: str | None, revision: str | None) -> dict[str, Any]:
    """Return the base's quantization settings, or {}. Raises `UserError` if they are of a kind that cannot train."""
    settings = quantization_in(_read_config_json(name, cache_dir, revision))
    if settings and settings.get("quant_method") not in _DEQUANTIZED and not is_four_bit(settings):
        raise UserError(
            f"{name} is quantized with {settings.get('quant_method')}, and only MXFP4, FP8 and bitsandbytes' 4 bits "
            "can train. Name the original model; --q_lora quantizes it as it loads."
        )
    return settings


def quantization_in(published: Mapping[str, Any]) -> dict[str, Any]:
    """Return the quantization settings in the content of a config.json, or {}."""
    text = published.get("text_config") or {}
    return published.get("quantization_config") or text.get("quantization_config") or {}


def _read_config_json(name: str, cache_dir: str | None, revision: str | None) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # Reading the architecture explains what is wrong with the name.
        return PretrainedConfig.get_config_dict(name, cache_dir=cache_dir, revision=revision)[0]
    return {}


def check_quantization(config: Config) -> dict[str, Any]:
    """Refuse a base whose quantization cannot load, without downloading its weights. Returns the settings, or {}."""
    name, cache_dir, revision = config.model_name_or_path, config.cache_dir, config.model_revision
    settings = published_quantization(name, cache_dir, revision)
    if not is_four_bit(settings):
        return settings
    # transformers stacks a layer's experts in one parameter, and has no way to stack 4-bit ones. Remote code need not.
    runs_own_code = config.trust_remote_code and "auto_map" in _read_config_json(name, cache_dir, revision)
    if not runs_own_code and any(map(_FOUR_BIT_EXPERT.search, stored_names(name, cache_dir, revision))):
        raise UserError(
            f"{name} holds its experts in bitsandbytes' 4 bits, which transformers cannot load. Name the original "
            "model; --q_lora quantizes it as it loads, experts included."
        )
    return settings


def is_four_bit(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("load_in_4bit"))


def flags_for_quantized_base(config: Config) -> Config:
    """Return `config` with --q_lora on if the base is in bitsandbytes' 4 bits, which is refused without LoRA."""
    name = config.model_name_or_path
    settings = check_quantization(config)
    if not is_four_bit(settings):
        if settings:
            method = settings["quant_method"].upper()
            logger.info("The %s weights of %s are dequantized as they load. A whole export is 16-bit.", method, name)
        return config
    if not config.lora:
        raise UserError(f"{name} is held in 4 bits. Give --q_lora, or name the original model to train all of it.")
    q_lora = config.q_lora is not False
    return replace(config, q_lora=q_lora, quantize_moe_experts=bool(config.quantize_moe_experts))


def loading_options(settings: Mapping[str, Any], model_config: Any, stored: Tensors) -> dict[str, Any]:
    """Return `from_pretrained`'s options for a quantized base, and put its settings into `model_config`."""
    for name in _fp8_weights(stored):
        # transformers would take the 8-bit values as they are, and only report the scale as unused.
        if _find_fp8_scale(name, stored) is None:
            raise ValueError(f"{name} is in FP8, and has no scale that transformers can read")
    model_config.quantization_config = dict(settings) if is_four_bit(settings) else {**settings, "dequantize": True}
    # With "auto", the dtype could be that of a scale.
    return {"dtype": model_config.dtype or torch.bfloat16, "device_map": "cpu"}


@contextmanager
def declared_fp8_blocks(settings: Mapping[str, Any]) -> Iterator[None]:
    """Patch transformers, within the block, to dequantize FP8 weights by the block size that the base declares.

    It has no setting for that, and divides a weight evenly among its scales, which is wrong where the last block is
    partial: 192 rows in blocks of 128 would be read as two blocks of 96.
    """
    block = settings.get("weight_block_size", _DEFAULT_FP8_BLOCK)
    if settings.get("quant_method") != "fp8" or not block:
        yield
        return
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stock = Fp8Dequantize._dequantize_one

    def dequantize_one(self: Any, weight: torch.Tensor, scales: torch.Tensor, **options: Any) -> torch.Tensor:
        return stock(self, weight, _scales_of_equal_blocks(scales, weight.shape[-2:], block), **options)

    with patch.object(Fp8Dequantize, "_dequantize_one", dequantize_one):
        yield


def stock_libraries_can_load(name: str, cache_dir: str | None, revision: str | None, q_lora: bool) -> bool:
    """Return whether stock transformers loads this base with the values that an adapter trained on. Downloads nothing.

    It cannot dequantize and quantize again in one load, and it misreads an FP8 matrix whose last block is partial.
    """
    settings = published_quantization(name, cache_dir, revision)
    if settings.get("quant_method") not in _DEQUANTIZED:
        return True
    if q_lora:
        return False
    block = settings.get("weight_block_size", _DEFAULT_FP8_BLOCK)
    stored: Tensors = {}
    with suppress(OSError, ValueError, SafetensorError):  # Loading the model explains what is wrong with its files.
        stored = stored_tensors(name, cache_dir, revision, download=False) if block else {}
    sides = [side for weight in _fp8_weights(stored).values() for side in zip(weight.shape[-2:], block, strict=False)]
    return not any(size > length and size % length for size, length in sides)


def _scales_of_equal_blocks(scales: torch.Tensor, shape: Sequence[int], block: Sequence[int]) -> torch.Tensor:
    """Repeat a matrix's scales so that they divide it evenly. For 192 rows in blocks of 128, [a, b] gives [a, a, b]."""
    grid = tuple(math.ceil(size / length) for size, length in zip(shape, block, strict=True))
    if scales.shape[-2:] != grid:  # A base may also hold weights with one scale, or in FP4 with blocks of their own.
        return scales
    rows, columns = (
        torch.arange(0, size, math.gcd(size, length)) // length for size, length in zip(shape, block, strict=True)
    )
    return scales[..., rows[:, None], columns]


def dequantize_four_bit(model: Any) -> dict[str, FourBitWeight]:
    """Replace a model's bitsandbytes layers with plain ones. Returns their packed weights, by the layer's name."""
    weights = {name: layer.weight for name, layer in model.named_modules() if hasattr(layer, "quant_state")}
    # Some bases pack their bytes into a floating-point dtype, which an engine would cast.
    packed = {name: FourBitWeight(each.data.view(torch.uint8), each.quant_state) for name, each in weights.items()}
    model.dequantize()
    model.is_loaded_in_4bit = False
    return packed


def dequantize_unused(unused: Tensors, settings: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Return the tensors that transformers did not load, with FP8 ones dequantized and their scales left out."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors = {name: tensor for name, tensor in unused.items() if not _QUANTIZATION_PART.fullmatch(name)}
    with declared_fp8_blocks(settings):
        for name, tensor in _fp8_weights(unused).items():
            parts = {"weight": tensor, "weight_scale_inv": _find_fp8_scale(name, unused)}
            tensors[name] = Fp8Dequantize(None).convert(parts)["weight"].to(dtype)
    return tensors


def _fp8_weights(stored: Tensors) -> dict[str, torch.Tensor]:
    """Return the FP8 tensors by name, without their scales."""
    fp8 = {name: tensor for name, tensor in stored.items() if tensor.is_floating_point() and tensor.element_size() == 1}
    return {name: tensor for name, tensor in fp8.items() if not _QUANTIZATION_PART.fullmatch(name)}


def _find_fp8_scale(name: str, stored: Tensors) -> torch.Tensor | None:
    layer = name.removesuffix(".weight")
    names = (f"{name}_scale_inv", f"{layer}.scale", f"{layer}.qscale_weight")
    return next((stored[each] for each in names if each in stored), None)
