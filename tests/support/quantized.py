"""Tiny bases that are published quantized, in the published layouts."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.model.loading.test_quantized_bases import LAYOUTS, publish
from tests.support.families import write_family
from tests.support.tokenizers import byte_level_tokenizer

_BY_BLOCK = LAYOUTS["glm4_moe"]
# The family, the width of its MLP, and the layout.
_KINDS = {
    "mxfp4": ("gpt_oss", 32, LAYOUTS["gpt_oss"]),
    "fp8_by_tensor": ("mistral3", 32, LAYOUTS["mistral3"]),
    "fp8_experts": ("qwen3_moe", 32, _BY_BLOCK),
}


def fp8_partial(name, tensor):
    if not name.endswith("_proj.weight"):
        return None
    scales = torch.rand(-(-len(tensor) // 8), -(-tensor.shape[1] // 8)) / 100 + 0.01
    spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)[: len(tensor), : tensor.shape[1]]
    values = (tensor / spread).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, (values.float() * spread).to(tensor.dtype)


_KINDS["fp8_partial"] = ("llama2", 12, (fp8_partial, _BY_BLOCK[1]))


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
