"""A template's text as a flag's value, and values too long to quote in a message."""

import json

import pytest
import yaml
from transformers import AutoTokenizer

from steadytune import Config, UserError
from steadytune.cli import main
from steadytune.cli.flags import parse_flags
from steadytune.cli.parser import KNOWN_FLAGS
from tests.support.rows import chat, write_rows
from tests.support.tokenizers import trl_template

TEXT = trl_template("qwen3").read_text()


@pytest.mark.parametrize("key", ["chat_template", "template"])
def test_a_templates_text_in_a_file_of_flags_is_the_template(llama, tmp_path, capsys, key):
    data, out = write_rows(tmp_path / "rows.jsonl", [chat("Who?", "Me.")]), tmp_path / "out"
    settings = {"model_name_or_path": str(llama), "data_path": str(data), "output_dir": str(out), key: TEXT}
    (tmp_path / "run.yaml").write_text(yaml.dump(settings))
    assert main(["train", str(tmp_path / "run.yaml"), "--max_steps", "1", "--use_cpu", "--report_to", "none"]) == 0
    assert AutoTokenizer.from_pretrained(out).chat_template == TEXT
    assert main(["eval", str(out), "--data_path", str(data), "--use_cpu"]) == 0
    assert "{%" not in capsys.readouterr().out


def test_no_flag_quotes_a_long_value_whole(tmp_path):
    required = {"model_name_or_path": "m", "data_path": "d", "output_dir": "o"}
    path, accepted = tmp_path / "run.json", {}
    for name in KNOWN_FLAGS:
        path.write_text(json.dumps({**required, name: "long_text;" * 300}))
        try:
            config, notes = parse_flags([str(path)], {}, {})
        except UserError as error:
            assert len(str(error)) < 700, name
        else:
            assert len("".join(notes)) < 700, name
            accepted |= {key: value for key, value in config.given.items() if len(str(value)) > 2000}
    assert not [name for name in accepted if name.endswith(("_path", "_dir")) or name == "template"]


def test_long_values_that_are_no_paths_are_taken():
    zero = json.dumps({"zero_optimization": {"stage": 2}}, indent=200)
    pattern = "|".join(f"layer_{number}" for number in range(99))
    config = Config(model_name_or_path="m", deepspeed=zero, use_lora=True, lora_target_modules=pattern)
    assert (config.deepspeed, config.lora_target_modules) == (zero, (pattern,))


def test_a_templates_text_under_another_flag_is_sent_to_the_right_one():
    with pytest.raises(UserError, match=r"^--chat_template_path takes a path.* goes to --template\.$"):
        parse_flags(["--model_name_or_path", "m", "--chat_template_path", TEXT], {}, {})
