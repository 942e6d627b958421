"""CUDA graphs of a micro-batch's forward and backward pass, for runs in which the GPU would wait for Python."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ..data.pack import Pack
from ..data.padding import Room
from ..errors import one_line
from ..model.agreement import Disagreement, agree, pack_with_shared_prefix

logger = logging.getLogger(__name__)

_WORTHWHILE = 0.85  # Of the plain pass's time. Padding and recording eat a smaller gain.


class _Graph(NamedTuple):
    room: Room
    graph: torch.cuda.CUDAGraph
    pack: Pack
    loss: torch.Tensor


class Replay:
    """Stands in for `backward(pack, factor)`, which adds `factor` times the loss's gradient and returns the loss.

    A graph writes to fixed addresses, so while `active` the gradients must be zeroed and never freed.
    """

    def __init__(
        self, backward: Callable[[Pack, float], torch.Tensor], parameters: list[nn.Parameter], device: torch.device
    ) -> None:
        self._plain, self._parameters, self._device = backward, parameters, device
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        self._tried = self.active = False

    def backward(self, pack: Pack, factor: float) -> torch.Tensor:
        if not self._tried:
            self._tried = True
            self._try(pack)
        if self.active:
            try:
                return self._replay(pack, factor)
            except torch.OutOfMemoryError:  # In recording, which runs no kernel, so the gradients are intact.
                logger.info("CUDA graphs are off from here on: they need more memory than is free.")
                self.active = False
            self.release()
        return self._plain(pack.to(self._device), factor)

    def release(self) -> None:
        """Give back the memory that the graphs hold. They are recorded again as they are needed."""
        if self._graphs:
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _try(self, pack: Pack) -> None:
        """Before the run's first gradient, compare a replay with the plain pass, in result and in time."""
        try:
            self._compare(pack_with_shared_prefix())
            plain, replayed = self._compare(pack)
            self.active = replayed < _WORTHWHILE * plain
            verdict = "Micro-batches replay as CUDA graphs" if self.active else "CUDA graphs would not pay"
            logger.info("%s: the first takes %.0f ms with them, and %.0f without.", verdict, replayed, plain)
        except (Disagreement, RuntimeError) as error:
            logger.info("Not using CUDA graphs: %s.", one_line(error)[:200].rstrip("."))
        self._zero()
        if not self.active:
            self.release()

    def _compare(self, pack: Pack) -> tuple[float, float]:
        """The milliseconds of a plain pass and of a replay, if they agree."""
        moved, factor = pack.to(self._device), 1 / sum(pack.supervised)
        self._plain(moved, factor)  # Compiles kernels and allocates the gradients.
        self._zero()
        with _timed() as plain, _no_waiting():
            loss = self._plain(moved, factor)
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        size = nn.utils.get_total_norm(gradients)
        # Taking the same gradient away again compares the two without a second copy of either.
        agree("loss", self._replay(pack, -factor), loss, 1e-2)
        agree("gradient", size + nn.utils.get_total_norm(gradients), size, 0.1)
        with _timed() as replayed:
            self._replay(pack, factor)
        return plain[0], replayed[0]

    def _zero(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.zero_()

    def _replay(self, pack: Pack, factor: float) -> torch.Tensor:
        recorded = self._graph_for(pack)
        padded = recorded.room.pad(replace(pack, counts=pack.counts * factor))  # A graph cannot take a Python number.
        for name, values in padded.tensors().items():
            getattr(recorded.pack, name).copy_(values.pin_memory(), non_blocking=True)
        recorded.graph.replay()
        return recorded.loss / factor

    def _graph_for(self, pack: Pack) -> _Graph:
        room = Room.around(pack)
        key = (room.tokens, bool(room.copied_keys))
        if key in self._graphs:
            if self._graphs[key].room.holds(pack):
                return self._graphs[key]
            room = room.joined(self._graphs.pop(key).room)
        # The graphs share one pool, whose blocks serve smaller packs but not larger ones.
        if all(tokens < room.tokens for tokens, _ in self._graphs):
            self.release()
        pool = next((each.graph.pool() for each in self._graphs.values()), None)
        graph, fixed = torch.cuda.CUDAGraph(), room.pad(pack).to(self._device)
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            loss = self._plain(fixed, 1.0)
        self._graphs[key] = _Graph(room, graph, fixed, loss)
        return self._graphs[key]


@contextmanager
def _timed() -> Iterator[list[float]]:
    """A list that holds the block's milliseconds once it has ended."""
    milliseconds: list[float] = []
    torch.cuda.synchronize()
    began = time.perf_counter()
    yield milliseconds
    torch.cuda.synchronize()
    milliseconds.append(1e3 * (time.perf_counter() - began))


@contextmanager
def _no_waiting() -> Iterator[None]:
    """A model that reads a value from the GPU cannot be recorded. This makes it fail early, where that is harmless."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
