"""What must happen in a certain order on a GPU, seen in the calls that are made without one."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import steadytune
from steadytune.engines.interface import move_and_cast
from steadytune.engines.zero.engine import ZeroEngine
from tests.support.checkpoints import SAVING, stopped_at
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES


def test_weights_are_moved_as_they_are_stored_and_cast_on_the_device():
    copies = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            copies.append((result.device.type, result.dtype))
            return result

    stored = torch.ones(2, dtype=torch.bfloat16)
    with Noting():
        move_and_cast(stored, torch.device("meta"), torch.float32, copy=True)
    assert copies == [("meta", torch.bfloat16), ("meta", torch.float32)]
    assert move_and_cast(stored, stored.device, stored.dtype, copy=True).data_ptr() != stored.data_ptr()


def _calls_of_a_resume(config):
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3

    calls = []

    def note(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (original(*arguments), calls.append(name))[0])

    note(CPU_Accelerator, "synchronize")
    note(Zero3, "_reassign_or_swap_out_partitioned_parameters")
    note(ZeroEngine, "finish_restore")
    steadytune.train(config)
    return calls[: calls.index("finish_restore")]


def test_zero3_waits_for_restored_weights_before_it_gathers_them(config, tmp_path):
    config = replace(config, max_steps=2, **SAVING)
    steadytune.train(config)
    (calls,) = on_ranks(1, _calls_of_a_resume, stopped_at(config, 1, tmp_path / "resumed", **ENGINES["zero3"]))
    assert calls[-2:] == ["_reassign_or_swap_out_partitioned_parameters", "synchronize"]
