"""The commands of docs/tutorial.md."""

import re

import pytest

from tests.support.commands import shell
from tests.support.ranks import free_port
from tests.support.runs import ROOT, column, saved_history

NEXT_BLOCK = "--- next block ---"
ONE_EPOCH = {"epochs: 4": "epochs: 1", "batch_size: 8": "batch_size: 4", "save_steps: 10": "save_steps: 11"}


@pytest.mark.full
@pytest.mark.parametrize("changes", [ONE_EPOCH, {}], ids=["one_epoch", "as_written"])
def test_the_tutorials_commands_run(tmp_path, changes):
    install, *blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    assert "pip install" in install  # scripts/test.sh has done the same.
    (tmp_path / "data").symlink_to(ROOT / "data")
    script = f"echo '{NEXT_BLOCK}'\n".join(blocks).replace("8000", str(free_port()))
    for written, changed in changes.items():
        assert written in script
        script = script.replace(written, changed)
    stop_server = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"
    printed = shell("bash", "-euo", "pipefail", "-c", f"{stop_server}\n{script}", cwd=tmp_path, PYTHONPATH=ROOT)
    print(printed)  # With pytest -s, to renew the page.

    _, dry_run, training, chat, served = printed.split(NEXT_BLOCK)
    assert "⟦" in dry_run and "SmolLM" in training
    assert "Steady" in chat and "Steady" in served
    before, after = map(float, re.search(r"loss ([\d.]+) before training, ([\d.]+) at", training).groups())
    assert after < before / 10 and (tmp_path / "output" / "steady" / "loss.png").exists()
    if not changes:  # One epoch's log has too few entries to show the fall.
        losses = column(saved_history(tmp_path / "output" / "steady"))
        assert losses[-1] < losses[0] / 2
