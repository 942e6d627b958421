"""The files of an export."""

import pytest
import torch
from safetensors.torch import save_file

from steadytune import RunError
from steadytune.checkpoint import files
from steadytune.export import weights as export


@pytest.mark.parametrize(("written", "word"), [({}, "missing"), ({"w": (0,)}, "empty"), ({"w": (2, 3)}, "misshapen")])
def test_the_export_is_checked_after_writing(tmp_path, written, word):
    save_file({name: torch.zeros(shape) for name, shape in written.items()}, tmp_path / "model.safetensors")
    with pytest.raises(RunError, match=f"w is {word}"):
        export.check_file(tmp_path / "model.safetensors", [files.Entry("w", torch.float32, (3, 2))])
