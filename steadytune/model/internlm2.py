"""InternLM2 and 2.5 are Llamas with other tensor names and one fused attention projection.

Loading them as such needs none of their remote code, which gives wrong logits on transformers 5.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.utils import cached_file

from ..errors import UserError

_SAME_SETTINGS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    hidden_act max_position_embeddings initializer_range rms_norm_eps tie_word_embeddings""".split()  # noqa: SIM905
_RENAMED = {
    r"^model\.tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention\.wo\.": ".self_attn.o_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
}
LORA_TARGETS = {
    "wqkv": ("q_proj", "k_proj", "v_proj"),
    "wo": ("o_proj",),
    "w1": ("gate_proj",),
    "w3": ("up_proj",),
    "w2": ("down_proj",),
}


def llama_config(raw: Mapping[str, Any]) -> Any:
    scaling = raw.get("rope_scaling") or {}
    rope = {"rope_type": scaling.get("type", "default"), "rope_theta": float(raw.get("rope_theta", 10000))}
    return LlamaConfig(
        **{name: raw[name] for name in _SAME_SETTINGS if name in raw},
        **{f"{name}_token_id": raw.get(f"{name}_token_id") for name in ("bos", "eos", "pad")},
        attention_bias=raw.get("bias", True),
        rope_parameters=rope | ({"factor": float(scaling["factor"])} if scaling else {}),
    )


def llama_weights(
    name: str, config: Any, cache_dir: str | None, revision: str | None = None
) -> dict[str, torch.Tensor]:
    """Only the three attention projections are copied. The rest stays mapped from the files."""
    groups = config.num_attention_heads // config.num_key_value_heads
    weights = {}
    for key, tensor in _stored(name, cache_dir, revision):
        if ".attention.wqkv." in key:
            heads = tensor.view(config.num_key_value_heads, groups + 2, config.head_dim, *tensor.shape[1:])
            for target, part in zip(LORA_TARGETS["wqkv"], heads.split([groups, 1, 1], dim=1), strict=True):
                weights[key.replace("attention.wqkv", f"self_attn.{target}")] = part.reshape(-1, *tensor.shape[1:])
        elif not key.endswith("inv_freq"):
            for pattern, replacement in _RENAMED.items():
                key = re.sub(pattern, replacement, key)
            weights[key] = tensor
    return weights


def _stored(name: str, cache_dir: str | None, revision: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    def find(file: str, needed: bool = False) -> Any:
        return cached_file(
            name, file, cache_dir=cache_dir, revision=revision, _raise_exceptions_for_missing_entries=needed
        )

    for single in ("model.safetensors", "pytorch_model.bin"):
        if index := find(f"{single}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            paths = [find(shard, needed=True) for shard in shards]
        elif path := find(single):
            paths = [path]
        else:
            continue
        for path in paths:
            pickled = single.endswith(".bin")
            yield from (torch.load(path, "cpu", mmap=True, weights_only=True) if pickled else load_file(path)).items()
        return
    raise UserError(f"{name} has no model.safetensors or pytorch_model.bin.")
