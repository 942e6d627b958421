"""A run whose data gives other examples by today's rules stops once, and then goes on with them."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune import UserError
from steadytune.checkpoint.files import describe
from steadytune.checkpoint.format import read_manifest
from steadytune.checkpoint.run_state import RunState
from steadytune.cli import main
from steadytune.cli.flags import parse_flags
from steadytune.data.batching.plan import step_examples
from steadytune.model.build import data_identity
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.checkpoints import SAVING, on, stopped_at
from tests.support.released import cases, files_of, train, unbroken_losses
from tests.support.runs import ROOT, column, saved_history, small_run, train_each, write_chats

MIXED, QUERIES, END_TAG = "runs-21a9e03/mixed-rows", "runs-d480c74/queries-full", "runs-21a9e03-readings/end-tag"


class Killed(BaseException):
    """Like a kill, it passes the code that leaves a log after an error."""


def advice(message):
    """The flag that a stop tells the user to add."""
    assert "the labels were corrected" in message
    return shlex.split(re.search(r"add (--resume_from_checkpoint .+?) to the command", message)[1])


def stop(run, capsys, *flags):
    capsys.readouterr()
    assert train(run, *flags) == 2
    return capsys.readouterr().err.partition("Error: ")[2]


def killed_after(step, run, *flags):
    def take(stepper, index, batch, take=Stepper.train_step):
        if index == step:
            raise Killed
        return take(stepper, index, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Stepper, "train_step", take)
        train(run, *flags)


def command(run, **changes):
    return replace(parse_flags([f"{run}.yaml"], {}, {})[0], **changes)


def stock_loss(checkpoint, config, position):
    """The loss of the checkpoint's weights on the batch at `position` in the order of today's examples."""
    base = ["--base", "llama"] if config.lora else []
    assert main(["checkpoint", "export", str(checkpoint), "stock", *base]) == 0
    examples = oracle.examples_of(config).train
    batch = [examples[index] for index in step_examples(len(examples), 4, config.seed, position, examples.groups)]
    return pytest.approx(oracle.mean_loss(AutoModelForCausalLM.from_pretrained("stock"), batch).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("run", "step", "position"),
    [
        (MIXED, 4, 3),  # One epoch had 4 updates, and has 3 without test.jsonl.
        ("runs-d480c74/queries-lora-killed", 2, 2),
        pytest.param("runs-d480c74/queries-full-killed", 2, 2, marks=pytest.mark.full),
        pytest.param("runs-d480c74/queries-lora", 4, 4, marks=pytest.mark.full),
        pytest.param(QUERIES, 4, 4, marks=pytest.mark.full),
    ],
    indirect=["run"],
)
def test_a_run_stops_once_and_goes_on_with_todays_labels(run, step, position, capsys):
    longer, before = ["--max_steps", 6], files_of(run)
    message = stop(run, capsys, *longer)
    assert message == stop(run, capsys, *longer, "--dry_run") and files_of(run) == before
    assert "does not show which" in message

    assert train(run, *longer, *advice(message)) == 0
    losses = column(saved_history(run))
    assert len(losses) == 6 and losses[:step] == unbroken_losses(run, step)
    assert losses[step] == stock_loss(run / f"checkpoint-{step}", command(run, model_max_length=256), position)
    after = files_of(run)
    assert all(after[path] == before[path] for path in before if path.parent.name.startswith("checkpoint-"))
    assert not list(run.rglob("moved-aside*"))

    capsys.readouterr()
    assert train(run, *longer) == train(run, *longer, *advice(message)) == 0
    assert capsys.readouterr().out.count("already finished") == 2


@pytest.mark.parametrize(
    "run", cases(MIXED, "runs-d480c74/queries-full-killed", "runs-d480c74/queries-lora", default=[MIXED]), indirect=True
)
def test_after_a_kill_either_command_goes_on(run, capsys):
    first = ["--max_steps", 9, "--background_save", False]
    second = [*first, *advice(stop(run, capsys, *first))]
    step = read_manifest(Path(second[-1])).step
    assert train(run, *second, "--output_dir", "unbroken") == 0

    killed_after(step + 1, run, *second)  # Before it has saved anything.
    killed_after(step + 3, run, *first)
    capsys.readouterr()
    assert train(run, *second) == 0
    out, err = capsys.readouterr()
    assert f"at step {step + 2} of 9" in out and "corrected" not in err
    assert column(saved_history(run)) == column(saved_history("unbroken"))
    assert not [*run.glob("*.superseded*"), *run.rglob("moved-aside*")]


@pytest.mark.parametrize("run", [MIXED], indirect=True)
def test_the_epochs_go_on_from_where_they_were_and_the_max_length_stays(run, capsys):
    """Step 2 is half an epoch of 4 updates. Today's has 3, of which 1 counts as done, so 2 epochs need 5 more."""
    shutil.copytree(run / "checkpoint-2", "stopped/checkpoint-2")
    flags = ["--output_dir", "stopped", "--num_train_epochs", 2, "--save_strategy", "epoch"]
    message = stop(run, capsys, *flags)
    assert "ends at step 7" in message and "some examples may come twice" in message
    assert train(run, *flags, *advice(message)) == 0
    assert column(saved_history("stopped"), "epoch") == pytest.approx([1 / 4, 2 / 4, 2 / 3, 1, 4 / 3, 5 / 3, 2])
    assert sorted(path.name[-1] for path in Path("stopped").glob("checkpoint-*")) == ["2", "4", "7"]
    assert read_manifest(Path("stopped/checkpoint-7")).position == {"epoch": 2, "examples_seen": 0}

    out, err = capsys.readouterr()
    assert "10 read, 0 dropped, 1 truncated" in out and "keeps the max length" in out and "limit 256" in out
    assert "nothing is cut" not in out + err
    assert train(run, *flags) == 0 and "already finished" in capsys.readouterr().out


