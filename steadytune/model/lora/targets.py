"""Which of a model's weight matrices get an adapter."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...config import Config
from ...config.model import NO_PARAMETERS
from ...errors import UserError, shortened
from ..architecture import blocks, is_linear, linear_layers
from ..families.conversions import converted_layer_names
from ..families.wrappers import tower_modules
from .experts import adapted_experts, adapters_of, router_modules, stacked_experts

ALL_LINEAR = "all-linear"
_JOINED = {"gate_up_proj": ("gate_proj", "up_proj")}  # Stacked matrices that hold two layers.


class Targets(NamedTuple):
    modules: list[str]
    parameters: list[str]


def choose_targets(model: Any, config: Config) -> Targets:
    """The full names that the flags select."""
    names, towers = target_names(model, config), tower_modules(model)
    layers = {name: module for name, module in model.named_modules() if name and name not in towers}
    parameters = experts_named(model, names)
    if names:
        aliases = [alias for name in parameters for alias in _as_layers(name)]
        check_present("--lora_target_modules", names, model, aliases)
        modules = [name for name in layers if is_named(name, names)]
        if refused := [name for name in modules if _is_bypassed(name, model)]:
            raise UserError(
                f"--lora_target_modules names {_kind(refused[0])}, which cannot have an adapter: its layer passes the "
                "weight straight to a kernel. Leave that name out."
            )
    else:
        spared = {*router_modules(model).values(), model.get_output_embeddings()}
        linear = [name for name, module in layers.items() if is_linear(module) and module not in spared]
        modules = [name for name in linear if not _is_bypassed(name, model)]
    if config.lora_target_parameters:
        parameters = _named_parameters(config.lora_target_parameters, layers)

    in_full = tuple(f"{name}." for name in layers if is_named(name, config.lora_modules_to_save))
    modules = [name for name in modules if not f"{name}.".startswith(in_full)]
    return Targets(modules, [name for name in parameters if not name.startswith(in_full)])


def target_names(model: Any, config: Config) -> list[str]:
    """--lora_target_modules as the loaded model calls them, or none for the default."""
    if config.lora_target_modules == (ALL_LINEAR,):
        return []
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return [name for given in config.lora_target_modules for name in converted_layer_names(given, present)]


def experts_named(model: Any, names: Sequence[str]) -> list[str]:
    """The stacked experts that `names` would select if each expert had layers of its own. No names select all."""
    stacks = stacked_experts(model)
    return [stack for stack in stacks if not names or any(is_named(alias, names) for alias in _as_layers(stack))]


def abbreviated(targets: Targets, model: Any) -> Targets:
    """The shortest endings by which peft finds `targets` and nothing else, now and when it loads the adapter."""
    # On some models peft takes the name of a layer for that of the experts' matrix as well.
    aliases = [alias for stack in stacked_experts(model) for alias in _as_layers(stack)]
    modules = _endings(targets.modules, [*dict(model.named_modules()), *aliases])
    return Targets(modules, _endings(targets.parameters, dict(model.named_parameters())))


def describe_targets(adapted: Any) -> dict[str, str]:
    """For the plan: the kinds of matrix that have an adapter in a peft model, and those in its blocks without."""
    chosen = {_kind(name) for name in (*adapted.targeted_module_names, *adapted.targeted_parameter_names)}
    inside = {parameter for block in blocks(adapted.get_base_model()) for parameter in block.parameters()}
    frozen = set()
    for name, parameter in adapted.named_parameters():
        is_matrix = parameter.dim() > 1 and not name.endswith("bias") and ".original_module." not in name
        if is_matrix and parameter in inside and not parameter.requires_grad:
            frozen.add(_kind(name.replace(".base_layer", "")))
    lines = {"Adapter": f"rank {adapted.active_peft_config.r} on {', '.join(sorted(chosen))}"}
    ranks = {module.r["default"] for experts in adapted_experts(adapted) for module in adapters_of(experts)}
    if ranks - {adapted.active_peft_config.r}:
        lines["Experts"] = f"rank {' and '.join(map(str, sorted(ranks)))} in each expert"
    if left_out := sorted(frozen - chosen):
        lines["Left out"] = ", ".join(left_out)
    return lines


def check_present(flag: str, wanted: Sequence[str], model: Any, aliases: Sequence[str] = ()) -> None:
    """peft is content if any one name matches."""
    towers = tower_modules(model)
    names = [*aliases, *(name for name, _ in model.named_modules() if name not in towers)]
    if missing := [each for each in wanted if not any(is_named(name, [each]) for name in names)]:
        present = sorted({name.rpartition(".")[2] for name in (*linear_layers(model), *stacked_experts(model))})
        raise UserError(
            f"{flag} names {shortened(', '.join(missing))}, which {'the language part of ' if towers else ''}this "
            f"model does not have. Its blocks have {', '.join(present)}."
        )


def is_read_directly(name: str) -> bool:
    """Whether a selective scan multiplies by this layer's weight and never calls it, on any device."""
    return is_named(name, ["dt_proj"])


def is_named(name: str, endings: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _named_parameters(wanted: Sequence[str], layers: dict[str, nn.Module]) -> list[str]:
    if tuple(wanted) == NO_PARAMETERS:
        return []
    bare = [
        name
        for path, module in layers.items()
        if not is_linear(module) and not isinstance(module, nn.Embedding | nn.Conv1d)
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.dim() in (2, 3) and not name.endswith("bias")
    ]
    if missing := [each for each in wanted if not any(is_named(name, [each]) for name in bare)]:
        present = ", ".join(sorted({re.sub(r".*\.\d+\.", "", name) for name in bare})) or "none"
        raise UserError(
            f"--lora_target_parameters names {shortened(', '.join(missing))}. It takes matrices that are no layer of "
            f"their own, and this model has {present}. Name layers with --lora_target_modules."
        )
    return [name for name in bare if is_named(name, wanted)]


def _is_bypassed(name: str, model: Any) -> bool:
    """peft refuses the layers whose weights some state-space models hand to a fused kernel."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return True
    return is_read_directly(name)


def _as_layers(stack: str) -> list[str]:
    path, _, matrix = stack.rpartition(".")
    return [f"{path}.{layer}" for layer in (matrix, *_JOINED.get(matrix, ()))]


def _kind(name: str) -> str:
    """A weight's name inside its block."""
    return re.sub(r"^.*?\.\d+\.|\.weight$", "", name)


def _endings(chosen: Sequence[str], names: Iterable[str]) -> list[str]:
    taken = {ending for name in set(names).difference(chosen) for ending in _all_endings(name)}
    return sorted({next((each for each in _all_endings(name) if each not in taken), name) for name in chosen})


def _all_endings(name: str) -> list[str]:
    """Shortest first."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]
