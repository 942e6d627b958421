"""Tiny bases that are published quantized, in the published layouts."""

import json
import math

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.families import write_family
from tests.support.tokenizers import byte_level_tokenizer

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def publish(plain, folder, quantize, settings):
    """Write `plain` quantized to `folder`, and round `plain` itself to the same values."""
    stored, rounded = {}, {}
    for name, tensor in tensors(plain).items():
        parts, rounded[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    save_file(rounded, plain / "model.safetensors", {"format": "pt"})
    byte_level_tokenizer().save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    published = json.loads((plain / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(published))
    return folder


def mxfp4(name, tensor):
    """gpt-oss: an expert's transposed matrix in blocks of 32 values, two to a byte, with a power of two for each."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = tensor.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
    values = FP4_VALUES[codes.long()] * 2.0 ** (scales[..., None] - 127.0)
    parts = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    return parts, values.flatten(2).transpose(1, 2).to(tensor.dtype).contiguous()


def fp8_by_tensor(name, tensor):
    """Ministral 3: one scale for a matrix, and one for its input."""
    if "vision_tower" in name or not name.endswith("_proj.weight"):
        return None
    scale = tensor.abs().max() / 448
    values = (tensor.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    parts = {name: values, f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale.clone()}
    return parts, (values.float() * scale.float()).to(tensor.dtype)


def fp8_by_block(name, tensor):
    """GLM and Qwen3: a scale in fp32 for each block of a matrix, here of 8 by 8."""
    if not name.endswith("_proj.weight"):
        return None
    rows, columns = tensor.shape
    scales = torch.rand(math.ceil(rows / 8), math.ceil(columns / 8)) / 100 + 0.01
    spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)[:rows, :columns]
    values = (tensor / spread).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, (values.float() * spread).to(tensor.dtype)


LAYOUTS = {
    "gpt_oss": (mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "mistral3": (fp8_by_tensor, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
    "glm4_moe": (fp8_by_block, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}),
}

# The family, the width of its MLP, and the layout.
_KINDS = {
    "mxfp4": ("gpt_oss", 32, LAYOUTS["gpt_oss"]),
    "fp8_by_tensor": ("mistral3", 32, LAYOUTS["mistral3"]),
    "fp8_experts": ("qwen3_moe", 32, LAYOUTS["glm4_moe"]),
    "fp8_partial": ("llama2", 12, LAYOUTS["glm4_moe"]),
}


def write_quantized(folder, kind):
    """A base of one of `_KINDS`, or "four_bit" for bitsandbytes'."""
    if kind == "four_bit":
        plain = write_family(folder / "plain", "llama2", dtype=torch.bfloat16, hidden_size=64, intermediate_size=64)
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings).save_pretrained(folder / "base")
        byte_level_tokenizer().save_pretrained(folder / "base")
        return folder / "base"
    family, width, layout = _KINDS[kind]
    plain = write_family(folder / "plain", family, dtype=torch.bfloat16, intermediate_size=width)
    return publish(plain, folder / "base", *layout)
