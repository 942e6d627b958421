"""The shapes of published models, for benchmarks on random weights."""

from copy import deepcopy
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_QWEN_3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248320, "tie_word_embeddings": True}
_QWEN_3_5_LAYERS = [*["linear_attention"] * 3, "full_attention"]
_GEMMA_4 = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "num_attention_heads": 8,
    "final_logit_softcapping": 30.0,
    "pad_token_id": None,  # Its row would be zeros, which a run takes for an untrained token and replaces.
}

# The settings, and the kinds of layer that repeat. Gemma 4 is without its last layers, which reuse earlier keys.
SHAPES: dict[str, tuple[dict[str, Any], list[str]]] = {
    "llama-3.1-8b": (
        {
            **_LLAMA_3,
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "rope_parameters": _LLAMA_3_ROPE | {"factor": 8.0},
        },
        [],
    ),
    "llama-3.2-1b": (
        {
            **_LLAMA_3,
            "num_hidden_layers": 16,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "rope_parameters": _LLAMA_3_ROPE | {"factor": 32.0},
            "tie_word_embeddings": True,
        },
        [],
    ),
    "llama-2-7b": (
        {"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 32000, "max_position_embeddings": 4096},
        [],
    ),
    "qwen3-30b-a3b": (
        {
            "model_type": "qwen3_moe",
            "num_hidden_layers": 48,
            "vocab_size": 151936,
            "head_dim": 128,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "norm_topk_prob": True,
        },
        [],
    ),
    "gpt-oss-20b": (
        {"model_type": "gpt_oss", "num_hidden_layers": 24, "vocab_size": 201088, "num_local_experts": 32},
        ["sliding_attention", "full_attention"],
    ),
    "qwen3.5-0.8b": (
        {
            **_QWEN_3_5,
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
        },
        _QWEN_3_5_LAYERS,
    ),
    "qwen3.5-4b": (
        {**_QWEN_3_5, "num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216},
        _QWEN_3_5_LAYERS,
    ),
    "gemma4-e2b": (
        {**_GEMMA_4, "num_hidden_layers": 35, "hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1},
        [*["sliding_attention"] * 4, "full_attention"],
    ),
    "gemma4-e4b": (
        {
            **_GEMMA_4,
            "num_hidden_layers": 42,
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_key_value_heads": 2,
        },
        [*["sliding_attention"] * 5, "full_attention"],
    ),
}
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_TINY_WHERE_SET = {"moe_intermediate_size": 32, "num_experts": 16, "num_local_experts": 8}


def shape_config(name: str, layers: int | None, least_vocabulary: int, tiny: bool = False) -> Any:
    """With fewer layers the vocabulary shrinks in proportion, so that the head keeps its share of the work.

    A `tiny` shape is narrow, and has one period of the kinds of layer.
    """
    settings, kinds = SHAPES[name]
    layers = layers or settings["num_hidden_layers"]
    vocabulary = max(settings["vocab_size"] * layers // settings["num_hidden_layers"] // 64 * 64, least_vocabulary)
    if tiny:
        layers, vocabulary = len(kinds) or 2, least_vocabulary
        settings = settings | _TINY | {key: size for key, size in _TINY_WHERE_SET.items() if key in settings}
    changes = {key: vocabulary for key in settings if key.startswith("vocab_size")}
    changes |= {"num_hidden_layers": layers, "dtype": "bfloat16"}
    if kinds:
        changes["layer_types"] = (kinds * layers)[:layers]
    config = AutoConfig.for_model(**deepcopy(settings) | changes)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    return config
