"""Flags from a YAML or JSON file, and a run's configuration written back as one."""

import json
import random
from dataclasses import fields, replace

import pytest
import yaml

from steadytune import Config, UserError
from steadytune.cli.flags import parse_flags
from steadytune.config.public import config_as_yaml
from tests.support.commands import parse

REQUIRED = "model_name_or_path: m\ndata_path: d\noutput_dir: o\n"


@pytest.fixture
def from_file(tmp_path):
    def read(content, *words, name="run.yaml", environment=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_flags([str(tmp_path / name), *words], {} if environment is None else environment, {})

    return read


def test_a_file_gives_what_the_command_line_does(from_file, tmp_path):
    text = """
learning_rate: 2e-5
save_strategy: no
run_name: 007
bf16: yes
max-length: &length 512
block_size: *length
eval_steps: null
report_to: []
optim_target_modules: []
add_tokens: [no, 0x10, "--x"]
fsdp: [full_shard, auto_wrap]
fsdp_config: {cpu_offload: true}
lr_scheduler_kwargs: {min_lr: 1e-6, num_cycles: 2}
"""
    expected, _ = parse(
        "--learning_rate 2e-5 --save_strategy no --run_name 007 --bf16 --model_max_length 512 --block_size 512 "
        "--add_tokens no 0x10 --add_tokens=--x --fsdp 'full_shard auto_wrap offload' "
        """--lr_scheduler_kwargs '{"min_lr": 1e-6, "num_cycles": 2}'"""
    )
    assert from_file(REQUIRED + text)[0] == expected
    for words in (["--config", tmp_path / "run.yaml"], ["--local_rank=0", tmp_path / "run.yaml"]):
        assert parse_flags(list(map(str, words)), {}, {})[0] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(from_file, encoding):
    settings = {"model_name_or_path": "m", "train_file": "d", "output_dir": "o", "run_name": "é", "do_train": True}
    expected = parse("--run_name é --do_train")
    assert from_file(json.dumps(settings, indent="\t", ensure_ascii=False).encode(encoding), name="a.json") == expected
    assert from_file(yaml.dump(settings, allow_unicode=True, line_break="\r\n").encode(encoding)) == expected


def test_flags_win_over_the_file_in_any_spelling(from_file):
    text = "dataset_name: x\ndataset_config: y\nbf16: true\nmax_length: 9\nreport_to: [wandb]\noptim: sgd\nmax_steps: 4"
    flags = "--train_file d --fp16 --max_seq_length 7 --report_to none --optim adamw_torch --num_train_epochs 2"
    assert from_file(f"model_name_or_path: m\noutput_dir: o\n{text}", *flags.split()) == parse(flags.partition("d ")[2])


@pytest.mark.parametrize(("resume", "init"), [("True", "a"), ("False", "a"), ("latest", "a"), ("b", None)])
def test_only_a_folder_to_resume_replaces_the_files_start(from_file, resume, init):
    config, _ = from_file(REQUIRED + "init_from_checkpoint: a", "--resume_from_checkpoint", resume)
    assert config.init_from_checkpoint == init


def test_a_key_in_deepspeed_settings_is_not_written(from_file):
    config, _ = from_file(REQUIRED + "deepspeed: {comet: {enabled: true, api_key: hush}}")
    text = config_as_yaml(config)
    assert "hush" in config.deepspeed and "hush" not in text
    assert json.loads(from_file(text)[0].deepspeed) == {"comet": {"enabled": True}}


def test_the_env_section_sets_variables(from_file):
    environment = {"KEPT": "1"}
    from_file(REQUIRED + "env:\n  WANDB_PROJECT: mine\n  HF_HUB_OFFLINE: 1\n", environment=environment)
    assert environment == {"KEPT": "1", "WANDB_PROJECT": "mine", "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "learning_rat: 1\noptim: sgd\nseed: [1, 2]",
            r"(?s)3 flags.*Did you mean learning_rate\?.*sgd.*--seed takes one",
        ),
        ("seed: 1\nsample_prompts: [Who?]", "not valid YAML at line 2: .* Put quotes"),
        (b"run_name: caf\xe9", "not valid YAML"),
        ("a: !!python/object/apply:print [1]", "not valid YAML"),
        ("a: &a [1, 1]\nb: [*a, *a]", "a single value only"),
        ("a: &a {seed: 1}\n<<: *a", "merge keys"),
        ("chat_template_kwargs:\n  <<: {enable_thinking: false}", "merge keys"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("- messages: []", "Name training data with --data_path"),
        ("", "must hold flags' names"),
        ("#" * 2**21, "too large"),
        ("env: 1", "must hold variables' names"),
        ("data_path: a\nseed: 1\ndata_path: b", "it has data_path twice"),
        ("max_length: 8\nmax-seq-length: 9", "max-seq-length in .* gives --model_max_length a second value"),
        ("env:\n  A: 1\n  A: 2", "it has A twice"),
        ("add_tokens:\n- a\n- [PAD]", "item of add_tokens in .* is empty or not text"),
        ("add_tokens: {x}", "item of add_tokens in .* is empty or not text"),
        ("sample_prompts:\n- Question: why", "item of sample_prompts in .* is empty or not text"),
        ("add_tokens:\n-\n- a", "item of add_tokens in .* is empty or not text"),
    ],
    ids=range(19),
)
def test_a_bad_file_is_refused_with_its_cause(from_file, content, message):
    with pytest.raises(UserError, match=message):
        from_file(content)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ('"seed": 1,\n\t"seed"\n: 2', "it has seed twice"),
        ('"add_tokens": ["\x85",\nnull]', "item of add_tokens in .* is empty"),
    ],
)
def test_json_is_held_to_the_same_rules(from_file, members, message):
    with pytest.raises(UserError, match=message):
        from_file(f"{{\n{members}}}", name="run.json")


def test_the_written_configuration_is_whole_has_no_secret_and_reads_back(from_file):
    config, _ = parse(
        "--hub_token hf_secret --lora_r 4 --learning_rate 1e-7 --save_strategy no --deepspeed zero3 --data_weights 2 "
        """--lr_scheduler_kwargs '{"min_lr": 1e-9, "decay_type": "1-sqrt"}' --no_share_prefixes"""
    )
    text = config_as_yaml(config)
    assert "hf_secret" not in text and set(yaml.safe_load(text)) == set(config.given) - {"hub_token"}
    assert all(f"{spec.name}:" in text for spec in fields(Config) if spec.name != "hub_token")

    draw = random.Random(0)
    pieces = [
        "null",
        "no",
        "~",
        "1e3",
        "007",
        "#",
        ": ",
        "- ",
        "'",
        '"',
        "\n",
        " ",
        "é",
        "<<",
        "*a",
        "\x1b",
        "{",
        "\x85",
    ]
    for _ in range(30):
        texts = ["".join(draw.choices(pieces, k=draw.randint(1, 3))) for _ in range(3)]
        changed = replace(config, run_name=texts[0], sample_prompts=texts[1:], hub_token=None)
        assert from_file(config_as_yaml(changed))[0] == changed


def test_cuda_graphs_is_honoured_and_only_a_whole_file_of_release_0_1_loses_its_empty_values(from_file):
    config = from_file(REQUIRED + "cuda_graphs: false\nrun_name: ''\n")[0]
    assert (config.cuda_graphs, config.run_name) == (False, "")
    old = from_file(REQUIRED + "cuda_graphs: false\nddp_find_unused_parameters: false\nplan_gpus:\ncache_dir: ''\n")[0]
    assert (old.cuda_graphs, old.cache_dir) == (False, None)
    assert from_file(config_as_yaml(config))[0] == config
