"""A file of `steadytune/standalone/`, as someone has it who copied it into an empty folder."""

import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from steadytune import standalone


def copy_alone(name, parent):
    folder = parent / f"only-{name}"
    folder.mkdir()
    shutil.copy(Path(standalone.__file__).with_name(f"{name}.py"), folder)
    return folder


def import_alone(name, folder):
    """The copy, as it would load on a machine without steadytune."""
    with pytest.MonkeyPatch.context() as patch:
        for module in [module for module in sys.modules if module.partition(".")[0] == "steadytune"]:
            patch.setitem(sys.modules, module, None)
        return SimpleNamespace(**runpy.run_path(str(folder / f"{name}.py")))
