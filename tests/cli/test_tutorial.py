"""docs/tutorial.md, run as it is written."""

import re

import pytest

from tests.support.commands import shell
from tests.support.ranks import free_port
from tests.support.runs import ROOT, column, saved_history

NEXT_BLOCK = "--- next block ---"


@pytest.mark.full
def test_the_tutorials_commands_run(tmp_path):
    install, *blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    assert "pip install" in install  # scripts/test.sh has done the same.
    (tmp_path / "data").symlink_to(ROOT / "data")
    script = f"echo '{NEXT_BLOCK}'\n".join(blocks).replace("8000", str(free_port()))
    stop_server = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"
    printed = shell("bash", "-euo", "pipefail", "-c", f"{stop_server}\n{script}", cwd=tmp_path, PYTHONPATH=ROOT)
    print(printed)  # With pytest -s, to renew the page.

    _, dry_run, training, chat, served = printed.split(NEXT_BLOCK)
    assert "⟦" in dry_run and "SmolLM" in training
    assert "Steady" in chat and "Steady" in served
    losses = column(saved_history(tmp_path / "output" / "steady"))
    assert losses[-1] < losses[0] / 2 and (tmp_path / "output" / "steady" / "loss.png").exists()
