"""A long row's activations grow in step with its length, whatever the kind of layer."""

import numpy as np
import pytest
import torch

from steadytune.data.batching.pack import make_pack
from steadytune.data.examples import Example
from steadytune.model.objective import Objective
from steadytune.model.transform import replace_forwards
from tests.support.families import stock_model, write_family
from tests.support.family_table import checked_mode


def bytes_saved_for_backward(objective, length):
    row = np.random.default_rng(0).integers(500, size=length)
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        objective(make_pack([Example(0, row, row)], False))
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "qwen3_5"])  # Sinks, soft-capping and a recurrence.
def test_twice_the_length_saves_twice_the_activations(tmp_path, family):
    model = stock_model(write_family(tmp_path, family), family, dtype=torch.float32).train()
    mode = checked_mode(model)
    replace_forwards(model, mode, torch.device("cpu"))
    objective = Objective(model, mode)
    short, long = (bytes_saved_for_backward(objective, length) for length in (1024, 2048))
    assert 1.5 * short < long < 2.1 * short
