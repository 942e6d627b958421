"""What becomes of the settings in a DeepSpeed file."""

import json
import logging
import shlex
from dataclasses import replace

import pytest

import steadytune
from steadytune import UserError
from steadytune.cli import train_command
from steadytune.engines.layout import choose_layout
from steadytune.engines.zero import config as zero_config
from tests.support.commands import parse
from tests.support.runs import ROOT, arguments


def with_file(settings, text=""):
    config, _ = parse(f"--deepspeed {shlex.quote(json.dumps({'zero_optimization': {'stage': 2}} | settings))} {text}")
    return config, choose_layout(config, 2)


@pytest.mark.parametrize(
    ("settings", "text", "message"),
    [
        ({"fp16": {"enabled": True}}, "--bf16", "fp16.enabled to true, but --fp16 is False"),
        ({"bf16": {"enabled": False}}, "--bf16", "bf16.enabled to false, but --bf16 is True"),
        ({"gradient_clipping": 0.5}, "--max_grad_norm 1", "gradient_clipping to 0.5, but --max_grad_norm is 1.0"),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, "--adam_beta2 0.99", "betas.1 to 0.95, but --adam_beta2"),
        (
            {"gradient_accumulation_steps": 2},
            "--gradient_accumulation_steps 4",
            "2, but --gradient_accumulation_steps is 4",
        ),
        ({"gradient_accumulation_steps": float("nan")}, "", 'must be "auto" or'),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "--weight_decay 0.1", "adam_w_mode"),
        ({"optimizer": {"params": {"amsgrad": True}}}, "", "optimizer.params.amsgrad"),
        ({"autotuning": {"enabled": True}}, "", "autotuning.enabled"),
        ({"weight_quantization": {"quantized_initialization": {"num_bits": 4}}}, "", "quantized_initialization"),
        ({"managed_gradient_accumulation": False}, "", "managed_gradient_accumulation False"),
        ({"quantization": {"subchannel": {"enabled": True}}}, "", "quantization.subchannel.enabled"),
        ({"scheduler": {"params": 1}}, "", "must be a JSON object"),
        ({"optimizer": {"type": "Lamb"}}, "", "optimizer.type Lamb"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "", "offload_param.device nvme"),
        ({"zero_optimization": {"stage": 3}}, "--q_lora", "4-bit weights cannot be sharded"),
    ],
)
def test_a_deepspeed_file_that_contradicts_a_flag_or_is_not_supported_is_refused(settings, text, message):
    with pytest.raises(UserError, match=message):
        with_file(settings, text)


def test_a_repeated_key_is_refused_as_deepspeed_would(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}, "zero_optimization": {}}')
    with pytest.raises(UserError, match="it has zero_optimization twice"):
        parse(f"--deepspeed {tmp_path}/ds.json")


def test_a_deepspeed_file_fills_in_absent_flags():
    config, layout = with_file(
        {
            "bf16": {"enabled": True},
            "optimizer": {"params": {"lr": 3e-4}},
            "train_batch_size": 32,
            "scheduler": {"type": "WarmupLR"},
        }
    )
    assert (config.precision, config.learning_rate, config.lr_scheduler_type) == ("bf16", 3e-4, "constant_with_warmup")
    with pytest.raises(UserError, match=r"train_batch_size to 32, but .* is 16"):
        zero_config.check_totals(layout.zero_settings, config, 2, 10)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "no effect: data_types.grad_accum_dtype"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "effect: optimizer.params.adam_w_mode"),
        ({"optimizer": {"params": {"torch_adam": True}}}, "no effect: optimizer.params.torch_adam"),
        ({"activation_checkpointing": {"cpu_checkpointing": True}}, "no effect: activation_checkpointing"),
        ({"gradient_cliping": 0.5}, "does not know: gradient_cliping"),
        ({"zero_optimization": {"stage": 0}, "wall_clock_breakdown": True}, "no effect: wall_clock_breakdown"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "zero_optimization.offload_param"),
        ({"zero_optimization": {"stage": 0}, "fp16": {"loss_scale": 128}}, "no effect: fp16.loss_scale"),
    ],
)
def test_no_setting_is_dropped_in_silence(caplog, settings, said):
    with caplog.at_level(logging.INFO, "steadytune"):
        with_file(settings)
    assert caplog.text.count(said) == 1


@pytest.mark.parametrize(
    ("kind", "values", "named"),
    [
        ("WarmupCosineLR", {"warmup_min_ratio": 0.1}, "warmup_min_ratio 0.1"),
        ("WarmupCosineLR", {"warmup_type": "log", "cos_min_ratio": 0.1}, "warmup_type log, cos_min_ratio 0.1"),
        ("WarmupLR", {"warmup_num_steps": 2}, "type WarmupLR"),
        ("OneCycle", {}, "type OneCycle"),
    ],
)
def test_a_schedule_that_would_not_be_followed_stops_the_dry_run(config, kind, values, named):
    file = json.dumps({"scheduler": {"type": kind, "params": values}})
    with pytest.raises(UserError, match=f"scheduler has {named}, but .* --lr_scheduler_type cosine"):
        steadytune.train(replace(config, deepspeed=file, dry_run=True))


def test_a_scheduler_that_is_all_auto_leaves_the_shape_to_the_flags():
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "total_num_steps": "auto"}}
    config, layout = with_file({"scheduler": scheduler}, "--lr_scheduler_type cosine")
    zero_config.check_totals(layout.zero_settings, config, 2, 10)
    assert config.lr_scheduler_type == "cosine"


def test_settings_that_are_followed_get_no_warning(caplog):
    schedule = {"warmup_min_lr": 0, "warmup_type": "linear", "warmup_max_lr": 1e-3, "total_num_steps": "auto"}
    with caplog.at_level(logging.INFO, "steadytune"):
        with_file({"scheduler": {"type": "WarmupDecayLR", "params": schedule}, "optimizer": {"type": "AdamW"}})
    assert [record.levelname for record in caplog.records if record.name.startswith("steadytune")] == ["INFO"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"compile": {"disable": False, "backend": "inductor"}}, "CompileConfig"),
        ({"zero_optimization": {"stage": 3, "reduce_bucket_sise": 1}}, "reduce_bucket_sise"),
        ({"nebula": {"enabled": True}}, "nebula"),
    ],
)
def test_the_dry_run_refuses_a_file_that_deepspeed_would(config, capsys, settings, named):
    config = replace(config, deepspeed=json.dumps({"zero_optimization": {"stage": 2}} | settings))
    for extra in (["--dry_run"], []):
        assert train_command([*arguments(config), *extra]) == 2
        error = capsys.readouterr().err
        assert "DeepSpeed rejects its file" in error and named in error


def test_a_bundled_file_is_found_by_name_unless_the_user_has_one_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = list((ROOT / "ds_configs").glob("*.json"))
    assert [zero_config.read(file.stem) for file in files] == [json.loads(file.read_text()) for file in files] != []
    (tmp_path / "zero3").write_text('{"zero_optimization": {"stage": 1}}')
    assert zero_config.stage(zero_config.read("zero3")) == 1
