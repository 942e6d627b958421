"""Tiny models of each family."""

from dataclasses import replace

from tests.support.runs import write_model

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
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "granite": ("granite", {"logits_scaling": 2.0}),
}

UNPACKED = {
    "recurrent": ("mamba", {"state_size": 4}),
    "alibi": ("bloom", {}),
    "dynamic_rope": (
        "llama",
        {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
}


def family_run(config, folder, model_type, settings, **changes):
    model = write_model(folder / "model", model_type, **settings)
    return replace(config, model_name_or_path=model, output_dir=folder / "out", max_steps=5, weight_decay=0, **changes)
