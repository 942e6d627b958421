"""Tiny models of each family."""

import copy
from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.runs import TINY, write_model
from tests.support.tokenizers import byte_level_tokenizer

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 5e5,
}

EXPERTS = {"intermediate_size": 40, "num_local_experts": 3, "num_experts_per_tok": 2}

BALANCED = {**EXPERTS, "output_router_logits": True, "router_aux_loss_coef": 0.5}

_ROUTED = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}

PACKED = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 12}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 8,
            "sliding_window": 11,
            "attn_logit_softcapping": 0.3,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 4,
        },
    ),
    "phi3": ("phi3", {"sliding_window": 11}),
    "gpt_neox": ("gpt_neox", {}),
    "opt": ("opt", {"ffn_dim": 37, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.1}),
    "gpt2": ("gpt2", {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
    "mixtral": ("mixtral", EXPERTS),
    "mixtral_aux": ("mixtral", BALANCED),
    "gpt_oss": ("gpt_oss", {**EXPERTS, "head_dim": 8, "sliding_window": 11, "max_position_embeddings": 131072}),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "granite": ("granite", {"logits_scaling": 2.0}),
    "qwen3_moe": ("qwen3_moe", {**_ROUTED, "num_experts": 3, "head_dim": 8}),
    "glm4_moe": ("glm4_moe", {**_ROUTED, "n_routed_experts": 3, "head_dim": 8}),
    "olmo3": ("olmo3", {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "ministral3": ("ministral3", {"head_dim": 8}),
}

_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}

# Attention beside recurrent layers.
HYBRID = {
    "qwen3_next": ("qwen3_next", {**_DELTA_NET, **_ROUTED, "num_experts": 3, "shared_expert_intermediate_size": 8}),
    "olmo_hybrid": ("olmo_hybrid", {name: value for name, value in _DELTA_NET.items() if name != "head_dim"}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "falcon_h1": ("falcon_h1", {**_MAMBA2, "mamba_d_ssm": 32, "head_dim": 8, "lm_head_multiplier": 0.5}),
    "nemotron_h": (
        "nemotron_h",
        {
            **_ROUTED,
            "num_hidden_layers": 4,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "head_dim": 8,
            "mamba_num_heads": 8,
            "mamba_head_dim": 8,
            "n_groups": 2,
            "ssm_state_size": 4,
            "chunk_size": 16,
            "n_routed_experts": 3,
            "moe_shared_expert_intermediate_size": 8,
        },
    ),
    "granite4_h": (
        "granitemoehybrid",
        {**_MAMBA2, **EXPERTS, "layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 8},
    ),
}

UNPACKED = {
    "recurrent": ("mamba", {"state_size": 4}),
    "alibi": ("bloom", {}),
    "dynamic_rope": (
        "llama",
        {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
}

_TOWER = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 8,
    "num_position_embeddings": 4,
}

# The language model's settings, the vision tower's, and the wrapper's own.
WRAPPERS = {
    "gemma3": (
        {"head_dim": 8, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]},
        {**_TOWER, "image_size": 4, "patch_size": 2, "vision_use_head": False},
        {"mm_tokens_per_image": 4},
    ),
    "qwen3_5": (_DELTA_NET, _QWEN_TOWER, {}),
    "qwen3_5_moe": ({**_DELTA_NET, **_ROUTED, "num_experts": 3, "shared_expert_intermediate_size": 8}, _QWEN_TOWER, {}),
    "gemma4": (
        {
            "head_dim": 8,
            "global_head_dim": 16,
            "sliding_window": 11,
            "layer_types": ["sliding_attention", "full_attention"],
            "vocab_size_per_layer_input": TINY["vocab_size"],
            "hidden_size_per_layer_input": 8,
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
            "pad_token_id": 602,
        },
        {**_TOWER, "num_key_value_heads": 2, "head_dim": 4, "patch_size": 2, "position_embedding_size": 4},
        {"audio_config": {**_TOWER, "subsampling_conv_channels": [4, 2], "output_proj_dims": 8}},
    ),
    "mistral3": (
        {"model_type": "mistral", "head_dim": 8},
        {**_TOWER, "model_type": "pixtral", "head_dim": 4, "image_size": 4, "patch_size": 2},
        {"tie_word_embeddings": False},
    ),
}

_TEXT_ONLY = PACKED | HYBRID | UNPACKED

FAMILIES = (*_TEXT_ONLY, *WRAPPERS)


def write_family(folder, family, **changes):
    """Any of `FAMILIES`. `changes` are to its language model, or are `dtype` and `tokenizer`."""
    if family in WRAPPERS:
        return write_wrapper(folder, family, **changes)
    model_type, settings = _TEXT_ONLY[family]
    return write_model(folder, model_type, **settings | changes)


def stock_model(folder, family, **options):
    """The whole model in `folder`, as transformers loads it."""
    loader = AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM
    return loader.from_pretrained(folder, attn_implementation="eager", use_kernels=False, **options)


def write_wrapper(folder, model_type, dtype=torch.float32, tokenizer=None, **changes):
    """An image-text model. `changes` are to its language model."""
    text, vision, own = copy.deepcopy(WRAPPERS[model_type])  # Configurations change the dicts that they are given.
    config = AutoConfig.for_model(model_type, text_config=TINY | text | changes, vision_config=vision, **own)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).to(dtype).save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder


def family_run(config, folder, model_type, settings, **changes):
    model = write_model(folder / "model", model_type, **settings)
    return replace(config, model_name_or_path=model, output_dir=folder / "out", max_steps=5, weight_decay=0, **changes)
