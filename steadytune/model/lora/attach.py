"""Gives a model a peft adapter, new or given, and chooses the token rows and modules that train beside it."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...config import Config
from ...config.model import NO_PARAMETERS
from ...errors import UserError, one_line
from ...standalone.resize import token_tables
from ..families.wrappers import freeze_towers, tower_modules
from .adapter_weights import load_adapter_weights, read_lora_config, stored_vocabulary
from .targets import (
    ALL_LINEAR,
    Targets,
    choose_targets,
    experts_matching,
    is_named,
    require_modules,
    shorten_targets,
    target_names,
)

_DEFAULT_RANK = 16
_EXPERTS_AT_FULL_RANK = 16


def add_adapter(model: Any, config: Config, tokens: Sequence[int], stock_targets: bool = False) -> Any:
    """Freeze `model` and give it a fresh adapter in fp32.

    The rows of `tokens` train too, in each embedding and the head. `stock_targets` is as in `new_lora_config`.
    """
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer, ParamWrapper

    wanted = None
    if config.lora_weight_path:
        settings = given_lora_config(model, config, tokens)
        if config.lora_target_modules or config.lora_target_parameters or config.lora_modules_to_save:
            wanted = choose_targets(model, config)
    else:
        settings = new_lora_config(model, config, tokens, stock_targets)
    settings.revision = config.model_revision
    # peft refuses dropout in an adapter that has any stacked experts, so there its settings do not record it.
    settings.lora_dropout = 0.0 if settings.target_parameters else config.lora_dropout
    torch.manual_seed(config.seed)
    try:
        adapted = get_peft_model(model, settings)
    except (ValueError, TypeError) as error:
        source = f"the adapter in {config.lora_weight_path}" if config.lora_weight_path else "--lora_target_modules"
        raise UserError(f"peft cannot adapt the layers of {source}: {one_line(error)[:400]}") from None
    if wanted:
        refuse_other_targets(adapted, wanted, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted.modules():
        if config.lora_dropout and isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper):
            module.lora_dropout["default"] = nn.Dropout(config.lora_dropout)
        # Under autocast peft would upcast each adapter's input, only to have it cast down into a copy that is kept.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
        # peft takes DoRA's first magnitudes in the base's stored dtype, whose rounding would change the model.
        if getattr(module, "lora_magnitude_vector", None) and type(module.base_layer) is nn.Linear:
            module.lora_magnitude_vector["default"].weight.data = module.base_layer.weight.data.float().norm(dim=1)
    freeze_towers(adapted)
    return adapted


def fill_adapter(model: Any, config: Config) -> dict[str, torch.Tensor]:
    """Load the weights of the adapter that the run goes on training, if there is one.

    Returns the tensors that belong to the adapter and do not train: its layers in a wrapper's towers, and a whole
    embedding that it brings.
    """
    loaded: set[nn.Parameter] = set()
    if config.lora_weight_path:
        folder = Path(config.lora_weight_path)
        given, used = read_lora_config(folder), model.active_peft_config
        adds_tokens = token_rows(given) != token_rows(used) or given.modules_to_save != used.modules_to_save
        loaded.update(load_adapter_weights(model, folder, adds_tokens))
    for name, module in tower_modules(model).items():
        if "default" in name.split("."):  # peft keeps what it adds to a layer under the adapter's name.
            loaded.update(module.parameters())
    return {name: each.detach() for name, each in model.named_parameters() if each in loaded and not each.requires_grad}


def new_lora_config(model: Any, config: Config, tokens: Sequence[int], stock_targets: bool) -> Any:
    """Build a `LoraConfig` from the flags. With `stock_targets`, peft chooses, and adapts towers and routers too."""
    from peft import LoraConfig

    require_modules("--lora_modules_to_save", config.lora_modules_to_save, model)
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r or _DEFAULT_RANK,
        lora_alpha=int(config.lora_alpha) if float(config.lora_alpha).is_integer() else config.lora_alpha,
        bias=config.lora_bias,
        use_rslora=config.use_rslora,
        use_dora=config.use_dora,
        modules_to_save=list(config.lora_modules_to_save) or None,
    )
    if stock_targets:
        settings.target_modules = set(target_names(model, config)) or ALL_LINEAR
        if config.lora_target_parameters != NO_PARAMETERS:
            settings.target_parameters = list(config.lora_target_parameters) or None
    else:
        _set_targets(settings, model, config)
    _train_token_rows(settings, model, tokens)
    return settings


def _set_targets(settings: Any, model: Any, config: Config) -> None:
    """Set the target modules and parameters in `settings` from the flags, and the rank of stacked experts."""
    from peft import LoraConfig
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    targets = choose_targets(model, config)
    if targets.parameters and settings.use_dora:
        raise UserError(
            "--use_dora cannot adapt stacked experts. Drop it, or leave them out with --lora_target_parameters none."
        )
    modules, parameters = shorten_targets(targets, model)
    settings.target_modules, settings.target_parameters = set(modules), parameters or None
    stacks = [name for name in targets.parameters if model.get_parameter(name).dim() == 3]
    experts = max((len(model.get_parameter(name)) for name in stacks), default=0)
    fused = {name for name in experts_matching(model, target_names(model, config)) if name.endswith("gate_up_proj")}
    if config.quantizes_experts and config.lora_r is None and experts > _EXPERTS_AT_FULL_RANK:
        # At the full rank, the adapter and its optimizer state would take as much memory as the 4-bit base.
        _set_rank(settings, stacks, max(settings.r * _EXPERTS_AT_FULL_RANK // experts, 1))
    elif fused.intersection(stacks):
        # Where a model's files hold the experts' gate and up projections apart, peft gives the pair twice the rank.
        stock = LoraConfig(r=settings.r, lora_alpha=settings.lora_alpha, target_modules=ALL_LINEAR)
        convert_peft_config_for_transformers(stock, model, conversions=None)
        settings.rank_pattern, settings.alpha_pattern = stock.rank_pattern, stock.alpha_pattern


def _set_rank(settings: Any, parameters: Sequence[str], rank: int) -> None:
    """Give `parameters` their own rank, and an alpha that keeps one scale for the whole adapter, as servers assume."""
    share = rank / settings.r
    patterns = {re.escape(".".join(name.split(".")[-2:])) for name in parameters}
    settings.rank_pattern = dict.fromkeys(sorted(patterns), rank)
    alpha = settings.lora_alpha * (math.sqrt(share) if settings.use_rslora else share)
    settings.alpha_pattern = dict.fromkeys(sorted(patterns), alpha)


def given_lora_config(model: Any, config: Config, tokens: Sequence[int]) -> Any:
    """Return the `LoraConfig` of the adapter at --lora_weight_path, with rows for the `tokens` that it lacks."""
    folder = Path(config.lora_weight_path or "")
    settings = read_lora_config(folder)
    settings.task_type, settings.inference_mode, settings.init_lora_weights = "CAUSAL_LM", False, True
    settings.eva_config = settings.auto_mapping = None
    ids, rows = token_rows(settings), len(model.get_input_embeddings().weight)
    if ids and max(ids) >= rows:
        raise UserError(
            f"The adapter in {folder} trains token {max(ids):,}, and the vocabulary has only {rows:,}. Add the same "
            "tokens as its run did, or give --tokenizer_name the tokenizer that it was trained with."
        )
    _train_token_rows(settings, model, tokens_without_given_rows(config, model, tokens))
    return settings


def tokens_without_given_rows(config: Config, model: Any, tokens: Sequence[int]) -> list[int]:
    """Return those `tokens` that the adapter at --lora_weight_path, if there is one, does not train yet."""
    if not config.lora_weight_path:
        return list(tokens)
    folder = Path(config.lora_weight_path)
    settings = read_lora_config(folder)
    trained_tokens = set(token_rows(settings))
    # The rows that it brings learn through its adapter on the embedding or the head.
    brought_rows = stored_vocabulary(folder) if _adapts_embedding_or_head(settings.target_modules, model) else 0
    return [token for token in tokens if token not in trained_tokens and token >= brought_rows]


def token_rows(settings: Any) -> list[int]:
    """Return the tokens whose rows train beside the adapter, in the order of their parameter."""
    indices = settings.trainable_token_indices or []
    if isinstance(indices, dict):  # In an adapter from elsewhere, the head may have fewer than the embedding.
        indices = max(indices.values(), key=len)
    return list(indices)


def unlearnable_tokens(config: Config, model: Any, untrained: Sequence[int]) -> list[int]:
    """Return those of the `untrained` tokens that the adapter could not learn to write without rows of their own."""
    targets, trained_tokens = config.lora_target_modules, []
    if config.lora_weight_path:
        folder = Path(config.lora_weight_path)
        if stored_vocabulary(folder):  # It replaces the rows that look untrained.
            return []
        given = read_lora_config(folder)
        targets, trained_tokens = given.target_modules, token_rows(given)
    _, head = _embedding_and_head_names(model)
    return [] if _matches_targets(head, targets) else [token for token in untrained if token not in trained_tokens]


def _adapts_embedding_or_head(targets: str | Collection[str] | None, model: Any) -> bool:
    return any(_matches_targets(name, targets) for name in _embedding_and_head_names(model))


def _matches_targets(name: str, targets: str | Collection[str] | None) -> bool:
    if isinstance(targets, str):  # peft takes a single string for a pattern.
        return bool(re.fullmatch(targets, name))
    return is_named(name, targets or ())


def refuse_other_targets(adapted: Any, wanted: Targets, config: Config) -> None:
    """Raise `UserError` if the given adapter in `adapted` is on other layers than the flags' choice, `wanted`."""
    towers = tower_modules(adapted.get_base_model())
    modules = {name for name in adapted.targeted_module_names if name not in towers}
    same_parameters = set(adapted.targeted_parameter_names) == set(wanted.parameters)
    agrees = {
        "lora_target_modules": modules == set(wanted.modules) and same_parameters,
        "lora_target_parameters": same_parameters,
        "lora_modules_to_save": set(config.lora_modules_to_save) <= set(adapted.modules_to_save or ()),
    }
    if flags := [f"--{flag}" for flag, same in agrees.items() if getattr(config, flag) and not same]:
        raise UserError(
            f"The adapter in {config.lora_weight_path} is on other layers than those of {' and '.join(flags)}, and "
            "keeps its own. Leave that out. For an adapter on other layers, start from the merged model."
        )


