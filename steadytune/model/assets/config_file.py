"""config.json, in a spelling that transformers 4 and 5 read alike."""

import copy
import json
from typing import Any

# They describe the file or the process, and not the model.
_NOT_SETTINGS = ("transformers_version", "auto_map")


def config_settings(published: dict[str, Any], config: Any) -> dict[str, Any]:
    """`published`, the content of the base's config.json, changed wherever `config` differs from it."""
    current = _all_settings(config)
    if published:
        settings = copy.deepcopy(published)
        _apply_changes(settings, _all_settings(type(config).from_dict(copy.deepcopy(published))), current)
    else:
        settings = json.loads(config.to_json_string())
    # transformers renamed this in 4.56. Older releases and servers read the old name, and newer ones read both.
    settings["torch_dtype"] = current["dtype"]
    _add_old_rope_names(settings, config.model_type)
    if "text_config" in settings:
        _add_old_rope_names(settings["text_config"], config.get_text_config().model_type)
    return settings


def stop_at(settings: dict[str, Any], token: int) -> None:
    """Make `token` an EOS of the model, and of the language model inside it."""
    for part in (settings, settings.get("text_config") or {}):
        before = part.get("eos_token_id")
        if isinstance(before, list):
            part["eos_token_id"] = before if token in before else [token, *before]
        else:
            part["eos_token_id"] = token


def _all_settings(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def _apply_changes(settings: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Write into `settings`, which transformers reads as `before`, the values that differ in `after`."""
    for name, value in after.items():
        if name.startswith("_") or name in _NOT_SETTINGS or value == before.get(name):
            continue
        if isinstance(value, dict) and "model_type" in value and isinstance(settings.get(name), dict):
            _apply_changes(settings[name], before[name], value)
        else:
            settings[name] = value


def _add_old_rope_names(settings: dict[str, Any], model_type: str) -> None:
    """transformers 4 ignores rope_parameters without a word, and takes a theta of 10,000 and no scaling."""
    rope = settings.get("rope_parameters") or {}
    if model_type == "gemma3_text" and "full_attention" in rope:
        settings["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return
    scaling = dict(rope)
    theta, share = scaling.pop("rope_theta"), scaling.pop("partial_rotary_factor", None)
    theta_name, share_name = "rope_theta", "partial_rotary_factor"
    if model_type == "gpt_neox":
        theta_name, share_name = "rotary_emb_base", "rotary_pct"
    settings[theta_name] = theta
    if share is not None:
        settings[share_name] = share
    kind = scaling["type"] = scaling.get("rope_type") or scaling.get("type", "default")
    if kind == "default":
        if "rope_scaling" in settings and "mrope_section" not in scaling:
            settings["rope_scaling"] = None
    elif model_type == "phi3":  # transformers 4 refuses any further key here.
        settings["rope_scaling"] = {name: scaling[name] for name in ("type", "short_factor", "long_factor")}
    elif kind == "linear" and model_type != "gemma3_text":  # So does Llama, before 4.43.
        settings["rope_scaling"] = {name: scaling[name] for name in ("type", "factor")}
    else:
        settings["rope_scaling"] = scaling
