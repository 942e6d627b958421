"""FP8 weights whose last block is partial, against a dequantization block by block."""

import math
from itertools import product

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from steadytune.model.architecture import load_config
from steadytune.model.loading.load import load_model
from tests.support.families import write_family
from tests.support.quantized import publish, tensors

UNUSED = "model.layers.46.eh_proj.weight"


def fp8_in_blocks(height, width, scale_dtype):
    def quantize(name, tensor):
        if not name.endswith("_proj.weight"):
            return None
        values = torch.randn(tensor.shape).to(torch.float8_e4m3fn)
        scales = 2.0 ** torch.randint(-9, -2, (math.ceil(len(tensor) / height), math.ceil(tensor.shape[1] / width)))
        exact = values.float()
        for row, column in product(*map(range, scales.shape)):
            exact[row * height : (row + 1) * height, column * width : (column + 1) * width] *= scales[row, column]
        return {name: values, f"{name}_scale_inv": scales.to(scale_dtype)}, exact.to(tensor.dtype)

    return quantize


# transformers misreads the first, whose scales happen to divide each matrix, and refuses the second.
@pytest.mark.parametrize(("block", "scale_dtype"), [([24, 20], torch.float32), ([7, 12], torch.float8_e8m0fnu)])
def test_partial_blocks_have_the_declared_size(tmp_path, block, scale_dtype):
    plain = write_family(tmp_path / "plain", "glm4_moe", dtype=torch.bfloat16, intermediate_size=32)
    save_file(tensors(plain) | {UNUSED: torch.rand(32, 64).bfloat16()}, plain / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    base = str(publish(plain, tmp_path / "base", fp8_in_blocks(*block, scale_dtype), settings))

    model = load_model(base, load_config(base, None, False)[0], None, False)
    expected = AutoModelForCausalLM.from_pretrained(plain)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(model.stored_layout.unused, {UNUSED: tensors(plain)[UNUSED]}, atol=0, rtol=0)
