"""steadytune goes on from another trainer's checkpoint as torch's AdamW would from that trainer's live state.

The data is one global batch, so that every update sees all of it and the data order plays no part.
"""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

import steadytune
from steadytune.checkpoint.format import SavedState, read_manifest
from tests.support.foreign.cases import LORA
from tests.support.foreign.stock_models import snapshot, with_lora
from tests.support.foreign.text_runs import FSDP, ZERO2, ZERO3, stock_loss, train_each, write_texts
from tests.support.foreign.writers import ACCUMULATION, BATCH, LEARNING_RATE, MOMENTS
from tests.support.ranks import on_ranks

SAVED, LAST, GLOBAL_BATCH = 3, 6, 2 * BATCH * ACCUMULATION
WITH_LORA = {"lora_r": LORA["r"], "lora_alpha": LORA["lora_alpha"], "lora_target_modules": LORA["target_modules"]}
# These checkpoints record no batch size. The other runs get too small a one, which the checkpoint's must override.
OWN_BATCH = {"per_device_train_batch_size": GLOBAL_BATCH}


@dataclass(frozen=True)
class Route:
    source: str
    ranks: int
    flags: dict
    in_output_dir: bool = False
    moments_lost: bool = False
    full: bool = False


ROUTES = {
    "zero2 to one process": Route("zero2", 1, {}, in_output_dir=True),
    "accelerate's zero3 to one process": Route("accelerate-zero3", 1, {}, in_output_dir=True),
    "fsdp to one process": Route("fsdp", 1, OWN_BATCH, full=True),
    "zero3 with lora to one process": Route("zero3-lora", 1, WITH_LORA),
    "adafactor to one process": Route("adafactor", 1, {}, moments_lost=True),
    "ddp to zero3": Route("ddp-tied", 3, ZERO3),
    "zero2 to fsdp": Route("zero2", 3, FSDP),
    "zero3 to zero2": Route("zero3", 3, ZERO2, in_output_dir=True),
    "accelerate's zero2 to ddp": Route("accelerate-zero2", 3, {}, full=True),
    "weights alone to zero3": Route("model-only", 3, ZERO3, in_output_dir=True, moments_lost=True, full=True),
}
NAMES = [pytest.param(name, marks=[pytest.mark.full] if route.full else []) for name, route in ROUTES.items()]


@dataclass(frozen=True)
class Resumed:
    folder: Path
    files_before: dict
    out: Path
    rows: list
    log: list
    printed: str


@pytest.fixture(scope="module")
def resumed(written, tmp_path_factory, pytestconfig):
    data, rows = write_texts(tmp_path_factory.mktemp("texts"), GLOBAL_BATCH)
    shared = {"max_steps": LAST, "learning_rate": LEARNING_RATE, "save_steps": 1, "save_total_limit": 1, **data}
    runs, places, results = {1: {}, 3: {}}, {}, {}
    for name, route in ROUTES.items():
        if route.full and not pytestconfig.getoption("--full"):
            continue
        source, out = written(route.source), tmp_path_factory.mktemp("out")
        folder = source.copy_to(out) if route.in_output_dir else source.folder
        places[name] = folder, snapshot(folder), out
        runs[route.ranks][name] = {
            "model_name_or_path": source.model_dir,
            "output_dir": out,
            "resume_from_checkpoint": None if route.in_output_dir and not route.moments_lost else folder,
            "per_device_train_batch_size": 1,
            **shared,
            **route.flags,
        }
    for ranks, flags in runs.items():
        results |= on_ranks(ranks, train_each, flags)[0]
    return {name: Resumed(*places[name], rows, *results[name]) for name in places}


