"""Runs under --auto_fit with a given choice, or with memory that runs out on cue."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from steadytune.memory import fitter
from steadytune.model.objective import Objective
from steadytune.training.step import Stepper

ROOMY = 1000.0  # GB. Tiny models take a thousandth of it.


@contextmanager
def choosing(choice):
    """The probes run as usual, and their verdict is replaced. Gives the list of the costs that they have found."""
    found = []

    def choose(options, *_):
        found.extend(options)
        return options[0], choice

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitter, "choose", choose)
        yield found


@contextmanager
def out_of_memory(where, step, rank=0, times=1):
    """In the last micro-batch of update `step`, from 0, inside the "forward" or "backward" pass of the first block."""
    take, forward = Stepper.train_step, Objective.forward
    now = {"step": None, "last": None, "left": times}

    def fail(*_):
        now["left"] -= 1
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def strike(_, inputs, output):
        if where == "forward":
            fail()
        output.register_hook(fail)

    def noting(self, number, batch):
        now.update(step=number, last=batch.packs[-1].rows)
        return take(self, number, batch)

    def failing(self, work, *others):
        own_rank = dist.get_rank() if dist.is_initialized() else 0
        due = now["step"] == step and own_rank == rank and now["left"] > 0 and torch.is_grad_enabled()
        if not due or (now["left"] == times and work.rows != now["last"]):
            return forward(self, work, *others)
        with self.inner.model.layers[0].mlp.register_forward_hook(strike):
            return forward(self, work, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "train_step", noting)
        patch.setattr(Objective, "forward", failing)
        yield


@contextmanager
def counting_collectives():
    """A list that gets the name of each collective on the training group, whichever library starts it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
                return NotImplemented  # DTensor goes first.
            if function.namespace == "c10d":
                names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Counter():
        yield names
