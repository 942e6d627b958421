"""Loads weights without copying them.

In their stored dtype, on the CPU, transformers leaves tensors mapped from the files. All ranks of a node share those
pages, and each engine copies only what its rank owns.
"""

import copy
import logging
import pickle
from contextlib import suppress
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaForCausalLM

from ..errors import UserError, one_line
from . import internlm2

logger = logging.getLogger(__name__)


def load_model(
    name: str, model_config: Any, from_internlm2: bool, cache_dir: str | None, trust_remote_code: bool
) -> Any:
    model_config = copy.deepcopy(model_config)
    model_config.dtype = None  # With it, dtype="auto" would believe the configuration and not the files.
    options = {"config": model_config, "dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
    # transformers 5.27 would swap in kernels from the Hub, unchecked, at each change between training and evaluation.
    options["use_kernels"] = False
    try:
        if from_internlm2:
            weights = internlm2.llama_weights(name, model_config, cache_dir)
            model, report = LlamaForCausalLM.from_pretrained(None, state_dict=weights, **options)
            with suppress(OSError):
                model.generation_config = GenerationConfig.from_pretrained(name, cache_dir=cache_dir)
        else:
            model, report = AutoModelForCausalLM.from_pretrained(
                name, cache_dir=cache_dir, trust_remote_code=trust_remote_code, weights_only=True, **options
            )
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot load the weights of {name}: {one_line(error)}") from None
    # transformers fills in such tensors at random, and goes on.
    if lacking := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"The weights of {name} do not fit its configuration: {len(lacking)} tensors are missing or have another "
            f"shape, such as {lacking[0]}."
        )
    if unused := sorted(report["unexpected_keys"]):
        logger.warning("%d tensors of %s are not part of the model, such as %s.", len(unused), name, unused[0])
    return model


def weights_fingerprint(model: Any) -> str:
    """Tells two models of one shape apart by the first values of each tensor, which a larger vocabulary keeps."""
    digest = xxhash.xxh3_64()
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        digest.update(parameter.detach().reshape(-1)[:64].float().numpy().tobytes())
    return digest.hexdigest()


def constants(model: Any) -> dict[str, torch.Tensor]:
    """What a full export needs besides the trained parameters: saved buffers, and parameters that the model freezes."""
    return {name: value.detach() for name, value in model.state_dict(keep_vars=True).items() if not value.requires_grad}
