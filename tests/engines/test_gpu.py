"""Whole runs on a GPU, with every fast path that turns on there, held to the oracle on the CPU."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import steadytune
from tests.support import oracle
from tests.support.checkpoints import SAVING, on, stopped_at, whole_state
from tests.support.families import PACKED, UNPACKED, family_run
from tests.support.probes import stock_adapter, stock_lora
from tests.support.ranks import on_ranks
from tests.support.rows import write_rows
from tests.support.runs import ENGINES, assert_follows, column, spread, train_each, write_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def config(config):
    return replace(config, use_cpu=False)


def _train(configs):
    return [steadytune.train(config) for config in configs]


def _train_over_nccl(configs):
    """NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own. They then talk over loopback."""
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return _train(configs)


@pytest.mark.parametrize("engine", [*ENGINES, "fsdp offload"])
def test_each_engine_matches_the_oracle_and_trades_checkpoints_with_the_cpu(config, tmp_path, engine):
    flags = on(engine) if engine in ENGINES else {"fsdp": "full_shard offload"}
    on_cpu = replace(config, use_cpu=True, save_strategy="steps", save_steps=3)
    steadytune.train(on_cpu)
    extras = {"eval_data_path": config.data_path, "sample_prompts": "hi", "sample_max_new_tokens": 2}
    variants = {
        "fp32": {"save_strategy": "steps", "save_steps": 3, **extras},
        "bf16": {"bf16": True, "gradient_checkpointing": True, "flash_attn": True, **extras},
        "fp16": {"fp16": True},
        "lora": {"bf16": True, "use_lora": True, "gradient_checkpointing": True},
    }
    runs = [replace(config, output_dir=tmp_path / name, **flags, **variant) for name, variant in variants.items()]
    runs.append(stopped_at(on_cpu, 3, tmp_path / "from-cpu", use_cpu=False, **flags))
    expected, adapted = oracle.train(config), oracle.train(config, stock_lora(config))
    for run, history in zip(runs, on_ranks(1, _train, runs, gpu=True)[0], strict=True):
        assert_follows(history, adapted if run.use_lora else expected, run)
    exported = load_file(tmp_path / "fp32" / "model.safetensors")
    torch.testing.assert_close(exported, expected.model.state_dict(), atol=2e-4, rtol=0)
    back = stopped_at(runs[0], 3, tmp_path / "to-cpu", use_cpu=True, **on("torch"))
    assert_follows(train_each(2, [back])[0], expected, back)


@pytest.mark.parametrize("engine", ["torch", "zero2", "zero3", "fsdp"])
def test_two_ranks(config, tmp_path, engine):
    variants = {"fp32": {}, "bf16": {"bf16": True}, "lora": {"bf16": True, "use_lora": True}}
    runs = [replace(config, output_dir=tmp_path / name, **ENGINES[engine], **own) for name, own in variants.items()]
    histories = on_ranks(2, _train_over_nccl, [spread(run, 2) for run in runs], gpu=True)[0]
    for run, history in zip(runs, histories, strict=True):
        assert_follows(history, oracle.train(config, stock_lora(config) if run.lora else None), run)
    assert ("CUDA graphs" in (tmp_path / "lora" / "steadytune.log").read_text()) == (engine == "torch")


@pytest.mark.parametrize("family", [*PACKED, *UNPACKED])
def test_each_family_in_bf16(config, tmp_path, capsys, family):
    run = family_run(config, tmp_path, *(PACKED | UNPACKED)[family], bf16=True)
    history = steadytune.train(run)
    assert column(history) == pytest.approx(oracle.train(run).losses, abs=0.03)
    assert "Not using" not in capsys.readouterr().err


def test_tf32_passes_the_start_up_checks(config, matmul, capsys):
    history = steadytune.train(replace(config, tf32=True))
    printed = capsys.readouterr()
    assert (
        matmul.allow_tf32
        and "fused cross-entropy, linear layers, RMSNorm" in printed.out
        and "unpacked" not in printed.err
    )
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=5e-3)


def test_the_flags_turn_the_fast_paths_off(config, capsys):
    run = replace(config, bf16=True, fused_kernels=False)
    history = steadytune.train(run)
    printed = capsys.readouterr().out
    assert "Triton" not in printed
    assert_follows(history, oracle.train(config), run)


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("tokens", [False, True])
def test_qlora_follows_the_plain_path_on_the_cpu(config, tmp_path, tokens):
    model = write_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    run = replace(config, model_name_or_path=model, q_lora=True, use_special_tokens=tokens, gradient_checkpointing=True)
    history = steadytune.train(replace(run, bf16=True, merge_lora=True))
    plain = steadytune.train(replace(run, use_cpu=True, output_dir=tmp_path / "cpu"))
    assert column(history) == pytest.approx(column(plain), abs=0.03)


@pytest.mark.parametrize("kernel", ["torch's variable-length kernel", "flash-attn"])
@pytest.mark.parametrize("engine", ["torch", "zero3", "fsdp"])
def test_each_attention_kernel_shares_prefixes_and_follows_the_oracle(config, capsys, engine, kernel):
    if kernel == "flash-attn":
        pytest.importorskip("flash_attn")
    history = steadytune.train(replace(config, bf16=True, flash_attn=kernel == "flash-attn", **ENGINES[engine]))
    lines = capsys.readouterr().out.splitlines()
    assert f"Attention runs on {kernel}." in lines
    assert any(line.startswith("Path ") and "shared prefixes" in line for line in lines)
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=0.02)


@pytest.mark.parametrize("fsdp", ["", "full_shard", "full_shard offload"])
def test_the_lean_optimizer_follows_the_oracle_and_resumes(config, tmp_path, capsys, fsdp):
    run = replace(config, bf16=True, optim="lean", fsdp=fsdp, save_strategy="steps", save_steps=3)
    expected = oracle.train(config)
    assert_follows(steadytune.train(run), expected, run)
    assert_follows(steadytune.train(stopped_at(run, 3, tmp_path / "resumed")), expected, run)
    assert "Not using" not in capsys.readouterr().err


def path_of(capsys):
    printed = capsys.readouterr()
    assert "Not using" not in printed.out + printed.err and "are off" not in printed.err, printed
    return next(line for line in printed.out.splitlines() if line.startswith("Path "))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama3", {"bf16": True}),
        ("llama3", {"fp16": True}),
        ("qwen2", {"bf16": True, "use_lora": True, "gradient_checkpointing": True}),
        ("qwen3_moe", {"bf16": True, "use_lora": True, "auto_fit": True}),
        ("gpt_oss", {"bf16": True, "use_lora": True}),
        ("gpt2", {"bf16": True, "use_lora": True, "lora_target_modules": ("c_attn", "lm_head")}),
    ],
)
def test_graphs_follow_the_oracle_and_resume_to_the_same_bits(config, tmp_path, capsys, family, flags):
    run = family_run(config, tmp_path, *PACKED[family], share_prefixes=False, **SAVING, **flags)
    history = steadytune.train(run)
    assert "CUDA graphs" in path_of(capsys)
    assert_follows(history, oracle.train(run, stock_adapter(run) if run.lora else None), run)
    resumed = stopped_at(run, 2, tmp_path / "resumed")
    steadytune.train(resumed)
    states = [whole_state(f"{each.output_dir}/checkpoint-5") for each in (run, resumed)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("flags", [{"lora_dropout": 0.1}, {"lora_dropout": 0.1, "gradient_checkpointing": True}])
def test_a_replay_draws_the_dropout_of_a_plain_pass(config, tmp_path, capsys, flags):
    run = replace(config, bf16=True, use_lora=True, **SAVING, **flags)
    history = steadytune.train(run)
    assert "CUDA graphs" in path_of(capsys)
    assert column(steadytune.train(stopped_at(run, 2, tmp_path / "resumed"))) == column(history)


@pytest.mark.parametrize("engine", ["torch", "fsdp"])
def test_fp8_follows_its_emulation_on_the_cpu(config, tmp_path, capsys, engine):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    model = write_model(tmp_path / "model", "qwen2", hidden_size=64, intermediate_size=128)
    run = replace(config, model_name_or_path=model, bf16=True, use_lora=True, fp8_base=True)
    history = steadytune.train(replace(run, **ENGINES[engine]))
    assert "FP8 base" in path_of(capsys)
    emulated = steadytune.train(replace(run, use_cpu=True, output_dir=tmp_path / "cpu"))
    assert column(history) == pytest.approx(column(emulated), abs=0.03)


def test_long_examples_on_cudnn_follow_the_oracle(config, tmp_path, capsys):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("cuDNN is used on Hopper and Blackwell")
    model = write_model(tmp_path / "model", hidden_size=256, max_position_embeddings=4096, initializer_range=0.03)
    rows = [{"text": f"{words} " + "a small model " * words} for words in (3, 700, 20, 1100)]
    run = replace(config, model_name_or_path=model, data_path=write_rows(tmp_path / "long.jsonl", rows), max_steps=2)
    run = replace(run, bf16=True, model_max_length=3000, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    history = steadytune.train(replace(run, cuda_graphs=False))
    assert "cuDNN attention" in path_of(capsys)
    assert_follows(history, oracle.train(run), run)
