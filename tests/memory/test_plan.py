"""The dry run and the real run choose from one estimate."""

import random
import re
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

import pytest
import torch.distributed as dist

import steadytune
from steadytune.checkpoint.format import read_manifest
from steadytune.memory import fitter, plan
from steadytune.memory.choice import Choice
from steadytune.memory.fitter import Prober, Reading, Saved
from steadytune.memory.gauge import HostGauge
from steadytune.training import preflight
from tests.support import oracle
from tests.support.checkpoints import SAVING
from tests.support.families import write_family
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, assert_follows, spread

MODELS = [
    ("llama2", {"num_hidden_layers": 6, "intermediate_size": 400}),
    ("mixtral", {"num_hidden_layers": 3, "intermediate_size": 200}),
    ("gpt_neox", {"num_hidden_layers": 5, "intermediate_size": 600}),
    ("alibi", {"num_hidden_layers": 4}),  # Each of its examples goes alone.
]


def _step_as_estimated(self, choice, packs, _):
    costs, readings = self.plan.costs, []
    kept = costs.blocks - choice.recomputed
    for tokens in (len(pack.input_ids) for pack in packs):
        inside = kept * (costs.block + (costs.input_token + costs.block_token) * tokens)
        readings.append(Reading(tokens, tokens + costs.overhead, Saved(before=tokens, inside=inside)))
    return costs.memory(choice), readings


def _leave_all_the_limit_to_the_model(patch):
    """Tiny models would be lost in the margin, and in the memory of the process itself."""
    find_machine = preflight.find_machine
    patch.setattr(preflight, "find_machine", lambda *arguments: replace(find_machine(*arguments), taken=0))
    patch.setattr(HostGauge, "peak", lambda _: 0)
    patch.setattr(Prober, "_step", _step_as_estimated)
    for module in (plan, fitter):
        patch.setattr(module, "usable", lambda _, capacity, settled=0: capacity)


def _dry_and_real(cases, ranks):
    """`share` places the limit between the least that the run can do with and the most that it can use."""
    if ranks > 1:
        dist.init_process_group("gloo")
    plans, outcomes, plan_memory = [], [], preflight.plan_memory
    with pytest.MonkeyPatch.context() as patch:
        _leave_all_the_limit_to_the_model(patch)
        patch.setattr(preflight, "plan_memory", lambda *given: plans.append(plan_memory(*given)) or plans[-1])
        for config, share in cases:
            steadytune.train(replace(config, dry_run=True, memory_limit=1000))
            roomy = plans[-1]
            least = plan_memory(config, roomy.asked, roomy.sizes, roomy.workload, replace(roomy.machine, capacity=0))
            config = replace(config, memory_limit=(least.need + 1 + share * (roomy.need - least.need)) / 1e9)
            with redirect_stdout(StringIO()) as printed:
                steadytune.train(replace(config, dry_run=True))
            outcomes.append((printed.getvalue(), steadytune.train(config)))
    return outcomes


@pytest.mark.parametrize(
    ("ranks", "count"),
    [(2, 4), *(pytest.param(ranks, 10, marks=pytest.mark.full) for ranks in (1, 2, 3))],
)
def test_a_run_whose_probes_return_the_estimate_does_what_the_dry_run_said(config, tmp_path, ranks, count):
    draw, cases = random.Random(ranks * count), []
    models = [write_family(tmp_path / family, family, **changes) for family, changes in MODELS]
    config = replace(config, auto_fit=True, max_steps=1, fused_kernels=False, **SAVING)
    for number in range(count):
        flags = {"model_name_or_path": draw.choice(models), "output_dir": tmp_path / f"out-{number}"}
        share = 0  # The first case is a full fine-tune under the lowest limit.
        if number:
            flags |= {name: draw.random() < 0.5 for name in ("bf16", "use_lora", "gradient_checkpointing")}
            flags |= ENGINES[draw.choice(["torch", *ENGINES]) if ranks > 1 else "torch"]
            share = draw.random() ** 2
        cases.append((spread(replace(config, **flags), ranks), share))
    outcomes = on_ranks(ranks, _dry_and_real, cases, ranks)[0] if ranks > 1 else _dry_and_real(cases, ranks)

    made = []
    for (run, _), (printed, _) in zip(cases, outcomes, strict=True):
        hardware = read_manifest(Path(run.output_dir, "checkpoint-1")).hardware
        made.append(f"{hardware['layout']}; {Choice(**hardware['auto_fit']['choice'])}")
        assert re.search(r"From --auto_fit, expect (.*)\.", printed)[1] == made[-1]
        assert re.search(r"^Model .*, (.*)", printed, re.MULTILINE)[1] == hardware["layout"]
    assert len(set(made)) > count / 2, "the limits bind"
    assert made[0].startswith("FSDP2" if ranks > 1 else "one process")
    assert_follows(
        outcomes[0][1], oracle.train(replace(config, model_name_or_path=cases[0][0].model_name_or_path)), config
    )


def test_an_engine_that_the_user_named_is_kept(config, tmp_path, capsys):
    write_family(tmp_path, "llama2", hidden_size=512, num_hidden_layers=4).joinpath("model.safetensors").unlink()
    config = replace(config, model_name_or_path=tmp_path, dry_run=True, plan_gpus=8, memory_limit=1.05)
    steadytune.train(config)
    assert "fp32, FSDP2 on 8 ranks" in capsys.readouterr().out
    steadytune.train(replace(config, fsdp="no_shard"))
    assert "fp32, DDP on 8 ranks" in capsys.readouterr().out
