"""What transformers 4 and llama.cpp need in the exported files of particular families."""

from typing import Any

# In transformers 4 these add BOS unless their settings forbid it, whatever tokenizer.json says.
ADD_BOS_BY_DEFAULT = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
# Given any value for add_prefix_space, transformers 4 rebuilds these from tokenizer.model. True is their default.
REBUILT_FOR_PREFIX_SPACE = ("LlamaTokenizer",)

_CODE_LLAMA_VOCABULARY = 32016


def set_eot_token_for_llama_cpp(settings: dict[str, Any], token: int) -> None:
    """Set `eot_token_id` in a config.json's settings, if llama.cpp would otherwise stop at the wrong token.

    It takes any Llama with 32,016 tokens for CodeLlama, and stops at token 32010. Llama 2 with Self-RAG's tokens has
    that many, and its token 32010 is [Utility:4].
    """
    if settings.get("vocab_size") == _CODE_LLAMA_VOCABULARY:
        settings.setdefault("eot_token_id", token)


def add_old_rope_names(settings: dict[str, Any], model_type: str) -> None:
    """Copy a config.json's `rope_parameters` to the keys that transformers 4 reads, such as `rope_theta`.

    That release ignores `rope_parameters` without a word, and takes a theta of 10,000 and no scaling.
    """
    rope = settings.get("rope_parameters") or {}
    if model_type == "gemma3_text" and "full_attention" in rope:
        settings["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return
    scaling = dict(rope)
    theta, rotary_fraction = scaling.pop("rope_theta"), scaling.pop("partial_rotary_factor", None)
    theta_name, fraction_name = "rope_theta", "partial_rotary_factor"
    if model_type == "gpt_neox":
        theta_name, fraction_name = "rotary_emb_base", "rotary_pct"
    settings[theta_name] = theta
    if rotary_fraction is not None:
        settings[fraction_name] = rotary_fraction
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
