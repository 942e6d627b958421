"""Keys of Axolotl and LLaMA-Factory point to the table in docs/launch.md, and that table is right."""

import re

import pytest
import yaml

from steadytune import UserError
from steadytune.cli.flags import parse_flags
from steadytune.cli.other_flags import TABLE_KEYS, TABLE_POINTER
from tests.support.commands import parse
from tests.support.runs import ROOT

HEADING = re.search('"(.*)"', TABLE_POINTER)[1]
SECTION = (ROOT / "docs" / "launch.md").read_text().partition(f"\n## {HEADING}\n")[2].partition("\n## ")[0]
ROWS = [line.split("|")[1:4] for line in SECTION.splitlines() if line.startswith("| ") and "`" in line]
# Other scripts use these names too, so alone they get a "Did you mean".
AMBIGUOUS = {"batch_size", "max_samples", "special_tokens", "tokens"}
AXOLOTL = """
base_model: some/model
model_type: LlamaForCausalLM
load_in_8bit: true
datasets:
  - path: some/data
    type: alpaca
output_dir: out
adapter: lora
lora_model_dir:
lora_r: 8
batch_size: 16
bf16: auto
fsdp_config:
  fsdp_offload_params: true
special_tokens:
  pad_token: <|end|>
"""
LLAMA_FACTORY = """
model_name_or_path: some/model
stage: sft
do_train: true
finetuning_type: lora
dataset: first,second
template: llama3
max_samples: 100
flash_attn: auto
output_dir: out
"""


def test_the_table_has_the_keys_that_point_to_it():
    keys = {key for axolotl, llama_factory, _ in ROWS for key in re.findall("`(.*?)`", axolotl + llama_factory)}
    assert keys == TABLE_KEYS | AMBIGUOUS


@pytest.mark.parametrize("setting", [setting for *_, ours in ROWS for setting in re.findall("`(.*?)`", ours)])
def test_our_side_of_the_table_parses(tmp_path, setting):
    (tmp_path / "run.yaml").write_text(setting)
    environment = {}
    config, notes = parse_flags([str(tmp_path / "run.yaml"), "--model_name_or_path=m", "--use_lora"], environment, {})
    (key,) = yaml.safe_load(setting)
    assert (environment if key == "env" else key in config.given) and not notes


@pytest.mark.parametrize("key", sorted(TABLE_KEYS))
def test_each_key_as_a_flag_gets_the_pointer_and_no_guess(key):
    with pytest.raises(UserError) as caught:
        parse(f"--{key.replace('_', '-')} 1")
    pointer, problem = str(caught.value).splitlines()
    assert pointer == TABLE_POINTER and "Did you mean" not in problem


@pytest.mark.parametrize("content", [AXOLOTL, LLAMA_FACTORY], ids=["axolotl", "llama-factory"])
def test_a_whole_file_gets_the_pointer_first_and_no_guess(tmp_path, content):
    (tmp_path / "theirs.yml").write_text(content)
    with pytest.raises(UserError) as caught:
        parse_flags([str(tmp_path / "theirs.yml")], {}, {})
    assert str(caught.value).startswith(TABLE_POINTER) and "Did you mean" not in str(caught.value)
