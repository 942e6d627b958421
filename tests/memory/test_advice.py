"""What the dry run says of memory, and what a run refuses."""

import re
import shlex
from dataclasses import replace

import pytest
from transformers import LlamaConfig, Qwen3MoeConfig

import steadytune
from steadytune import UserError
from steadytune.cli import main
from steadytune.memory.plan import Machine
from steadytune.training import preflight, run
from tests.support.rows import write_rows

GROUPED = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
SHAPES = {
    "7b": LlamaConfig(),
    "8b": LlamaConfig(vocab_size=128256, intermediate_size=14336, **GROUPED),
    "70b": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **GROUPED
    ),
    "30b-a3b": Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
}


@pytest.fixture
def plan(tmp_path, chats, capsys):
    """All that a dry run prints for a folder that has only the model's config."""

    def run(shape, gpus, gigabytes, flags=""):
        SHAPES[shape].save_pretrained(tmp_path / shape)
        command = f"train --model_name_or_path {tmp_path / shape} --data_path {chats} --dry_run --use_cpu --bf16"
        command += "" if "--auto_fit" in flags else " --auto_fit False"
        command += f" --per_device_train_batch_size 1 --plan_gpus {gpus} --plan_gpu_memory {gigabytes} {flags}"
        assert main(shlex.split(command)) == 0
        return "".join(capsys.readouterr())

    return run


def suggestions(printed):
    return re.findall(r"With (--.*?) it needs", printed)


def test_planning_for_7b_suggests_flags_that_fit(config, tmp_path, capsys):
    SHAPES["7b"].save_pretrained(tmp_path / "7b")
    dry = replace(config, config_name=tmp_path / "7b", dry_run=True, bf16=True, plan_gpus=8, plan_gpu_memory=40)
    steadytune.train(replace(dry, save_strategy="steps", save_steps=1, max_steps=100_000))
    out, err = capsys.readouterr()
    assert "6,738,415,616 parameters" in out and "about 80.86 GB per checkpoint" in out and "of 39.5 GB usable" in out
    assert "will not fit a GPU of 40 GB" in err and suggestions(err) == ["--gradient_checkpointing --deepspeed zero3"]
    assert "disk" not in err, "the plan is for another machine"
    steadytune.train(replace(dry, gradient_checkpointing=True, deepspeed="zero3"))
    assert "should fit" in capsys.readouterr().out


def test_a_folder_with_only_a_config_can_be_planned_for_but_not_trained(plan, config, tmp_path):
    printed = plan("7b", 8, 80, "--deepspeed zero3")
    assert "6,738,415,616 parameters" in printed and "taken to have 2,048 tokens" in printed and "should fit" in printed
    with pytest.raises(UserError):
        steadytune.train(replace(config, model_name_or_path=tmp_path / "7b", dry_run=True))


def test_8b_on_24_gb_is_offered_lora_and_each_suggestion_fits(plan):
    offered = suggestions(plan("8b", 1, 24))
    assert offered == ["--gradient_checkpointing --deepspeed zero3_offload", "--use_lora --gradient_checkpointing"]
    assert all("should fit" in plan("8b", 1, 24, flags) for flags in offered)


def test_offload_is_suggested_with_its_host_memory(plan):
    printed = plan("70b", 8, 80, "--gradient_checkpointing")
    host = re.search(r"zero3_offload it needs about [\d.]+ GB, and ([\d,]+) GB of host memory per node", printed)
    # 22 bytes a parameter, and less than twice that by rounding.
    assert 22 * 69 < int(host[1].replace(",", "")) < 2 * 22 * 69
    assert suggestions(printed)[1] == "--use_lora --deepspeed zero3"


def test_a_qlora_run_is_not_told_to_use_qlora(plan):
    printed = plan("70b", 1, 24, "--q_lora --gradient_checkpointing")
    assert "will not fit a GPU of 24 GB. Use more memory" in printed and "_lora" not in printed


def test_qlora_is_suggested_without_the_sharding_that_it_refuses(plan):
    offered = suggestions(plan("8b", 1, 12, "--use_lora --gradient_checkpointing --fsdp full_shard"))
    assert offered[-1] == "--q_lora and no --fsdp"


@pytest.fixture
def on_a_gpu(config, tmp_path, monkeypatch):
    """A run of the 7B shape, which takes this machine for one with a GPU and gets as far as loading the weights."""

    def start(gigabytes, host=1e12, **flags):
        machine = Machine(device="cuda", name="a GPU", capacity=gigabytes * 2**30, host=host)
        monkeypatch.setattr(preflight, "find_machine", lambda *_: machine)
        monkeypatch.setattr(run._Run, "_load_model", lambda _: pytest.fail("the weights are loading"))
        steadytune.train(replace(config, config_name=tmp_path / "7b", bf16=True, check_disk_space=False, **flags))

    LlamaConfig(max_position_embeddings=131_072).save_pretrained(tmp_path / "7b")
    return start


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_run_that_cannot_fit_stops_before_the_weights_load(on_a_gpu, dry_run):
    with pytest.raises(UserError, match=r"will not fit a GPU of which 40 GB are free. With .*--use_lora"):
        on_a_gpu(40, dry_run=dry_run)
    with pytest.raises(UserError, match=r"will not fit this node's 100 GB of free host memory. With .*--use_lora"):
        on_a_gpu(40, host=100e9, deepspeed="zero3_offload", dry_run=dry_run)


