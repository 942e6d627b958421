"""Mistral's folders with a tekken.json, for which AutoTokenizer prefers mistral_common."""

import io
import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

import steadytune
from steadytune.cli import main
from tests.support.rows import write_rows
from tests.support.runs import tiny_model
from tests.support.tokenizers import package_folder

CHAT = [{"role": "user", "content": "It's 1984, isn't it?"}, {"role": "assistant", "content": "No, a crème\n\n/is 20."}]


@pytest.fixture(scope="module")
def tekken():
    """The start of a published vocabulary."""
    whole = json.loads((package_folder("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    sizes = {"num_vocab_tokens": 600, "default_vocab_size": 640, "default_num_special_tokens": 40}
    return json.dumps({"config": whole["config"] | sizes, "vocab": whole["vocab"][:600]})


@pytest.fixture(params=["beside tokenizer.json", "alone"])
def base(request, tmp_path, tekken):
    base = tmp_path / "base"
    tiny_model("mistral", vocab_size=640, bos_token_id=1, eos_token_id=2).save_pretrained(base)
    (base / "tekken.json").write_text(tekken)
    if request.param != "alone":
        converted = convert_tekken_tokenizer(str(base / "tekken.json"))
        converted.add_bos_token = True
        converted.save_pretrained(base)
    return base


def test_chat_takes_the_folder(base, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    assert main(["chat", str(base), "--max_new_tokens", "2"]) == 0


@pytest.mark.parametrize("lora", [False, True])
def test_the_export_splits_text_as_training_and_mistral_common_do(config, tmp_path, base, lora):
    published = AutoTokenizer.from_pretrained(base)
    assert type(published).__name__ == "MistralCommonBackend"

    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    config = replace(config, model_name_or_path=base, data_path=rows, use_lora=lora, max_steps=1)
    steadytune.train(replace(config, dry_run=True, dump_labels=tmp_path / "labels.jsonl"))
    steadytune.train(config)

    exported = AutoTokenizer.from_pretrained(config.output_dir)
    trained = json.loads((tmp_path / "labels.jsonl").read_text())["input_ids"]
    assert exported.apply_chat_template(CHAT, return_dict=False) == trained
    prompt = published.apply_chat_template(CHAT[:1], return_dict=False)
    assert trained[: len(prompt)] == prompt
    assert exported.encode(CHAT[1]["content"]) == published.encode(CHAT[1]["content"])
