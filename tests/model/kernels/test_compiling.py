"""Triton's interpreter accepts code that its compiler refuses, so each kernel is also compiled to machine code."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT


@pytest.mark.parametrize("dtypes", [["bfloat16"], pytest.param(["float16", "float32"], marks=pytest.mark.full)])
def test_every_triton_kernel_compiles_for_a100_and_h100(tmp_path, dtypes):
    done = subprocess.run(
        [sys.executable, "-m", "tests.model.kernels.compile_for_gpus", *dtypes],
        cwd=ROOT,
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    assert "_cross_entropy" in compiled
    assert compiled.pop("_quantize_rows") == [90]  # An A100 has no FP8.
    assert compiled == {name: [80, 90] for name in compiled}
