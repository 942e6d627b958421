"""Exports under transformers 4.57 and 4.46, which run for real, against the model and the tokenizer of training."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from steadytune.cli import main
from tests.support import stock_reading
from tests.support.commands import shell
from tests.support.other_tools import OLD_RELEASES, old_transformers
from tests.support.probes import train_and_watch
from tests.support.published import CASES, published_runs
from tests.support.runs import small_run, write_model

IN_CI = ("llama2", "llama2_reflecting", "llama3")


def trained(config):
    """What every tool should make of the run's export."""
    _, logits, assets = train_and_watch(config, stock_reading.IDS)
    return stock_reading.read_tokenizer(assets.tokenizer) | {"logits": logits}


def exports_of(cases, folder, chats):
    expected = {}
    for case in cases:
        full, lora = published_runs(folder / case, case, chats)
        end = {"eos": CASES[case][2]}
        expected[folder / case / "full"] = trained(full) | end
        expected[folder / case / "adapter"] = expected[folder / case / "adapter" / "merged"] = trained(lora) | end
    return expected


def can_load(release, folder):
    adapter = folder / "adapter_config.json"
    if adapter.exists() and "trainable_token_indices" in adapter.read_text():  # They need peft 0.18.
        return False
    return release != "4.46" or "qwen3" not in folder.parts


def assert_same_everywhere(expected, scratch):
    readings = {"installed": {str(folder): stock_reading.read(folder) for folder in expected}}
    for release in OLD_RELEASES:
        folders = [folder for folder in expected if can_load(release, folder)]
        result = scratch / f"{release}.pt"
        shell(sys.executable, "-P", stock_reading.__file__, result, *folders, PYTHONPATH=old_transformers(release))
        readings[release] = torch.load(result)
        assert readings[release].pop("release").startswith(release)
    faults = []
    for release, found in readings.items():
        for folder, reading in found.items():
            faults += [f"{release}, {folder}: {fault}" for fault in differences(reading, expected[Path(folder)])]
    assert not faults, "\n".join(faults)


def differences(found, expected):
    if isinstance(found, str):
        return [found]
    faults = [
        f"{key} {found[key]} != {expected[key]}" for key in expected if key != "logits" and found[key] != expected[key]
    ]
    # peft 0.13 cuts a padded vocabulary down to the tokenizer's.
    gap = (found["logits"] - expected["logits"][..., : found["logits"].shape[-1]]).abs().max()
    if not gap < 2e-4:
        faults.append(f"logits differ by {gap}")
    if "token_type_ids" in found["inputs"]:
        faults.append("the tokenizer gives token_type_ids, which generate refuses")
    return faults


@pytest.mark.full
@pytest.mark.parametrize("cases", [IN_CI, [case for case in CASES if case not in IN_CI]], ids=["llamas", "others"])
def test_exports_are_the_same_in_every_release(chats, tmp_path, cases):
    expected = exports_of(cases, tmp_path, chats)

    # A base that transformers 5 saved does not load in 4 as it should, but its export does.
    base = write_model(tmp_path / "new", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    run = replace(small_run(base, chats, tmp_path / "from_new"), max_steps=2, save_strategy="steps", save_steps=2)
    expected[tmp_path / "from_new"] = expected[tmp_path / "from_checkpoint"] = trained(run)
    assert main(["checkpoint", "export", run.output_dir, str(tmp_path / "from_checkpoint")]) == 0
    assert_same_everywhere(expected, tmp_path)
