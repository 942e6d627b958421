"""A setting that was given counts, even where it equals the default."""

import copy
import json
import pickle
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import steadytune
from steadytune import Config, UserError
from steadytune.cli import main
from steadytune.cli.flags import parse_flags
from tests.support.commands import parse, paths
from tests.support.runs import ROOT, column

FILE_WITH_A_RATE = json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}})


@pytest.fixture
def adapter(llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(llama)
    get_peft_model(model, LoraConfig(r=2, lora_alpha=8, lora_dropout=0.25)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def plain(llama, chats, tmp_path):
    return Config(model_name_or_path=llama, data_path=chats, output_dir=tmp_path / "out", max_steps=1, use_cpu=True)


def exported_dropout(out):
    return json.loads(Path(out, "adapter_config.json").read_text())["lora_dropout"]


def test_replace_adds_exactly_the_settings_that_it_names():
    """This rests on the order in which `dataclasses.replace` passes the fields on."""
    first = Config(seed=42, model_name_or_path="m", lora_r=None)
    second = replace(replace(first, bf16=False), template="auto")
    assert first.given == {"model_name_or_path": "m", "seed": 42} == replace(first).given
    assert second.given == first.given | {"bf16": False, "template": "auto"}
    assert second == first and vars(second) == asdict(second)
    for clone in (copy.copy(second), copy.deepcopy(second), pickle.loads(pickle.dumps(second))):
        assert replace(clone, max_steps=-1).given == second.given | {"max_steps": -1}


def test_the_command_line_a_file_and_a_recipe_all_give(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 42\n")
    config, _ = parse(f"--config {tmp_path / 'run.yaml'} --adam_beta1 0.9", weight_decay=0.0)
    assert set(config.given) == {"model_name_or_path", "data_path", "output_dir", "seed", "adam_beta1", "weight_decay"}


def test_a_deepspeed_file_fills_in_only_what_was_not_given(plain):
    config = replace(plain, deepspeed=FILE_WITH_A_RATE)
    with pytest.raises(UserError, match=r"optimizer.params.lr to 0.01, but --learning_rate is 5e-05"):
        steadytune.train(replace(config, learning_rate=5e-5))
    assert column(steadytune.train(config), "learning_rate") == [1e-2]


def test_an_evaluation_takes_a_deepspeed_file_that_has_a_rate(llama, chats):
    assert main(["eval", str(llama), "--data_path", str(chats), "--use_cpu", "--deepspeed", FILE_WITH_A_RATE]) == 0


def test_defaults_that_are_given_count_against_an_adapter(plain, adapter):
    config = replace(plain, lora_weight_path=adapter)
    with pytest.raises(UserError, match="has --lora_alpha 8, which cannot change"):
        steadytune.train(replace(config, lora_alpha=32, dry_run=True))


@pytest.mark.parametrize(("flags", "dropout"), [([], 0.25), (["--lora_dropout", "0"], 0)])
def test_an_adapter_keeps_its_dropout_unless_one_is_given(chats, adapter, tmp_path, capsys, flags, dropout):
    out = tmp_path / "out"
    assert main(["train", *paths(adapter, chats, out), "--max_steps", "1", "--use_cpu", *flags]) == 0
    assert exported_dropout(out) == dropout
    assert main(["train", "--config", str(out / "run_config.yaml")]) == 0
    assert "already finished" in capsys.readouterr().out
    assert main(["train", "--config", str(out / "run_config.yaml"), "--lora_r", "4"]) == 2


def test_a_setting_that_is_turned_off_contradicts_nothing():
    parse("--bf16 --fp16 False --template auto --chat_template_path t --eval_data_path e --eval_fraction 0")
    parse("--lora_dropout 0 --lora_bias none --merge_lora False --save_strategy no --save_minutes 0")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora_alpha 32", "Give --use_lora or --lora_r with --lora_alpha"),
        ("--save_strategy no --save_minutes 30", "--save_minutes asks for checkpoints"),
        ("--save_strategy no --save_minutes 5", "--save_minutes asks for checkpoints"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags)


def test_an_interval_that_its_strategy_leaves_unused_is_named():
    assert parse("--save_strategy epoch --save_steps 500")[1] == [
        "--save_steps has no effect with --save_strategy epoch."
    ]


def test_the_defaults_in_an_earlier_run_config_were_not_given_but_outrank_a_recipe(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "runs-21a9e03.tar.xz", tmp_path, filter="data")
    path = tmp_path / "lora" / "run_config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"save_strategy": "no", "save_minutes": 5}))
    config, _ = parse_flags([str(path), "--seed", "42"], {}, {"bf16": True, "deepspeed": "zero3"})
    assert {"lora_r", "learning_rate", "seed"} <= config.given.keys()
    assert not {"lora_alpha", "lora_dropout", "save_minutes", "bf16", "deepspeed"} & config.given.keys()
