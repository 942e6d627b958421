"""Each model family under packing, and the fallback for those that cannot be packed."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import steadytune
from steadytune import UserError
from steadytune.cli import main
from steadytune.model.checks.agreement import Disagreement
from steadytune.model.checks.whole_model import check_model
from steadytune.model.loading.load import load_model
from tests.support import oracle
from tests.support.families import PACKED, UNPACKED, family_run
from tests.support.runs import ENGINES, ROOT, column, spread, tiny_model, train_each, write_model


@pytest.mark.parametrize("family", PACKED)
def test_family_matches_the_oracle_when_packed(config, tmp_path, capsys, family):
    config = family_run(
        config, tmp_path, *PACKED[family], gradient_checkpointing=True, sample_prompts="hi", sample_max_new_tokens=2
    )
    history, expected = steadytune.train(config), oracle.train(config)
    assert "unpacked" not in capsys.readouterr().err
    assert column(history) == pytest.approx(expected.losses, abs=1e-4)

    before, after = (
        load_file(f"{folder}/model.safetensors") for folder in (config.model_name_or_path, config.output_dir)
    )
    assert {name: value.shape for name, value in after.items()} == {name: value.shape for name, value in before.items()}
    exported = AutoModelForCausalLM.from_pretrained(config.output_dir, attn_implementation="eager")
    examples = list(oracle.examples_of(config).train)[:3]
    assert oracle.mean_loss(exported, examples).item() == pytest.approx(
        oracle.mean_loss(expected.model, examples).item(), abs=1e-4
    )
    assert exported.config.use_cache


@pytest.mark.parametrize("family", UNPACKED)
def test_other_models_train_unpacked_and_say_so(config, tmp_path, capsys, family):
    config = family_run(config, tmp_path, *UNPACKED[family])
    history = steadytune.train(config)
    assert "trains unpacked through its own forward" in capsys.readouterr().err
    model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path, attn_implementation="eager")
    if family == "dynamic_rope":  # As if each example met a model that had just been loaded.
        fresh = type(model.model.rotary_emb)
        model.register_forward_pre_hook(lambda *_: setattr(model.model, "rotary_emb", fresh(model.config)))
    assert column(history) == pytest.approx(oracle.train(config, model).losses, abs=1e-4)


@pytest.mark.full
def test_the_layout_changes_neither_the_routers_loss_nor_the_fallback(config, tmp_path):
    runs = [
        family_run(config, tmp_path / f"{name}-{engine}", *family, **ENGINES[engine])
        for name, family in [("mixtral", PACKED["mixtral_aux"]), ("bloom", UNPACKED["alibi"])]
        for engine in ("zero3", "fsdp")
    ]
    for run, history in zip(runs, train_each(2, [spread(run, 2) for run in runs]), strict=True):
        assert column(history) == pytest.approx(oracle.train(run).losses, abs=1e-4)


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda _, inputs, output: output + 0.1 * output.cumsum(1))
"""


def test_remote_code_that_ignores_example_bounds_trains_unpacked(config, tmp_path, capsys):
    folder = write_model(tmp_path / "remote")
    (folder / "own.py").write_text(REMOTE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    config = replace(config, model_name_or_path=folder, max_steps=3, save_strategy="epoch")
    with pytest.raises(UserError, match="trust_remote_code"):
        steadytune.train(config)
    history = steadytune.train(replace(config, trust_remote_code=True))
    assert "unpacked" in capsys.readouterr().err
    stock = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert column(history) == pytest.approx(oracle.train(config, stock).losses, abs=1e-4)
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "export"), "--trust_remote_code"]) == 0
    assert [(tmp_path / name / "own.py").read_text() for name in ("out", "export")] == [REMOTE] * 2


def test_the_check_finds_a_cap_that_small_logits_hide():
    model = tiny_model(initializer_range=0.01).bfloat16()
    check_model(model, True, 96, torch.device("cpu"))
    model.register_forward_hook(lambda _, inputs, output: setattr(output, "logits", output.logits.clamp(-30, 30)))
    with pytest.raises(Disagreement, match="in the logits"):
        check_model(model, True, 96, torch.device("cpu"))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_dropout_turns_prefix_sharing_off(config, tmp_path, capsys):
    steadytune.train(family_run(config, tmp_path, "llama", {"attention_dropout": 0.1}))
    assert "prefixes are not shared, because dropout" in capsys.readouterr().out


def test_a_length_beyond_the_context_stretches_rope_once(config, tmp_path, capsys):
    config = family_run(config, tmp_path, "llama", {"max_position_embeddings": 40})
    history = steadytune.train(config)
    assert "linear RoPE scaling is on, with factor 3" in capsys.readouterr().err
    stretched = AutoConfig.from_pretrained(config.output_dir)
    assert (stretched.rope_parameters["rope_type"], stretched.rope_parameters["factor"]) == ("linear", 3)
    stock = AutoModelForCausalLM.from_pretrained(config.model_name_or_path, config=stretched)
    assert column(history) == pytest.approx(oracle.train(config, stock).losses, abs=1e-4)

    steadytune.train(
        replace(config, model_name_or_path=config.output_dir, output_dir=tmp_path / "again", model_max_length=500)
    )
    assert AutoConfig.from_pretrained(tmp_path / "again").rope_parameters == stretched.rope_parameters


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_stay_mapped_from_their_file_in_the_stored_dtype(config, tmp_path, name):
    folder = write_model(tmp_path / "model", dtype=torch.float16)
    if name.endswith(".bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    misleading = AutoConfig.from_pretrained(folder, dtype=torch.float32)
    misleading.save_pretrained(folder)
    model = load_model(str(folder), misleading, None, False)
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if str(folder / name) in line]
    assert all(any(start <= p.data_ptr() < stop for start, stop in spans) for p in model.parameters())

    config = replace(config, model_name_or_path=folder, max_steps=3)
    assert column(steadytune.train(config)) == pytest.approx(oracle.train(config).losses, abs=1e-4)
    assert {value.dtype for value in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.float16}


def test_missing_weights_are_refused_not_filled_at_random(config, tmp_path):
    folder = write_model(tmp_path / "model")
    AutoConfig.from_pretrained(folder, num_hidden_layers=3).save_pretrained(folder)
    with pytest.raises(UserError, match=r"9 tensors are missing.*layers\.2"):
        steadytune.train(replace(config, model_name_or_path=folder))


@pytest.mark.full(keep_first=False)
def test_pythia_70m_trains_under_fsdp_with_activation_checkpointing(config):
    config = replace(
        config,
        model_name_or_path="EleutherAI/pythia-70m",
        data_path=ROOT / "data" / "instructions.jsonl",
        gradient_checkpointing=True,
        learning_rate=2e-5,
        **ENGINES["fsdp"],
    )
    assert len(set(oracle.examples_of(config).train.lengths)) > 5
    (history,) = train_each(2, [spread(config, 2)])
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=5e-3)
    assert math.fsum(column(history)[3:]) < math.fsum(column(history)[:3])


def test_the_check_suspends_tf32_without_setting_torchs_two_switches_at_odds(matmul):
    matmul.allow_tf32, model, seen = True, tiny_model(), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(matmul.allow_tf32))
    check_model(model, True, 8, torch.device("cpu"))
    assert seen == [False, False] and matmul.allow_tf32
