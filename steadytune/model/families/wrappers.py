"""Language models that ship inside an image-text model. The language part trains, and the other towers stay frozen."""

import copy
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


def auto_class(config: Any) -> Any:
    """Return the auto class that loads a model whole. AutoModelForCausalLM drops or refuses some wrappers' towers."""
    wraps = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config
    saved_as_causal = config.architectures == [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)]
    own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if wraps and not saved_as_causal and not own_code and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def is_supported(config: Any) -> bool:
    """Return whether the configuration is of a causal language model, or of an image-text model that wraps one."""
    own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or auto_class(config) is AutoModelForImageTextToText


def as_causal_lm(config: Any) -> Any:
    """Return a configuration that loads a wrapper as AutoModelForCausalLM does: for Qwen3.5, its text part alone."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if causal is None or auto_class(config) is AutoModelForCausalLM:
        return config
    config = copy.deepcopy(config)
    config.architectures = [causal]
    return config


def is_renamed_by_causal_loader(config: Any) -> bool:
    """Return whether AutoModelForCausalLM loads a wrapper as another class with other layer names, as for Qwen3.5."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    return auto_class(config) is AutoModelForImageTextToText and causal not in (None, whole)


def language_model(model: Any) -> Any:
    """Return the language model inside an image-text model. Any other model is returned as it is."""
    config = getattr(model, "config", None)
    if config is None or config.get_text_config() is config:
        return model
    kind = type(config.get_text_config())
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((part for part in parts if type(part.config) is kind), model)


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """Return the modules that serve only images or audio, by name."""
    for_text = text_modules(model)
    return {name: module for name, module in model.named_modules() if for_text.isdisjoint(module.modules())}


def freeze_towers(model: Any) -> None:
    """Freeze all parameters outside the language model. DDP would wait for their gradients, and they would decay."""
    for_text = {parameter for module in text_modules(model) for parameter in module.parameters(recurse=False)}
    for parameter in model.parameters():
        if parameter not in for_text:  # Some belong to the wrapper itself, and to no tower.
            parameter.requires_grad_(False)


def hide_towers(model: Any) -> int:
    """Hide the encoders of images and audio from `modules()`, so that no engine moves, casts or shards them.

    The wrapper's code still finds them as attributes. Its small projections stay, since some wrappers run text through
    them. Returns the number of parameters hidden.
    """
    towers = {module for module in tower_modules(model).values() if isinstance(module, PreTrainedModel)}
    # peft would not save the layers of a given adapter that it cannot find.
    towers = {tower for tower in towers if not any(".default." in name for name in tower.state_dict())}
    before = sum(parameter.numel() for parameter in model.parameters())
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in towers:
                delattr(parent, name)
                vars(parent)[name] = child
    return before - sum(parameter.numel() for parameter in model.parameters())


def text_modules(model: Any) -> set[nn.Module]:
    """Return all modules of the language model, its embedding and its head."""
    parts = (language_model(model), model.get_input_embeddings(), model.get_output_embeddings())
    return {module for part in parts for module in part.modules()}