@pytest.mark.parametrize("run", cases(END_TAG, f"{END_TAG}-lora", default=[END_TAG]), indirect=True)
def test_an_end_tag_that_was_characters_becomes_a_token_and_starts_beside_eos(run, capsys):
    """It lands on a spare row of the embedding, whose value in the checkpoint means nothing."""
    flags = ["--max_steps", 5, "--learning_rate", 0]
    assert train(run, *flags, *advice(stop(run, capsys, *flags))) == 0
    stops = json.loads((run / "generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained(run).encode("<|end|>") == stops[:1] == [38]

    assert train(run, "--max_steps", 1, "--learning_rate", 0, "--output_dir", "anew") == 0
    for folder in (run, "anew"):
        assert main(["checkpoint", "export", str(folder), f"{folder}-export"]) == 0
    resumed, anew = (AutoModelForCausalLM.from_pretrained(f"{folder}-export") for folder in (run, "anew"))
    torch.testing.assert_close(resumed.lm_head.weight[38], anew.lm_head.weight[38])


@pytest.mark.parametrize("run", [QUERIES], indirect=True)
def test_evaluations_on_the_earlier_labels_neither_win_nor_end_the_run(run, capsys):
    flags = ["--max_steps", 8, "--learning_rate", 0, "--early_stopping_patience", 1]
    assert train(run, *flags, *advice(stop(run, capsys, *flags))) == 0
    state = json.loads((run / "trainer_state.json").read_text())
    _, earlier, again, no_better = column(state["log_history"], "eval_loss")
    assert earlier != again == no_better == state["best_metric"] and state["global_step"] == 6


@pytest.mark.parametrize("run", ["runs-d480c74/full"], indirect=True)
def test_other_evaluation_labels_leave_a_run_finished_and_its_evaluations_in_force(run, capsys):
    path = run / "trainer_state.json"
    state = json.loads(path.read_text())
    for folder in (run, run / "checkpoint-4"):
        replace(RunState.read(folder), eval_fingerprint="other labels").write(folder)
    manifest, name = read_manifest(run / "checkpoint-4"), "trainer_state.json"
    replace(manifest, files=manifest.files | {name: describe(run / "checkpoint-4" / name)}).write(run / "checkpoint-4")

    assert train(run, "--export_dtype", "bfloat16") == train(run, "--export_dtype", "bfloat16") == 0
    assert capsys.readouterr().out.count("already finished") == 1
    assert [json.loads(path.read_text())[key] for key in ("log_history", "best_metric")] == [
        state["log_history"],
        state["best_metric"],
    ]


@pytest.mark.full
@pytest.mark.parametrize("run", ["runs-d480c74/marked"], indirect=True)
def test_either_meaning_of_a_field_that_was_ignored_has_a_way_on(run, capsys):
    honoured = ["--max_steps", 6, "--columns", "loss=verified"]
    message = stop(run, capsys, *honoured)
    assert "--columns was not given, and is now loss=verified" in message
    assert train(run, *honoured, *advice(message), "--output_dir", "honoured") == 0
    assert train(run, "--max_steps", 6, "--columns", "unused=verified") == 0
    assert column(saved_history(run)) == unbroken_losses(run, 6)


def test_a_run_of_the_first_release_goes_on_in_its_own_folder(tmp_path, capsys):
    """It recorded no flags, no max length and no run id. An edit of the data cannot be told from a correction."""
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    out, data = shutil.copytree(fixture / "finished", tmp_path / "out"), tmp_path / "chats.jsonl"
    data.write_text("".join((fixture / "chats.jsonl").read_text().splitlines(keepends=True)[:-1]))
    flags = {"lr_scheduler_type": "constant_with_warmup", "model_max_length": None, **SAVING}
    config = small_run(fixture / "model", data, out, max_steps=3, **flags)
    steadytune.train(config)
    assert re.search("model_max_length 256.*already finished", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(UserError, match="does not show which") as stopped:
        steadytune.train(replace(config, max_steps=4))
    steadytune.train(replace(config, max_steps=4, resume_from_checkpoint=advice(str(stopped.value))[1]))
    assert len(steadytune.train(replace(config, max_steps=5))) == 5
    assert (out / "checkpoint-3").exists() and (out / "moved-aside" / "model.safetensors").exists()


@pytest.mark.parametrize("run", ["runs-d480c74/queries-lora"], indirect=True)
def test_weights_that_never_saw_todays_labels_export_only_from_their_checkpoint(run, capsys):
    assert train(run, "--resume_from_checkpoint", run / "checkpoint-4") == 0
    assert "already finished" in capsys.readouterr().out
    shutil.rmtree(run / "merged")
    message = stop(run, capsys)
    assert "no update left" in stop(run, capsys, *advice(message))
    assert main([*shlex.split(re.search("run: steadytune (.+)", message)[1]), "--base", "llama"]) == 0
    assert (run / "export-4" / "model.safetensors").exists()


@pytest.mark.parametrize("run", [MIXED], indirect=True)
def test_a_flag_that_the_user_changed_is_named(run, capsys):
    named = ["--max_steps", 6, "--resume_from_checkpoint", run / "checkpoint-4"]
    message = stop(run, capsys, *named, "--train_on", "all")
    assert "--train_on was answers, and is now all" in message and "corrected" not in message
    # Today's rules may ask for other files or --columns, so those have a way on. They are not the finished command.
    files = ["--data_path", "splits/train.jsonl"]
    assert "--data_path was splits, and is now splits/train.jsonl" in stop(run, capsys, *files)
    assert train(run, *named, *files, "--dry_run") == 0


@pytest.mark.parametrize("run", ["runs-21a9e03-readings/quotes"], indirect=True)
def test_refused_data_leaves_a_folder_finished_only_under_its_own_command(run, capsys):
    assert "--learning_rate was 0.01" in stop(run, capsys, "--learning_rate", 0.5)
    assert "--csv_quotes" in stop(run, capsys, "--lora_r", 2)
    assert "other.csv does not exist" in stop(run, capsys, "--data_path", "other.csv")


@pytest.mark.full
@pytest.mark.parametrize("run", [MIXED], indirect=True)
def test_a_full_run_without_its_base_stays_finished_and_goes_on(run, capsys):
    shutil.rmtree("llama")
    assert train(run) == 0 and "already finished" in capsys.readouterr().out
    assert train(run, "--max_steps", 5, *advice(stop(run, capsys, "--max_steps", 5))) == 0


@pytest.mark.full
@pytest.mark.parametrize("run", [MIXED, "runs-d480c74/queries-full-killed"], indirect=True)
def test_a_sharded_run_goes_on_as_one_process_does(run):
    here = run.resolve().parent
    config = command(run, max_steps=6, resume_from_checkpoint=here / run / "checkpoint-2")
    paths = {name: [here / path for path in getattr(config, name)] for name in ("data_path", "eval_data_path")}
    config = replace(config, model_name_or_path=here / "llama", **paths)
    expected = column(steadytune.train(replace(config, output_dir="alone")))
    configs = [replace(config, output_dir=here / engine, **on(engine)) for engine in ("zero3", "fsdp")]
    for history in train_each(2, configs, sharded=True):
        assert column(history) == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def under_other_rules(llama, tmp_path_factory):
    """A run that records all that today's do, as if by a version that gave its rows other labels.

    It began from a checkpoint's weights, and was then resumed by name, as a requeued job is.
    """
    folder = tmp_path_factory.mktemp("other-rules")
    first = small_run(llama, write_chats(folder / "rows.jsonl", 17), folder / "first", max_steps=1, **SAVING)
    steadytune.train(first)
    config = replace(first, output_dir=folder / "out", init_from_checkpoint=first.output_dir, max_steps=3)

    def as_that_version(data, of=data_identity):
        return replace(of(data), labelled_by="another version", fingerprint="other labels")

    with pytest.MonkeyPatch.context() as patch:
        for module in ("resume.start", "resume.finished", "model.prepare"):
            patch.setattr(f"steadytune.{module}.data_identity", as_that_version)
        steadytune.train(replace(config, max_steps=1))
        steadytune.train(replace(config, resume_from_checkpoint=folder / "out" / "checkpoint-1"))
    return config


def test_recorded_sources_tell_a_correction_from_an_edit(under_other_rules, tmp_path):
    config = stopped_at(under_other_rules, 2, tmp_path / "out")
    with pytest.raises(UserError, match="rows and flags are the same, so the labels were corrected") as stopped:
        steadytune.train(config)
    named = replace(config, resume_from_checkpoint=advice(str(stopped.value))[1])
    with pytest.raises(UserError, match=r"rows that were read have changed.*--init_from_checkpoint"):
        steadytune.train(replace(named, data_path=write_chats(tmp_path / "rows.jsonl", 17, seed=1)))
    assert len(steadytune.train(named)) == 3


def test_a_finished_folder_takes_no_other_data_for_a_correction(under_other_rules, tmp_path):
    rows = Path(under_other_rules.data_path[0])
    original, elsewhere = rows.read_text(), tmp_path / rows.name
    with pytest.raises(UserError, match="does not exist"):
        steadytune.train(replace(under_other_rules, data_path=elsewhere))
    rows.write_text('{"other": 1}')
    try:
        with pytest.raises(UserError, match="no known shape"):
            steadytune.train(under_other_rules)
    finally:
        rows.write_text(original)
    with pytest.raises(UserError, match="rows that were read have changed"):
        steadytune.train(replace(under_other_rules, data_path=[rows, write_chats(elsewhere, 3, seed=1)]))


@pytest.mark.parametrize("run", ["runs-d480c74/full"], indirect=True)
def test_other_rows_under_the_same_file_name_are_not_the_finished_runs(run, capsys):
    Path("newer").mkdir()
    assert "differs" in stop(run, capsys, "--data_path", str(write_chats(Path("newer/chats.jsonl"), 9, seed=5)))


def test_the_flag_of_a_requeued_job_accepts_nothing(under_other_rules):
    out = Path(under_other_rules.output_dir)
    with pytest.raises(UserError, match=r"add --resume_from_checkpoint \S+checkpoint-3"):
        steadytune.train(replace(under_other_rules, max_steps=4, resume_from_checkpoint=out / "checkpoint-1"))


def test_todays_own_run_is_never_told_of_a_correction(config, tmp_path):
    config = replace(config, max_steps=1, **SAVING)
    steadytune.train(config)
    fewer = replace(config, max_steps=2, model_max_length=30, resume_from_checkpoint=config.output_dir)
    with pytest.raises(UserError, match=r"^Cannot resume .*--model_max_length was 96, and is now 30"):
        steadytune.train(fewer)
