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
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}  # Stacked matrices that hold two layers.


class Targets(NamedTuple):
    modules: list[str]
    parameters: list[str]


def choose_targets(model: Any, config: Config) -> Targets:
    """Return the full names of the modules and parameters that the flags give an adapter."""
    names, towers = target_names(model, config), tower_modules(model)
    layers = {name: module for name, module in model.named_modules() if name and name not in towers}
    parameters = experts_matching(model, names)
    if names:
        aliases = [alias for name in parameters for alias in _layer_aliases(name)]
        require_modules("--lora_target_modules", names, model, aliases)
        modules = [name for name in layers if is_named(name, names)]
        if refused := [name for name in modules if _is_bypassed(name, model)]:
            raise UserError(
                f"--lora_target_modules names {_name_in_block(refused[0])}, which cannot have an adapter: its layer "
                "passes the weight straight to a kernel. Leave that name out."
            )
    else:
        excluded = {*router_modules(model).values(), model.get_output_embeddings()}
        linear = [name for name, module in layers.items() if is_linear(module) and module not in excluded]
        modules = [name for name in linear if not _is_bypassed(name, model)]
    if config.lora_target_parameters:
        parameters = _match_target_parameters(config.lora_target_parameters, layers)

    in_full = tuple(f"{name}." for name in layers if is_named(name, config.lora_modules_to_save))
    modules = [name for name in modules if not f"{name}.".startswith(in_full)]
    return Targets(modules, [name for name in parameters if not name.startswith(in_full)])


def target_names(model: Any, config: Config) -> list[str]:
    """Return --lora_target_modules as the loaded model calls them, or an empty list for the default."""
    if config.lora_target_modules == (ALL_LINEAR,):
        return []
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return [name for given in config.lora_target_modules for name in converted_layer_names(given, present)]


def experts_matching(model: Any, names: Sequence[str]) -> list[str]:
    """Return the stacked experts that `names` would select if each expert had its own layers. No names select all."""
    stacks = stacked_experts(model)
    return [stack for stack in stacks if not names or any(is_named(alias, names) for alias in _layer_aliases(stack))]


def shorten_targets(targets: Targets, model: Any) -> Targets:
    """Return the shortest suffixes by which peft finds `targets` and nothing else, now and when it loads them."""
    # On some models peft takes the name of a layer for that of the experts' matrix as well.
    aliases = [alias for stack in stacked_experts(model) for alias in _layer_aliases(stack)]
    modules = _unique_suffixes(targets.modules, [*dict(model.named_modules()), *aliases])
    return Targets(modules, _unique_suffixes(targets.parameters, dict(model.named_parameters())))


def describe_targets(adapted: Any) -> dict[str, str]:
    """Return the plan's lines on a peft model, by label: its rank, and the matrices with and without an adapter."""
    chosen = {_name_in_block(name) for name in (*adapted.targeted_module_names, *adapted.targeted_parameter_names)}
    inside = {parameter for block in blocks(adapted.get_base_model()) for parameter in block.parameters()}
    frozen = set()
    for name, parameter in adapted.named_parameters():
        is_matrix = parameter.dim() > 1 and not name.endswith("bias") and ".original_module." not in name
        if is_matrix and parameter in inside and not parameter.requires_grad:
            frozen.add(_name_in_block(name.replace(".base_layer", "")))
    rank = adapted.active_peft_config.r
    lines = {"Adapter": f"rank {rank} on {', '.join(sorted(chosen))}"}
    wrappers = [wrapper for experts in adapted_experts(adapted) for wrapper in adapters_of(experts)]
    expert_ranks = sorted({wrapper.r["default"] for wrapper in wrappers})
    if set(expert_ranks) - {rank}:
        ranks = " and ".join(map(str, expert_ranks))
        lines["Experts"] = f"rank {ranks} for each of the {wrappers[0].num_experts} experts"
    if left_out := sorted(frozen - chosen):
        lines["Left out"] = ", ".join(left_out)
    return lines


def require_modules(flag: str, wanted: Sequence[str], model: Any, aliases: Sequence[str] = ()) -> None:
    """Raise `UserError` if any name in `wanted` matches no module. peft is content if one of them matches."""
    towers = tower_modules(model)
    names = [*aliases, *(name for name, _ in model.named_modules() if name not in towers)]
    if missing := [each for each in wanted if not any(is_named(name, [each]) for name in names)]:
        present = sorted({name.rpartition(".")[2] for name in (*linear_layers(model), *stacked_experts(model))})
        raise UserError(
            f"{flag} names {shortened(', '.join(missing))}, which {'the language part of ' if towers else ''}this "
            f"model does not have. Its blocks have {', '.join(present)}."
        )


def is_read_directly(name: str) -> bool:
    """Return whether a selective scan multiplies by this layer's weight and never calls it, on any device."""
    return is_named(name, ["dt_proj"])


def is_named(name: str, suffixes: Collection[str]) -> bool:
    """Return whether the dotted `name` ends with one of `suffixes`, in whole parts."""
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _match_target_parameters(wanted: Sequence[str], layers: dict[str, nn.Module]) -> list[str]:
    """Return the full names of the parameters that --lora_target_parameters names. Raises if a name matches none."""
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
    """Return whether a state-space model uses this layer's weight without calling it, so that no adapter would act."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return True
    return is_read_directly(name)


def _layer_aliases(stack: str) -> list[str]:
    """Return the layer names that stand for a stack: for gate_up_proj, itself, gate_proj and up_proj."""
    path, _, matrix = stack.rpartition(".")
    return [f"{path}.{layer}" for layer in (matrix, *_FUSED.get(matrix, ()))]


def _name_in_block(name: str) -> str:
    """Return a weight's name inside its block, such as mlp.up_proj."""
    return re.sub(r"^.*?\.\d+\.|\.weight$", "", name)


def _unique_suffixes(chosen: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return, for each of `chosen`, its shortest dotted suffix that no other of `names` has."""
    taken = {suffix for name in set(names).difference(chosen) for suffix in _suffixes(name)}
    return sorted({next((each for each in _suffixes(name) if each not in taken), name) for name in chosen})


def _suffixes(name: str) -> list[str]:
    """Return c, b.c and a.b.c for a.b.c."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]
