"""Replays small micro-batches as CUDA graphs, where the card would otherwise wait for Python to launch its kernels."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..data.batching.pack import Pack
from ..errors import one_line

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 64  # Each takes tens of megabytes. Packs of further shapes run plainly.

# Takes a pack on the device, adds to gradients that stay in place, and returns the loss.
Pass = Callable[[Pack], torch.Tensor]


class CudaGraphs:
    """All that a replay asks of the device. The graphs share one pool of memory, as they never run at the same time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def run(self, run: Pass, pack: Pack) -> torch.Tensor:
        """Run plainly on the stream that records, so that kernels compile and libraries take their workspaces."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return run(pack)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, run: Pass, pack: Pack) -> Callable[[], torch.Tensor]:
        """Return a function that repeats the pass on what the pack's tensors hold by then. Nothing is computed now."""
        graph = torch.cuda.CUDAGraph()
        # Another thread may be writing a checkpoint meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            loss = run(pack)

        def replay() -> torch.Tensor:
            graph.replay()
            return loss.clone()

        return replay

    @contextmanager
    def forbidding_waits(self) -> Iterator[None]:
        """Inside this, an operation that makes the host wait for the device raises an error. No graph can hold one."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class _Graph(NamedTuple):
    inputs: Pack  # On the device.
    replay: Callable[[], torch.Tensor]


class Replayer:
    """Runs padded packs: the first of each shape plainly, and the later ones as replays. Both give the same bits."""

    def __init__(self, run: Pass, device: torch.device) -> None:
        self._run, self._device = run, device
        self._recorder, self._recording = CudaGraphs(), True
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}

    def __call__(self, pack: Pack) -> torch.Tensor:
        if _shapes(pack) in self._graphs:
            return self.replay(pack)
        inputs = pack.to(self._device)
        if not self._recording or len(self._graphs) >= _MOST_GRAPHS:
            return self._run(inputs)
        loss = self._recorder.run(self._run, inputs)
        try:
            self._record(inputs)
        except Exception as error:  # Most likely the pool could not grow. The step's gradient is untouched.
            logger.warning("CUDA graphs are off from here on, as one could not be recorded: %s", one_line(error)[:200])
            self._graphs, self._recording = {}, False
        return loss

    def replay(self, pack: Pack) -> torch.Tensor:
        """Replay the graph of the pack's shape."""
        graph = self._graphs[_shapes(pack)]
        for source, target in zip(pack.tensors().values(), graph.inputs.tensors().values(), strict=True):
            target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
        return graph.replay()

    def record_first(self, pack: Pack) -> None:
        """Run a pack and record its shape. Raises if the pass waits for the device, or cannot be recorded."""
        inputs = pack.to(self._device)
        with self._recorder.forbidding_waits():
            self._recorder.run(self._run, inputs)
        self._record(inputs)

    def _record(self, inputs: Pack) -> None:
        self._graphs[_shapes(inputs)] = _Graph(inputs, self._recorder.record(self._run, inputs))


def _shapes(pack: Pack) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in pack.tensors().values())
