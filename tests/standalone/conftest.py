"""Unbroken runs of stock scripts on two ranks, made once for all the tests of `reshard.py`."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.foreign.copies import copy_alone
from tests.support.foreign.resuming import QUICK_SCRIPTS, SAVE_STEPS, SCRIPTS, Script, run_script
from tests.support.foreign.stock_models import save_tiny
from tests.support.foreign.writers import in_turn
from tests.support.ranks import on_ranks


@dataclass(frozen=True)
class Unbroken:
    script: Script
    model_dir: Path
    out: Path
    losses: dict

    @property
    def folder(self):
        """The checkpoint from half-way."""
        return self.out / self.script.checkpoint(SAVE_STEPS)

    def copy_to(self, parent, name=None):
        return shutil.copytree(self.folder, parent / (name or self.folder.name))


@pytest.fixture(scope="session")
def copied_to(tmp_path_factory):
    return copy_alone("reshard", tmp_path_factory.mktemp("copy"))


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, copied_to):
    """Gives a script's run by name. The first request runs all the quick scripts, or all the others."""
    root = tmp_path_factory.mktemp("unbroken")
    # The large initial range makes the loss depend on the examples, so that a wrong place in the data shows.
    models = {
        "llama": save_tiny(root / "llama", initializer_range=0.3),
        "tied": save_tiny(root / "tied", initializer_range=0.3, tie_word_embeddings=True),
    }
    done = {}

    def get(name):
        if name not in done:
            scripts = {key: SCRIPTS[key] for key in SCRIPTS if (key in QUICK_SCRIPTS) == (name in QUICK_SCRIPTS)}
            done.update(dict.fromkeys(scripts))  # A batch that fails is not tried again for each test.
            jobs = {key: (run_script, each, models[each.model], root / key, copied_to) for key, each in scripts.items()}
            for key, result in on_ranks(2, in_turn, jobs)[0].items():
                done[key] = Unbroken(scripts[key], models[scripts[key].model], root / key, result["losses"])
        assert done[name], "the run failed; the first failure says why"
        return done[name]

    return get