@pytest.mark.parametrize(
    ("gigabytes", "flags", "replays"),
    [
        (80, {}, True),
        (13.8, {}, False),
        (80, {"cuda_graphs": False}, False),
        (80, {"activation_offloading": True}, False),
    ],
)
def test_without_auto_fit_graphs_need_room_to_spare(on_a_gpu, capsys, gigabytes, flags, replays):
    on_a_gpu(gigabytes, use_lora=True, dry_run=True, **flags)
    (path,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Path ")]
    assert ("CUDA graphs" in path) == replays


def test_a_run_that_misses_only_by_what_is_uncertain_is_tried(on_a_gpu, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 8000}])
    on_a_gpu(40, use_lora=True, data_path=rows, model_max_length=8000, dry_run=True)
    assert "may not fit a GPU" in capsys.readouterr().err
    on_a_gpu(40, host=165e9, deepspeed="zero3_offload", dry_run=True)  # Unpinned, its state takes 24 bytes a parameter.
    assert "may not fit this node's" in capsys.readouterr().err
    with pytest.raises(UserError, match="will not fit"):  # The weights alone take 12.6 GiB.
        on_a_gpu(12, use_lora=True, gradient_checkpointing=True, dry_run=True)


def test_where_the_host_is_too_small_for_a_row_the_length_that_it_holds_is_named(on_a_gpu, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * length} for length in (9, 100_000)])
    length = 20 * 10**9 // (32 * 4096 * 2)  # Each block's input, in bf16.
    message = rf"20 GB of free host memory.*Row 1 \(from 0, .*\) has 100,000.*--model_max_length {length} "
    with pytest.raises(UserError, match=message):
        on_a_gpu(32, host=20e9, data_path=rows, model_max_length=131_072, auto_fit=True, use_lora=True)


def test_a_limit_that_the_process_itself_is_past_is_refused(config):
    with pytest.raises(UserError, match=r"will not fit in --memory_limit 0.05"):
        steadytune.train(replace(config, memory_limit=0.05))


def test_auto_fit_is_expected_to_shard_and_to_use_the_room(plan):
    flags = "--auto_fit --gradient_checkpointing --gradient_accumulation_steps 8"
    roomy = plan("7b", 8, 80, flags)
    assert re.search("should fit.*expect FSDP2 on 8 ranks.*blocks recomputed: 0", roomy) and "DDP" not in roomy
    assert re.search("should fit.*expect FSDP2 on 8 ranks.*blocks recomputed: [1-9]", plan("7b", 8, 24, flags))
    assert "will not fit in --memory_limit 10" in plan("7b", 8, 80, f"{flags} --memory_limit 10")
    assert suggestions(plan("8b", 1, 24, "--auto_fit")) == ["--deepspeed zero3_offload", "--use_lora"]


def test_the_lean_optimizer_is_suggested_before_lora_and_never_chosen(plan):
    printed = plan("8b", 1, 80, "--auto_fit")
    assert "will not fit" in printed
    assert suggestions(printed) == ["--optim adamw_8bit", "--deepspeed zero3_offload", "--use_lora"]
    assert "--use_lora it needs about 18." in printed, "and not the whole card, which --auto_fit would fill"
    lean = plan("8b", 1, 80, "--auto_fit --optim adamw_8bit")
    assert "should fit" in lean and "host memory" not in lean
    assert suggestions(plan("7b", 1, 80, "--auto_fit --deepspeed zero3"))[0] == "--optim adamw_8bit and no --deepspeed"


def test_the_lean_optimizer_is_suggested_for_a_large_adapter_too(plan):
    assert suggestions(plan("7b", 1, 24, "--auto_fit --use_lora --lora_r 320"))[0] == "--optim adamw_8bit"


def test_a_mixture_of_30b_is_planned_on_24_gb_with_qlora(plan):
    printed = plan("30b-a3b", 1, 24, "--auto_fit --q_lora")
    assert re.search(r"Model +30,[5-9]", printed) and "should fit" in printed


@pytest.mark.parametrize(("gigabytes", "flags", "length"), [(80, "--use_lora", 128_000), (24, "--q_lora", 64_000)])
def test_long_rows_are_planned_on_one_card(plan, gigabytes, flags, length):
    assert "should fit" in plan("8b", 1, gigabytes, f"--auto_fit {flags} --model_max_length {length}")


def test_an_example_that_cannot_fit_is_refused_with_its_row(on_a_gpu, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * length} for length in (9, 9, 120_000, 9)])
    with pytest.raises(UserError, match=r"Row 2 .* has 120,000 tokens, and the longest that would fit has about \d\d,"):
        on_a_gpu(20, data_path=rows, model_max_length=131_072, auto_fit=True, use_lora=True)


def test_the_length_that_is_said_to_fit_does_and_a_longer_one_does_not(plan):
    def printed(length):
        return plan("8b", 1, 12, f"--auto_fit --q_lora --model_max_length {length}")

    length = int(re.search(r"has 131,072 tokens, .* --model_max_length (\d+)", printed(131_072))[1])
    assert "tiles; activations offloaded" in printed(length) and "will not fit" in printed(length + 1)
