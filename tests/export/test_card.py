"""The model card."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import GenerationConfig, LlamaConfig

import steadytune
from steadytune.checkpoint.run_state import RunState
from steadytune.cli import main
from steadytune.export.card import Loader, RunFacts, card_text
from steadytune.identity import DataIdentity
from steadytune.schedule import new_plan
from tests.support.cards import card_code
from tests.support.families import write_family
from tests.support.runs import column


@pytest.mark.parametrize("lora", [False, True])
def test_the_card_states_the_run_and_its_example_runs(config, tmp_path, monkeypatch, capsys, lora):
    saving = {"save_strategy": "steps", "save_steps": 3}
    history = steadytune.train(replace(config, max_steps=3, eval_data_path=config.data_path, use_lora=lora, **saving))
    out = Path(config.output_dir)
    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == ("peft" if lora else "transformers") and card.data.base_model is None
    losses = f"{column(history)[0]:.4f} at step 1, {column(history)[-1]:.4f} at step 3"
    for fact in ("17 examples", "`vicuna`", "--learning_rate 0.003", losses, f"{column(history, 'eval_loss')[-1]:.4f}"):
        assert fact in card.text
    assert Path(config.model_name_or_path).name in card.text and str(tmp_path.parent) not in card.content

    assert main(["checkpoint", "export", str(out), str(tmp_path / "export")]) == 0
    of_checkpoint = (tmp_path / "export" / "README.md").read_text()
    assert losses in of_checkpoint and "`vicuna`" in of_checkpoint

    monkeypatch.chdir(out)
    names = {}
    exec(card_code(out), names)
    assert names["outputs"].shape[1] > names["inputs"]["input_ids"].shape[1]


def test_the_card_holds_no_folder_and_no_key(config):
    data = SimpleNamespace(eval=None, template_name="../alice/mine.jinja")
    thinking = [[True, {"enable_thinking": True}, 1], [False, {"enable_thinking": False}, 3]]
    identity = SimpleNamespace(data=DataIdentity(2, 7, "fingerprint", thinking=thinking))
    state = RunState(new_plan(config, 2, 1, {}), identity)
    engine = '{"comet": {"api_key": "alice"}}'
    schedule = {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": 1}}
    config = replace(config, data_path=("../../alice/chats.jsonl",), deepspeed=engine, hub_token="alice", **schedule)
    assets = SimpleNamespace(config=LlamaConfig(dtype="float32"), generation=GenerationConfig(eos_token_id=2))
    base = SimpleNamespace(name="/home/alice/base", trust_remote_code=False)
    text = card_text(RunFacts.of_run(config, data, state, 1), assets, base, Loader("AutoModelForCausalLM"), notes=())
    assert "alice" not in text
    assert "for 3 answers without reasoning" in text and "**{'enable_thinking': False}" in text
    assert "--data_path chats.jsonl" in text and """--lr_scheduler_kwargs '{"num_cycles": 1}'""" in text


def test_the_card_of_a_chatml_model_says_what_servers_need(config):
    steadytune.train(replace(config, max_steps=1, template="chatml"))
    card = Path(config.output_dir, "README.md").read_text()
    assert "`--jinja`" in card and "`--enable-auto-tool-choice --tool-call-parser hermes`" in card


def test_the_users_readme_stays(config):
    readme = Path(config.output_dir, "README.md")
    readme.parent.mkdir()
    readme.write_text("Mine.")
    steadytune.train(replace(config, max_steps=1))
    assert readme.read_text() == "Mine."


def test_the_users_words_stay_text(config, tmp_path):
    out = tmp_path / "`<b>*name*"
    steadytune.train(replace(config, output_dir=out, max_steps=1, add_tokens=("\n```\n<img src=x>", "\x1b[2J")))
    text = ModelCard.load(out / "README.md").text
    page = MarkdownIt().render(text)
    assert "<code>`&lt;b&gt;*name*</code>" in page and "&lt;img src=x&gt;" in page
    assert "<img" not in page and "\x1b" not in text


@pytest.mark.parametrize(
    ("family", "flags", "advice"),
    [
        ("llama2", {}, "SGLang and llama.cpp's converter take the whole model"),
        ("llama2", {"use_lora": True}, "vLLM and SGLang take the adapter"),
        ("llama2", {"use_lora": True, "use_rslora": True}, "SGLang would scale it wrongly"),
        ("llama2", {"use_lora": True, "add_tokens": "<a>"}, "trains token rows, so load it only with the code"),
        ("qwen3_moe", {"use_lora": True}, "adapts experts, so load it only with the code"),
    ],
)
def test_the_card_and_the_last_lines_say_what_each_server_takes(config, tmp_path, capsys, family, flags, advice):
    steadytune.train(replace(config, model_name_or_path=write_family(tmp_path / "base", family), max_steps=1, **flags))
    assert advice in capsys.readouterr().out.partition("Finished at step")[2]
    assert advice in Path(config.output_dir, "README.md").read_text()
