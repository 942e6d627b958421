"""The commands that users arrive with, through the real launchers and scripts."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from steadytune.cli import train_command
from tests.support import oracle
from tests.support.commands import FASTCHAT, environment, paths, shell, torchrun
from tests.support.ranks import free_port, on_ranks
from tests.support.runs import ROOT, arguments, column, saved_history, spread, tiny_model, write_chats, write_model
from tests.support.tokenizers import write_llama_tokenizer

FASTCHAT_LORA = """--lora_r 8 --lora_alpha 16 --lora_dropout 0.05 --num_train_epochs 3 --fp16 True
    --per_device_train_batch_size 2 --per_device_eval_batch_size 2 --gradient_accumulation_steps 1
    --evaluation_strategy steps --eval_steps 1500 --logging_strategy steps --logging_steps 1 --save_strategy steps
    --save_steps 1200 --save_total_limit 10 --learning_rate 1e-2 --weight_decay 0. --warmup_ratio 0.03
    --lr_scheduler_type cosine --tf32 True --model_max_length 2048 --q_lora False --gradient_checkpointing True
    --flash_attn False --lora_target_modules q_proj v_proj --lora_bias none"""
SELFRAG = """--use_flash_attn --use_slow_tokenizer --max_seq_length 2048 --preprocessing_num_workers 16
    --per_device_train_batch_size 1 --gradient_accumulation_steps 32 --learning_rate 2e-5 --lr_scheduler_type linear
    --warmup_ratio 0.03 --weight_decay 0. --num_train_epochs 3 --with_tracking --report_to tensorboard
    --logging_steps 1 --use_special_tokens"""
AUTO_BATCH = dict.fromkeys(
    ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"), "auto"
)
SELFRAG_FILE = AUTO_BATCH | {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
        "stage3_gather_16bit_weights_on_model_save": False,
    },
    "steps_per_print": 1e5,
}
ALPACA_FILE = AUTO_BATCH | {
    "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "contiguous_gradients": True},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
    },
}


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    folder = write_llama_tokenizer(tmp_path_factory.mktemp("llama2"))
    tiny_model(vocab_size=32000, max_position_embeddings=4096, bos_token_id=1, eos_token_id=2).half().save_pretrained(
        folder
    )
    return folder


def _commands(argvs):
    dist.init_process_group("gloo")
    return [train_command(argv, flash_attn=True, gradient_checkpointing=True, auto_fit=True) for argv in argvs]


def test_fastchats_command_trains_on_any_number_of_conversations(tmp_path):
    model, counts = write_model(tmp_path / "model", max_position_embeddings=2048), (1, 45, 120, 121)
    argvs = [
        paths(model, write_chats(tmp_path / f"{count}.jsonl", count), tmp_path / str(count)) + shlex.split(FASTCHAT)
        for count in counts
    ]
    assert on_ranks(4, _commands, argvs) == [[0] * 4] * 4
    before = load_file(model / "model.safetensors")["lm_head.weight"]
    for count in counts:
        history = saved_history(tmp_path / str(count))
        assert len(history) == 3 and min(column(history, "learning_rate")) > 0
        assert not torch.equal(load_file(tmp_path / str(count) / "model.safetensors")["lm_head.weight"], before)


def test_selfrags_command_under_accelerate_exports_32016_rows(llama2, tmp_path):
    (tmp_path / "stage3.conf").write_text(json.dumps(SELFRAG_FILE))
    launch = f"""accelerate launch --mixed_precision bf16 --num_machines 1 --num_processes 2 --use_deepspeed
        --main_process_ip 127.0.0.1 --main_process_port {free_port()} --deepspeed_config_file {tmp_path}/stage3.conf
        train.py --model_name_or_path {llama2} --tokenizer_name {llama2} --train_file data/selfrag.jsonl
        --output_dir {tmp_path}/out {SELFRAG}"""
    printed = shell(*shlex.split(launch))
    for said in ("bf16, ZeRO-3 on 2 ranks", "from 32000 rows to 32016", "lowered from 32 to 4", "FlashAttention needs"):
        assert printed.count(said) == 1, printed
    model, tokenizer = (loader.from_pretrained(tmp_path / "out") for loader in (AutoModelForCausalLM, AutoTokenizer))
    sizes = {len(tokenizer), model.config.vocab_size, len(model.lm_head.weight), len(model.model.embed_tokens.weight)}
    assert sizes == {32016} and model.dtype == torch.float16
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt.endswith("### Instruction:\nHi\n\n### Response:\n")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 2
    assert list((tmp_path / "out" / "runs").glob("events.out.tfevents.*"))


def test_a_padded_vocabulary_keeps_its_size_under_zero3(tmp_path):
    model = write_model(tmp_path / "model", vocab_size=640)
    argv = [*paths(model, ROOT / "data" / "selfrag.jsonl", tmp_path / "out"), "--deepspeed", json.dumps(SELFRAG_FILE)]
    assert on_ranks(2, _commands, [argv + shlex.split(SELFRAG)]) == [[0], [0]]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 619
    assert len(AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight) == 640


@pytest.mark.full
def test_fastchats_lora_command_under_the_deepspeed_launcher(llama, chats, tmp_path):
    (tmp_path / "zero2.json").write_text(json.dumps(ALPACA_FILE))
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    launch = [
        "deepspeed",
        "--hostfile",
        tmp_path / "hosts",
        "--no_ssh_check",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]
    flags = [
        *paths(llama, chats, tmp_path / "out"),
        "--deepspeed",
        tmp_path / "zero2.json",
        *shlex.split(FASTCHAT_LORA),
    ]
    printed = shell(*launch, "train.py", *flags)
    assert "ZeRO-2 with offload on 2 ranks" in printed and "nothing to evaluate on" in printed
    losses = column(saved_history(tmp_path / "out"))
    assert len(losses) == 15 and sum(losses[-5:]) < sum(losses[:5]) - 0.1
    assert {key.split(".")[-3] for key in load_file(tmp_path / "out" / "adapter_model.safetensors")} == {
        "q_proj",
        "v_proj",
    }


@pytest.mark.full
def test_two_nodes_save_and_one_resumes(config, tmp_path):
    config = replace(config, deepspeed="ds_configs/zero3.json", save_strategy="steps", save_steps=4)
    rendezvous = ["--nnodes", "2", "--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    agents = [
        subprocess.Popen(
            ["torchrun", *rendezvous, "--node_rank", node, "train_mem.py", *arguments(spread(config, 2))],
            cwd=ROOT,
            env=environment(),
        )
        for node in "01"
    ]
    assert [agent.wait(600) for agent in agents] == [0, 0]
    shutil.copytree(tmp_path / "out" / "checkpoint-4", tmp_path / "next" / "checkpoint-4")
    printed = shell(*torchrun(1), "train_mem.py", *arguments(replace(config, output_dir=tmp_path / "next")))
    assert "from ZeRO-3 on 2 ranks to ZeRO-3 on 1 rank" in printed
    assert column(saved_history(tmp_path / "next")) == pytest.approx(oracle.train(config).losses, abs=1e-4)


@pytest.mark.full
def test_8_ranks_under_torchrun(llama, tmp_path):
    printed = shell(*torchrun(8), "train_mem.py", *paths(llama, "data/identity.json", tmp_path), *shlex.split(FASTCHAT))
    assert "FSDP2 on 8 ranks" in printed and len(saved_history(tmp_path)) == 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("finetune_7b", "ZeRO-3 on 2 ranks"),
        ("finetune_selfrag_7b", "to 32016"),
        ("finetune_lora_7b", "DDP on 2 ranks"),
        ("finetune_qlora_7b", "DDP on 2 ranks"),
        ("finetune_internlm2_7b", "> Who are you?"),
    ],
)
def test_recipe_trains(llama2, tmp_path, script, said):
    printed = shell(
        "bash", ROOT / "scripts" / f"{script}.sh", "--max_steps", 2, cwd=tmp_path, MODEL=llama2, OUT="out", NUM_GPUS=2
    )
    assert said in printed and len(saved_history(tmp_path / "out")) == 2


@pytest.mark.parametrize("source", ["wheel", *(pytest.param(name, marks=pytest.mark.full) for name in ("copy", "git"))])
def test_it_trains_outside_the_checkout(config, tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    # As `cp -r` does, this would copy a link and not what it points to.
    shutil.copytree(
        ROOT / "steadytune", project / "steadytune", symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ["train_mem.py"] if source == "copy" else ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, project)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    command = [site / "bin" / "steadytune", "train"]
    if source == "copy":
        site, command = project, [sys.executable, project / "train_mem.py"]
    elif source == "wheel":
        shell(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, project, cwd=tmp_path)
        shell(*install, *tmp_path.glob("*.whl"), cwd=tmp_path)
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy"],
        ):
            shell("git", *words, cwd=project)
        shell(*install, f"git+file://{project}", cwd=tmp_path)
    place = {"cwd": tmp_path, "PYTHONPATH": site}
    assert str(site) in shell(sys.executable, "-c", "import steadytune; print(steadytune.__file__)", **place)
    assert "ZeRO-3 on 1 rank" in shell(*command, *arguments(config), "--deepspeed", "zero3", **place)
    templates = [{file.name for file in (root / "steadytune").rglob("*.jinja")} for root in (ROOT, site)]
    assert templates[0] == templates[1]
    assert column(saved_history(config.output_dir)) == pytest.approx(oracle.train(config).losses, abs=1e-4)


@pytest.mark.full(keep_first=False)
def test_the_ray_example_gives_torchruns_curve(tmp_path):
    model, data = write_model(tmp_path / "neox", "gpt_neox"), tmp_path / "texts.jsonl"
    data.write_text(
        "".join(json.dumps({"text": "I am Steady. " * (1 + row % 7) + str(row)}) + "\n" for row in range(22))
    )
    start = "import ray, runpy; ray.init('local', num_cpus=3, include_dashboard=False, _node_ip_address='127.0.0.1');"
    example = [sys.executable, "-c", start + "runpy.run_path('scripts/ray_train.py', run_name='__main__')"]
    options = ["--cpu", "--workers", 2, "--model", model, "--data", data, "--out", tmp_path / "ray"]
    printed = shell(*example, *options, PYTHONPATH=ROOT, RAY_USAGE_STATS_ENABLED=0, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0)
    assert "FSDP2 on 2 ranks" in printed
    flags = (
        "--fsdp full_shard --per_device_train_batch_size 2 --num_train_epochs 1 --learning_rate 2e-5 --logging_steps 1"
    )
    shell(*torchrun(2), "train_mem.py", *paths(model, data, tmp_path / "torchrun"), *flags.split())
    curves = [column(saved_history(tmp_path / name)) for name in ("ray", "torchrun")]
    assert len(curves[0]) == 6 and curves[0] == pytest.approx(curves[1], abs=1e-6)
