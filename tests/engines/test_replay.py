"""All of a replay but the recording itself, which tests/engines/test_gpu.py has."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import steadytune
from steadytune.data.batching.pack import make_pack, padded, rounded_length
from steadytune.data.examples import Example
from steadytune.engines import cuda_graphs
from steadytune.engines.cuda_graphs import packs_of_one_shape
from steadytune.memory import plan
from steadytune.memory.choice import Choice
from steadytune.model.objective import ForwardMode, Objective
from tests.support import oracle, replaying
from tests.support.checkpoints import SAVING, stopped_at, whole_state
from tests.support.examples import random_examples
from tests.support.families import PACKED, family_run
from tests.support.fitting import ROOMY, choosing, out_of_memory
from tests.support.probes import stock_lora
from tests.support.ranks import on_ranks
from tests.support.replaying import LARGEST, dense_attention
from tests.support.runs import ENGINES, assert_follows, column, spread, tiny_model


@pytest.fixture
def traces(monkeypatch):
    return replaying.replay_on_cpu(monkeypatch)


@pytest.fixture
def config(config):
    return replace(config, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=4)


def path_of(printed):
    (line,) = [line for line in printed.splitlines() if line.startswith("Path ")]
    return line


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_padded_pack_gives_the_same_loss_and_gradients(seed, share):
    draw, model = np.random.default_rng(seed), tiny_model("mistral", sliding_window=11)
    examples = sorted(random_examples(draw, 1 + 7 * seed, vocabulary=500), key=lambda each: each.input_ids.tolist())
    pack = make_pack(examples, share)
    ours = Objective(model, ForwardMode(packed=True, kernel=dense_attention))(padded(pack, 0.25))
    expected = (
        0.25 * sum(pack.supervised) * oracle.mean_loss(tiny := tiny_model("mistral", sliding_window=11), examples)
    )
    torch.testing.assert_close(ours, expected)
    found = [torch.autograd.grad(loss, list(own.parameters())) for loss, own in [(ours, model), (expected, tiny)]]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_pack_with_more_targets_than_tokens_keeps_them_all():
    """Twenty answers fork from one prompt, whose last position must predict each one's first token."""
    rows = [np.array([1, 2, 3, 4, 10 + number, 5, 6, 7, 8, 9, 10]) for number in range(20)]
    pack = make_pack([Example(0, row, row) for row in rows], share=True)
    assert len(pack.input_ids) < 128 < len(pack.targets)
    assert padded(pack, 1.0).counts.sum() == sum(pack.supervised) == 200


def test_lengths_are_few_and_waste_little():
    lengths = np.arange(1, 40_000)
    rounded = np.array([rounded_length(int(length)) for length in lengths])
    assert (lengths <= rounded).all() and (rounded <= np.maximum(lengths + 127, 1.125 * lengths)).all()
    assert len({each for each in rounded if 16_384 < each <= 32_768}) == 8
    assert all(rounded_length(int(each)) == each for each in set(rounded))


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("size", [128, 1152, 2816, 8192])
@pytest.mark.parametrize("longest", [3, 9, 96, 700, 100_000])
def test_the_checks_packs_differ_and_have_the_largest_shape(size, longest, share):
    packs = packs_of_one_shape(size, longest, 300, share)
    first, second = (padded(pack, 1.0) for pack in packs)
    assert cuda_graphs._shapes(first) == cuda_graphs._shapes(second) and len(first.input_ids) == size
    assert (first.key_index is not None) == share
    assert not any(
        torch.equal(first.tensors()[name], second.tensors()[name]) for name in ("input_ids", "query_offsets")
    )
    assert first.position_ids.max() < max(longest, 16)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama3", {}),
        ("qwen3_moe", {"use_lora": True}),
        pytest.param("qwen3_moe", {"use_lora": True, "gradient_checkpointing": True}, marks=pytest.mark.full),
        pytest.param("llama3", {"use_lora": True, "share_prefixes": False}, marks=pytest.mark.full),
        pytest.param("llama3", {"fp16": True}, marks=pytest.mark.full),
        pytest.param("qwen2", {"bf16": True, "optim": "lean", "tiled_mlp": True}, marks=pytest.mark.full),
        pytest.param("gpt2", {}, marks=pytest.mark.full),
    ],
)
def test_a_step_that_is_traced_once_gives_other_packs_their_own_results(
    config, tmp_path, capsys, traces, family, flags
):
    run = family_run(config, tmp_path, *PACKED[family], **flags)
    history = steadytune.train(run)
    assert "CUDA graphs" in path_of(capsys.readouterr().out)
    assert traces.replayed > traces.recorded > 1
    replayed = traces.replayed
    plain = steadytune.train(replace(run, output_dir=tmp_path / "plain", cuda_graphs=False))
    assert "CUDA graphs" not in path_of(capsys.readouterr().out) and traces.replayed == replayed
    for key in ("loss", "grad_norm"):
        assert column(history, key) == pytest.approx(column(plain, key), rel=1e-5 if run.precision == "fp32" else 0.02)
    if not run.lora:
        assert_follows(history, oracle.train(run), run)