def go_on_with_torch(source, rows, rates, with_moments):
    """The losses, and the state after the last update."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source.model_dir)
    if lora := source.case.options.get("lora"):
        model = with_lora(model, **lora)
    parameters = {name: model.get_parameter(name) for name in source.state["weight"]}
    optimizer = torch.optim.AdamW(parameters.values(), weight_decay=0)
    for name, parameter in parameters.items():
        parameter.data.copy_(source.state["weight"][name])
        if with_moments:
            moments = {kind: source.state[kind][name].clone() for kind in MOMENTS}
            optimizer.state[parameter] = {"step": torch.tensor(float(SAVED)), **moments}
    losses = []
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = stock_loss(model, rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: {"weight": each.detach(), **optimizer.state[each]} for name, each in parameters.items()}


@pytest.mark.parametrize("name", NAMES)
def test_the_run_goes_on_with_the_same_weights_moments_and_schedule(written, resumed, name):
    route, run = ROUTES[name], resumed[name]
    source = written(route.source)
    rates = [LEARNING_RATE * (LAST - step) / LAST for step in range(SAVED, LAST)]
    if route.moments_lost:
        rates = [rate * done / 10 for done, rate in enumerate(rates, start=1)]
    losses, state = go_on_with_torch(source, run.rows, rates, with_moments=not route.moments_lost)

    new = [entry for entry in run.log if entry["step"] > SAVED]
    assert [entry["learning_rate"] for entry in new] == pytest.approx(rates)
    assert [entry["loss"] for entry in new] == pytest.approx(losses, abs=1e-5)
    folder = run.out / f"checkpoint-{LAST}"
    manifest = read_manifest(folder)
    assert manifest.adam_step == (LAST - SAVED if route.moments_lost else LAST)
    saved = SavedState(folder, manifest)
    assert saved.shapes.keys() == state.keys()
    for key, expected in state.items():
        for kind in ("weight", *MOMENTS):
            # A weight is measured by how far it moved, which is far less than its size.
            size = (expected[kind] - (source.state[kind][key] if kind == "weight" else 0)).norm()
            error = (saved.read(kind, key, 0, expected[kind].numel()) - expected[kind].flatten()).norm()
            assert error < (2e-3 if kind == "weight" else 1e-4) * size, (kind, key)


@pytest.mark.parametrize("name", NAMES)
def test_the_import_is_announced_and_its_files_are_left_alone(resumed, name):
    route, run = ROUTES[name], resumed[name]
    assert snapshot(run.folder) == run.files_before
    assert f"Importing {run.folder}" in run.printed
    assert "data order" in run.printed
    assert ("moments cannot be recovered" in run.printed) == route.moments_lost


def test_trainers_log_is_continued(resumed):
    assert [entry["step"] for entry in resumed["zero3 to zero2"].log] == list(range(1, LAST + 1))


@pytest.mark.parametrize(
    ("case", "examples", "loss"),
    [("zero2", 2 * GLOBAL_BATCH, "some examples come twice"), ("adafactor", GLOBAL_BATCH, "cannot be recovered")],
)
def test_an_import_that_loses_something_happens_only_when_asked(written, tmp_path_factory, case, examples, loss):
    source, out = written(case), tmp_path_factory.mktemp("out")
    folder, (data, _) = source.copy_to(out), write_texts(tmp_path_factory.mktemp("texts"), examples)
    flags = {"model_name_or_path": source.model_dir, "output_dir": out, "max_steps": LAST, "dry_run": True, **data}
    with pytest.raises(steadytune.UserError, match=f"{loss}.*--resume_from_checkpoint {folder}"):
        steadytune.train(steadytune.Config(**flags))
    steadytune.train(steadytune.Config(**flags, resume_from_checkpoint=folder))


def test_an_imported_run_can_export_its_best(written, tmp_path):
    """At this rate every update does harm, so the imported weights would be the best."""
    source, (data, _) = written("zero2"), write_texts(tmp_path, GLOBAL_BATCH)
    flags = {"eval_data_path": data["data_path"], "eval_steps": 1, "load_best_model_at_end": True, **data}
    flags |= {"resume_from_checkpoint": source.folder, "max_steps": SAVED + 1, "learning_rate": 10.0, "use_cpu": True}
    steadytune.train(steadytune.Config(model_name_or_path=source.model_dir, output_dir=tmp_path / "out", **flags))
    assert (tmp_path / "out" / "model.safetensors").exists()
