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
from safetensors import SafetensorError
from transformers import GenerationConfig, LlamaForCausalLM

from ..errors import UserError, one_line
from . import internlm2
from .wrappers import auto_class

logger = logging.getLogger(__name__)


def load_model(
    name: str,
    model_config: Any,
    from_internlm2: bool,
    cache_dir: str | None,
    trust_remote_code: bool,
    revision: str | None = None,
) -> Any:
    model_config = copy.deepcopy(model_config)
    model_config.dtype = None  # With it, dtype="auto" would believe the configuration and not the files.
    options = {"config": model_config, "dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
    # transformers 5.27 would swap in kernels from the Hub, unchecked, at each change between training and evaluation.
    options["use_kernels"] = False
    place = {"cache_dir": cache_dir, "revision": revision}
    try:
        if from_internlm2:
            weights = internlm2.llama_weights(name, model_config, cache_dir, revision)
            model, report = LlamaForCausalLM.from_pretrained(None, state_dict=weights, **options)
            with suppress(OSError):
                model.generation_config = GenerationConfig.from_pretrained(name, **place)
        else:
            model, report = auto_class(model_config).from_pretrained(
                name, trust_remote_code=trust_remote_code, weights_only=True, **place, **options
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


def constants(model: Any) -> dict[str, torch.Tensor]:
    """What a full export needs besides the trained parameters: saved buffers, and parameters that the model freezes."""
    return {name: value.detach() for name, value in model.state_dict(keep_vars=True).items() if not value.requires_grad}
