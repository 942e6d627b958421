"""peft's configuration for a run: which layers get an adapter, and which rows and modules train beside it."""

import copy
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError
from .adapter_weights import stored_vocabulary
from .adapters import read_settings
from .architecture import linear_layers, skeleton
from .experts import router_modules
from .internlm2 import LORA_TARGETS
from .wrappers import tower_modules

_DEFAULT_RANK = 16
_ALL_LINEAR = "all-linear"


def new_settings(model: Any, config: Config, tokens: Sequence[int], from_internlm2: bool, stock_targets: bool) -> Any:
    """From the flags. With `stock_targets` they mean what they do in peft, which adapts towers and routers too."""
    from peft import LoraConfig

    targets = list(config.lora_target_modules)
    if from_internlm2:
        targets = [name for target in targets for name in LORA_TARGETS.get(target, (target,))]
    default = targets in ([], [_ALL_LINEAR])
    if not default:
        _check_present("--lora_target_modules", targets, model)
    _check_present("--lora_modules_to_save", config.lora_modules_to_save, model)
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r or _DEFAULT_RANK,
        lora_alpha=int(config.lora_alpha) if float(config.lora_alpha).is_integer() else config.lora_alpha,
        lora_dropout=config.lora_dropout,
        bias=config.lora_bias,
        use_rslora=config.use_rslora,
        use_dora=config.use_dora,
        target_modules=_ALL_LINEAR if default else targets,
        modules_to_save=list(config.lora_modules_to_save) or None,
    )
    left_out = set(tower_modules(model))
    if default:
        left_out.update(router_modules(model))
    if left_out and not stock_targets:
        settings = _without(left_out, settings, model, config.trust_remote_code)
    _train_token_rows(settings, model, tokens)
    return settings


def given_settings(model: Any, folder: Path, tokens: Sequence[int]) -> Any:
    """Those of the adapter in `folder`, with rows for the `tokens` that it does not know yet."""
    settings = read_settings(folder)
    settings.task_type, settings.inference_mode, settings.init_lora_weights = "CAUSAL_LM", False, True
    settings.eva_config = settings.auto_mapping = None
    own, rows = token_rows(settings), len(model.get_input_embeddings().weight)
    if own and max(own) >= rows:
        raise UserError(
            f"The adapter in {folder} trains token {max(own):,}, and the vocabulary has only {rows:,}. Add the same "
            "tokens as its run did, or give --tokenizer_name the tokenizer that it was trained with."
        )
    new = [token for token in tokens if token not in own]
    if _adapts_embedding_or_head(settings.target_modules, model):  # The rows that it brings learn through that.
        brought = stored_vocabulary(folder)
        new = [token for token in new if token >= brought]
    _train_token_rows(settings, model, new)
    return settings


def token_rows(settings: Any) -> list[int]:
    """The tokens whose rows train beside the adapter, in the order of their parameter."""
    indices = settings.trainable_token_indices or []
    if isinstance(indices, dict):  # In an adapter from elsewhere, the head may have fewer than the embedding.
        indices = max(indices.values(), key=len)
    return list(indices)


def wants_untrained_rows(config: Config, model: Any) -> bool:
    """A head that trains in full can learn any token, and peft cannot train rows of a layer that has an adapter."""
    _, head = _end_names(model)
    head_trains = _is_named(head, config.lora_modules_to_save)
    return not head_trains and not _adapts_embedding_or_head(config.lora_target_modules, model)


def _adapts_embedding_or_head(targets: str | Collection[str] | None, model: Any) -> bool:
    if isinstance(targets, str):  # peft takes a single string for a pattern.
        return any(re.fullmatch(targets, end) for end in _end_names(model))
    return any(_is_named(end, targets or ()) for end in _end_names(model))


def _check_present(flag: str, wanted: Sequence[str], model: Any) -> None:
    """peft is content if any one name matches."""
    towers = tower_modules(model)
    names = [name for name, _ in model.named_modules() if name not in towers]
    if missing := [each for each in wanted if not any(_is_named(name, [each]) for name in names)]:
        present = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
        raise UserError(
            f"{flag} names {', '.join(missing)}, which {'the language part of ' if towers else ''}this model does not "
            f"have. Its blocks have {', '.join(present)}."
        )


def _without(left_out: Collection[str], settings: Any, model: Any, trust_remote_code: bool) -> Any:
    """`settings` with their targets spelled out, less the modules `left_out`.

    What "all-linear" means for stacked experts is up to peft, so it is asked, on a model without weights.
    """
    from peft import get_peft_model

    trial = get_peft_model(skeleton(model.config, trust_remote_code), copy.deepcopy(settings))
    narrowed = trial.active_peft_config
    narrowed.target_modules = {name for name in trial.targeted_module_names if name not in left_out}
    kept = [name for name in trial.targeted_parameter_names if name.rpartition(".")[0] not in left_out]
    parameters = sorted(narrowed.target_parameters or ())
    narrowed.target_parameters = [each for each in parameters if any(_is_named(name, [each]) for name in kept)] or None
    return narrowed


def _train_token_rows(settings: Any, model: Any, tokens: Sequence[int]) -> None:
    """Change `settings` so that the rows of `tokens` train in the embedding and the head, after any that already do."""
    if not tokens:
        return
    embedding, head = _end_names(model)
    if _adapts_embedding_or_head(settings.target_modules, model):
        raise UserError(
            "The adapter's targets include the embedding or the head, whose rows for the new tokens train in full. "
            "peft cannot do both: leave those layers out of --lora_target_modules, or add no tokens."
        )
    rows = settings.trainable_token_indices or {}
    if not isinstance(rows, dict):  # A plain list is for the embedding alone.
        rows = {embedding: rows}
    in_full = list(settings.modules_to_save or ())
    frozen = [end for end in (embedding, head) if not _is_named(end, [*rows, *in_full])]
    head_module = model.get_output_embeddings()
    if head_module.weight is model.get_input_embeddings().weight:
        if _is_named(embedding, in_full) or _is_named(head, in_full):
            in_full, frozen = in_full + frozen, []  # peft cannot tie rows to a copy that trains in full.
        elif head in frozen:
            frozen.remove(head)  # peft carries the embedding's rows over to a tied head.
    elif head_module.bias is not None and head in frozen:
        in_full.append(head)  # peft's token rows leave out the bias, whose new entries would be lost.
        frozen.remove(head)
    settings.trainable_token_indices = {end: [*rows.get(end, ()), *tokens] for end in [*rows, *frozen]} or None
    settings.modules_to_save = in_full or None


def _end_names(model: Any) -> tuple[str, str]:
    """Of the embedding and the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def _is_named(name: str, endings: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)
