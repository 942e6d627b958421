"""adapter_config.json, written so that every loader applies the adapter or refuses it."""

import copy
from pathlib import Path
from typing import Any

from ..checkpoint import files
from ..file_names import ADAPTER_CONFIG
from ..model.architecture import skeleton
from ..model.families.wrappers import is_renamed_by_causal_loader
from ..model.lora.targets import is_named

# Written even at their defaults, for the servers that read adapter_config.json without peft.
_BASIC_ADAPTER_SETTINGS = """peft_type task_type base_model_name_or_path inference_mode r lora_alpha lora_dropout
    target_modules modules_to_save bias fan_in_fan_out""".split()  # noqa: SIM905


def write_adapter_config(folder: Path, settings: Any, model_config: Any) -> None:
    """Leave out the settings that are at their defaults: peft before 0.14 refuses any name that it does not know."""
    if is_renamed_by_causal_loader(model_config):
        settings = _with_whole_names(settings, skeleton(model_config, trust_remote_code=False))
    settings.save_pretrained(str(folder))
    path, defaults = folder / ADAPTER_CONFIG, type(settings)().to_dict()
    kept = {
        name: value
        for name, value in files.read_json(path).items()
        if name in _BASIC_ADAPTER_SETTINGS or (name != "peft_version" and value != defaults.get(name))
    }
    files.write_json(path, kept)


def _with_whole_names(settings: Any, model: Any) -> Any:
    """Name each target by its whole path in the wrapper.

    By an ending such as q_proj, AutoPeftModelForCausalLM would adapt the language part alone, find none of its tensors
    in the file, and only warn. By whole names it finds no target, and raises. The tensors keep the wrapper's names,
    since vLLM maps those and no others.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    whole = copy.copy(settings)
    whole.target_modules = [name for name, _ in model.named_modules() if check_target_module_exists(settings, name)]
    parameters = [name for name, _ in model.named_parameters() if is_named(name, settings.target_parameters or ())]
    whole.target_parameters = parameters or None
    whole.layers_to_transform = whole.layers_pattern = whole.exclude_modules = None
    return whole


def is_held_in_base_dtype(settings: Any) -> bool:
    """Whether peft computes with some of the adapter in the base's dtype, and not beside it in fp32."""
    in_place = (settings.target_parameters, settings.modules_to_save, settings.trainable_token_indices)
    return any(in_place) or settings.bias != "none"
