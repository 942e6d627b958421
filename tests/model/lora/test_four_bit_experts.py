"""QLoRA on a mixture of experts, against stock peft on a model that holds the same rounded values in 32 bits."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import steadytune
from steadytune import UserError
from steadytune.model.architecture import blocks
from steadytune.model.build import adapt
from steadytune.model.kernels import fused
from steadytune.model.objective import ForwardMode
from steadytune.model.transform import replace_forwards
from tests.support import oracle
from tests.support.checkpoints import on, stopped_at
from tests.support.families import EXPERTS, stock_model, write_family
from tests.support.runs import assert_follows, column, tiny_model, train_each

CPU = torch.device("cpu")


@pytest.fixture
def config(config):
    saving = {"save_strategy": "steps", "save_steps": 1}
    return replace(config, q_lora=True, max_steps=2, weight_decay=0, gradient_accumulation_steps=2, **saving)


def rounded_base(folder, family, with_experts=True):
    model = stock_model(folder, family)
    for name, module in model.named_modules():
        weights = [module.weight] if isinstance(module, torch.nn.Linear) else []
        if with_experts and name.endswith("experts"):
            weights = [each for each in module.parameters() if each.dim() == 3]
        for weight in weights if ".layers." in name else ():
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))
    return model


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", {"merge_lora": True}),
        pytest.param("gpt_oss", {"merge_lora": True, "gradient_checkpointing": True}, marks=pytest.mark.full),
        pytest.param("qwen3_moe", {"lora_target_modules": "q_proj"}, marks=pytest.mark.full),
        pytest.param("qwen3_moe", {"quantize_moe_experts": False}, marks=pytest.mark.full),
        pytest.param("nemotron_h", {}, marks=pytest.mark.full),
    ],
)
def test_4_bit_experts_train_as_their_rounded_values_do(config, tmp_path, family, flags):
    base = write_family(tmp_path / "base", family, hidden_size=64)
    config = replace(config, model_name_or_path=base, **flags)
    history, out = steadytune.train(config), Path(config.output_dir)
    settings = LoraConfig.from_pretrained(out)
    model = rounded_base(base, family, config.quantizes_experts)
    torch.manual_seed(config.seed)
    expected = oracle.train(config, get_peft_model(model, replace(settings, inference_mode=False)))
    assert_follows(history, expected, config)
    if config.merge_lora:
        examples = list(oracle.examples_of(config).train)[:2]
        losses = [oracle.mean_loss(each, examples).item() for each in (stock_model(out / "merged", family), model)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.parametrize("kernels", [(), [fused.EXPERTS]], ids=["merged", "grouped"])
@pytest.mark.parametrize("targets", [(), ("q_proj",)])
def test_the_blocks_take_under_07_bytes_a_parameter_and_keep_no_wider_copy(config, targets, kernels):
    model = tiny_model("mixtral", **EXPERTS | {"intermediate_size": 128}, hidden_size=64, num_hidden_layers=1)
    parameters = sum(each.numel() for each in blocks(model)[0].parameters())
    adapted = adapt(model, replace(config, lora_r=1, lora_target_modules=targets), [], None, CPU)
    held = [each for each in blocks(model)[0].parameters() if not each.requires_grad]
    for state in [each.quant_state for each in held if hasattr(each, "quant_state")]:
        held += [state.absmax, state.code, state.state2.absmax, state.state2.code]
    assert sum(each.nbytes for each in held) <= 0.7 * parameters

    saved = []
    replace_forwards(adapted, ForwardMode(packed=True, fused=frozenset(kernels)), CPU)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        adapted(input_ids=torch.arange(9)[None])
    assert saved and not [each for each in saved if each.dim() == 3 and each.numel() >= 3 * 128 * 64]


@pytest.mark.full
def test_experts_stay_as_the_run_began_on_any_layout_and_in_further_training(config, tmp_path):
    base = write_family(tmp_path / "base", "qwen3_moe", hidden_size=64)
    runs = {}
    for quantized in (None, False):
        run = replace(config, model_name_or_path=base, output_dir=tmp_path / str(quantized))
        runs[quantized] = run, column(steadytune.train(replace(run, quantize_moe_experts=quantized)))
    assert runs[None][1] != pytest.approx(runs[False][1], abs=1e-3)
    resumed = [
        stopped_at(run, 1, tmp_path / f"{engine}-{quantized}", **on(engine), global_batch_size=2)
        for quantized, (run, _) in runs.items()
        for engine in ("torch", "zero2")
    ]
    for index, history in enumerate(train_each(2, resumed)):
        assert column(history) == pytest.approx(runs[(None, False)[index // 2]][1], abs=1e-4)

    wide = runs[False][0].output_dir
    onward = replace(config, model_name_or_path=wide, q_lora=None, output_dir=tmp_path / "onward", max_steps=1)
    model = PeftModel.from_pretrained(rounded_base(base, "qwen3_moe", with_experts=False), wide, is_trainable=True)
    assert_follows(steadytune.train(onward), oracle.train(onward, model), onward)


def test_many_4_bit_experts_share_the_default_rank(config, tmp_path, capsys):
    base = write_family(tmp_path / "base", "qwen3_moe", num_experts=32, num_hidden_layers=1, moe_intermediate_size=8)
    config = replace(config, model_name_or_path=base, max_steps=1)
    steadytune.train(config)
    assert "rank 8 for each of the 32 experts" in capsys.readouterr().out
    adapted = PeftModel.from_pretrained(stock_model(base, "qwen3_moe"), config.output_dir)
    assert {layer.scaling["default"] for layer in adapted.modules() if hasattr(layer, "lora_A")} == {2.0}
    tensors = load_file(Path(config.output_dir, "adapter_model.safetensors"))
    assert {len(each) for name, each in tensors.items() if "lora_A" in name} == {16, 32 * 8}
    assert json.loads(Path(config.output_dir, "adapter_config.json").read_text())["r"] == 16
    with pytest.raises(UserError, match="its experts had another rank"):
        steadytune.train(replace(config, lora_r=16, max_steps=2))