def test_a_resume_is_bit_exact_and_keeps_the_recorded_choice(config, tmp_path, monkeypatch, traces):
    config = replace(config, share_prefixes=False, **SAVING)
    steadytune.train(config)
    monkeypatch.setattr(plan, "_graph_size_without_fit", lambda _: 0)  # As if less memory were free now.
    resumed, replayed = stopped_at(config, 1, tmp_path / "resumed"), traces.replayed
    steadytune.train(resumed)
    assert traces.replayed > replayed + 1
    states = [whole_state(Path(run.output_dir, "checkpoint-4")) for run in (config, resumed)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_pack_past_the_chosen_size_is_neither_padded_nor_replayed(config, monkeypatch, traces):
    forward, sizes = Objective.forward, {False: [], True: []}
    monkeypatch.setattr(plan, "_graph_size_without_fit", lambda _: 128)

    def noting(objective, pack, *others):
        if objective.training:
            sizes[pack.padded].append(len(pack.input_ids))
        return forward(objective, pack, *others)

    monkeypatch.setattr(Objective, "forward", noting)
    assert_follows(steadytune.train(config), oracle.train(config), config)
    assert set(sizes[True]) == {128} and min(sizes[False]) >= 128


def _train_replaying(configs):
    dist.init_process_group("gloo")
    results = []
    for config in configs:
        with pytest.MonkeyPatch.context() as patch:
            traces = replaying.replay_on_cpu(patch)
            results.append((steadytune.train(config), traces.replayed))
    return results


def test_ddp_replays_with_lora_and_nothing_else_does_on_several_ranks(config, tmp_path):
    config = replace(config, per_device_train_batch_size=1, gradient_accumulation_steps=6)
    flags = [{"use_lora": True}, {}, {"use_lora": True, **ENGINES["fsdp"]}]
    runs = [replace(config, output_dir=tmp_path / str(number), **own) for number, own in enumerate(flags)]
    results = on_ranks(2, _train_replaying, [spread(run, 2) for run in runs])[0]
    assert [replayed > 1 for _, replayed in results] == [True, False, False]
    assert_follows(results[0][0], oracle.train(runs[0], stock_lora(config)), config)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        (PACKED["llama3"], {"neftune_noise_alpha": 5.0}),
        (PACKED["mixtral_aux"], {}),
        (PACKED["gpt_oss"], {}),  # This kernel takes no sinks, so a layer runs an example at a time.
        (("lfm2", {"layer_types": ["conv", "full_attention"]}), {}),
        (("bloom", {}), {}),
    ],
    ids=["NEFTune", "balancing loss", "attention by example", "recurrent", "unpacked"],
)
def test_a_path_that_reads_a_packs_lists_is_never_recorded(config, tmp_path, capsys, traces, family, flags):
    steadytune.train(replace(family_run(config, tmp_path, *family, **flags), max_steps=1))
    assert "CUDA graphs" not in path_of(capsys.readouterr().out) and not traces.recorded


def waiting(query, key, value, pack, options):
    return dense_attention(query, key, value, pack, options) * (pack.counts.sum().item() > -1)


def miscounting(query, key, value, pack, options):
    return dense_attention(query, key, value, pack, options) * (torch.nan if pack.padded else 1)


def keeping_a_python_value(query, key, value, pack, options):
    offsets = torch.tensor([0, *np.cumsum(pack.query_lengths)]) if not pack.padded else pack.query_offsets
    kept = torch.tensor(list(offsets.numpy()), dtype=torch.int32)
    return dense_attention(query, key, value, replace(pack, query_offsets=kept, key_offsets=kept), options)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (waiting, "called a synchronizing CUDA operation"),
        (keeping_a_python_value, "of a replay"),
        (miscounting, "in the loss of a padded pack"),
    ],
)
def test_a_failed_check_leaves_the_run_plain_and_right(config, monkeypatch, capsys, traces, kernel, reason):
    monkeypatch.setattr(replaying.forward, "choose_kernel", lambda *_: kernel)
    config = replace(config, share_prefixes=False, **SAVING)
    history = steadytune.train(config)
    printed = capsys.readouterr().out
    (line,) = [line for line in printed.splitlines() if line.startswith("Not using CUDA graphs")]
    assert reason in line and "CUDA graphs" not in path_of(printed) and traces.replayed <= 1
    assert_follows(history, oracle.train(config), config)
    assert '"replayed": 0' in Path(config.output_dir, "checkpoint-4", "manifest.json").read_text()


@pytest.mark.full
@pytest.mark.parametrize("cause", ["no memory", "too many shapes"])
def test_a_shape_that_is_not_recorded_runs_plainly_to_the_same_bits(
    config, tmp_path, monkeypatch, capsys, traces, cause
):
    history, record = steadytune.train(config), traces.record
    traces.recorded = 0

    def only_once(*given):
        if traces.recorded:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return record(*given)

    if cause == "no memory":
        monkeypatch.setattr(traces, "record", only_once)
    else:
        monkeypatch.setattr(cuda_graphs, "_MOST_GRAPHS", 1)
    without = steadytune.train(replace(config, output_dir=tmp_path / "without"))
    assert traces.recorded == 1 and column(without) == column(history)
    assert capsys.readouterr().err.count("CUDA graphs are off from here on") == (cause == "no memory")


def test_running_out_of_memory_frees_the_graphs_first(config, capsys, traces):
    config = replace(config, memory_limit=ROOMY, **SAVING)
    with choosing(Choice(200, 0, replayed=LARGEST)), out_of_memory("forward", step=0):
        history = steadytune.train(config)
    printed = capsys.readouterr()
    assert "CUDA graphs" in path_of(printed.out)
    assert "redone with less: micro-batches of up to 200 tokens; blocks recomputed: 0.\n" in printed.err
    assert_follows(history, oracle.train(config), config)


def test_auto_fit_chooses_again_when_the_graphs_fail_their_check(config, monkeypatch, capsys, traces):
    monkeypatch.setattr(replaying.forward, "choose_kernel", lambda *_: waiting)
    with choosing(Choice(64, 0, replayed=LARGEST)):
        history = steadytune.train(replace(config, memory_limit=ROOMY))
    before, after = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Auto fit")]
    assert "up to 64 tokens" in before and "up to 64 tokens" not in after and "CUDA graphs" not in after
    assert_follows(history, oracle.train(config), config)