def _train_token_rows(settings: Any, model: Any, tokens: Sequence[int]) -> None:
    """Change `settings` so that the rows of `tokens` train in the embeddings and the head, after any others."""
    if not tokens:
        return
    embedding, head = _embedding_and_head_names(model)
    if _adapts_embedding_or_head(settings.target_modules, model):
        raise UserError(
            "The adapter's targets include the embedding or the head, whose rows for new or untrained tokens must "
            "train in full. peft cannot do both: leave those layers out of --lora_target_modules."
        )
    rows = settings.trainable_token_indices or {}
    if not isinstance(rows, dict):  # A plain list is for the embedding alone.
        rows = {embedding: rows}
    in_full = list(settings.modules_to_save or ())
    owners = [name.rpartition(".")[0] for name in token_tables(model)]
    embeddings = [name for name in owners if isinstance(model.get_submodule(name), nn.Embedding)]
    frozen = [name for name in dict.fromkeys([embedding, head, *embeddings]) if not is_named(name, [*rows, *in_full])]
    head_module = model.get_output_embeddings()
    if head_module.weight is model.get_input_embeddings().weight:
        if is_named(embedding, in_full) or is_named(head, in_full):
            in_full += [name for name in frozen if name in (embedding, head)]  # peft cannot tie rows to a whole copy.
            frozen = [name for name in frozen if name not in in_full]
        elif head in frozen:
            frozen.remove(head)  # peft carries the embedding's rows over to a tied head.
    elif head_module.bias is not None and head in frozen:
        in_full.append(head)  # peft's token rows leave out the bias, whose new entries would be lost.
        frozen.remove(head)
    settings.trainable_token_indices = {end: [*rows.get(end, ()), *tokens] for end in [*rows, *frozen]} or None
    settings.modules_to_save = in_full or None


def _embedding_and_head_names(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]
