"""Replays small micro-batches as CUDA graphs, where the GPU would otherwise wait for Python to launch its kernels."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ..data.batching.pack import Pack, PairPack, make_pack, padded
from ..data.examples import Example
from ..errors import one_line
from ..model.checks.agreement import agree

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 64  # Each takes tens of megabytes. Packs of further shapes run eagerly.
_SHORTEST = 16  # Tokens. Examples are cut no shorter for the check, whatever the data has.
_SAMPLE = 1 << 16  # Elements of each flat tensor of gradients that are compared.
_LOSS_ROUNDING, _GRADIENT_ROUNDING = 5e-3, 3e-2  # Attention's backward pass adds in no fixed order.

# Takes a pack on the device, adds to gradients that stay in place, and returns the loss.
Pass = Callable[[Pack], torch.Tensor]


class CudaGraphs:
    """All that a replay asks of the device. The graphs share one pool of memory, as they never run at the same time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def run(self, run: Pass, pack: Pack) -> torch.Tensor:
        """Run a pass eagerly on the capture stream, so that kernels compile and libraries take their workspaces."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return run(pack)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, run: Pass, pack: Pack) -> Callable[[], torch.Tensor]:
        """Capture a pass as a CUDA graph, and return a function that replays it on the pack's contents by then."""
        graph = torch.cuda.CUDAGraph()
        # Another thread may be writing a checkpoint meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            loss = run(pack)

        def replay() -> torch.Tensor:
            graph.replay()
            return loss.clone()

        return replay

    @contextmanager
    def forbidding_syncs(self) -> Iterator[None]:
        """Raise inside the block on any operation that synchronizes with the GPU, since no graph can hold one."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class Replayer:
    """Runs padded packs: the first of each shape eagerly, and the later ones as replays. Both give the same bits."""

    def __init__(self, run: Pass, device: torch.device) -> None:
        self._run, self._device = run, device
        self._recorder, self._recording = CudaGraphs(), True
        # By a pack's shapes: the graph's inputs on the device, and the function that replays it.
        self._graphs: dict[tuple[torch.Size, ...], tuple[Pack, Callable[[], torch.Tensor]]] = {}

    def __call__(self, pack: Pack) -> torch.Tensor:
        """Run a pack forward and backward and return its loss: by replay, or else eagerly, then capturing its shape."""
        if _shapes(pack) in self._graphs:
            return self._replay(pack)
        inputs = pack.to(self._device)
        if not self._recording or len(self._graphs) >= _MOST_GRAPHS:
            return self._run(inputs)
        loss = self._recorder.run(self._run, inputs)
        try:
            self._graphs[_shapes(inputs)] = inputs, self._recorder.record(self._run, inputs)
        except Exception as error:  # Most likely the pool could not grow. The step's gradient is untouched.
            logger.warning("CUDA graphs are off from here on, as one could not be recorded: %s", one_line(error)[:200])
            self._graphs, self._recording = {}, False
        return loss

    def _replay(self, pack: Pack) -> torch.Tensor:
        """Copy the pack into the inputs of its shape's graph, replay that, and return the loss."""
        inputs, replay = self._graphs[_shapes(pack)]
        for source, target in zip(pack.tensors().values(), inputs.tensors().values(), strict=True):
            target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
        return replay()

    def check(self, infer: Pass, gradients: list[torch.Tensor], packs: tuple[Pack, Pack]) -> None:
        """Raise unless padding keeps the loss, and a graph captured on one pack gives the eager result on the other.

        `gradients` are the tensors that a pass adds to, and are left at zero.
        """
        device = self._device
        first, second = padded(packs[0], 1.0), padded(packs[1], 0.5)

        def outcome(compute: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
            """Run `compute` from zeroed gradients, and return its loss and a sample of the gradients."""
            torch._foreach_zero_(gradients)
            torch.manual_seed(0)  # For dropout.
            loss = compute()
            return loss, torch.cat([flat[:: len(flat) // _SAMPLE | 1] for flat in gradients])

        try:
            agree("loss of a padded pack", infer(second.to(device)), 0.5 * infer(packs[1].to(device)), _LOSS_ROUNDING)
            eager = outcome(lambda: self._run(second.to(device)))
            inputs = first.to(device)
            with self._recorder.forbidding_syncs():
                self._recorder.run(self._run, inputs)
            self._graphs[_shapes(inputs)] = inputs, self._recorder.record(self._run, inputs)
            replayed = outcome(lambda: self._replay(second))
            agree("loss of a replay", replayed[0], eager[0], _LOSS_ROUNDING)
            agree("gradients of a replay", replayed[1], eager[1], _GRADIENT_ROUNDING)
        finally:
            torch._foreach_zero_(gradients)


def _shapes(pack: Pack) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in pack.tensors().values())


def packs_of_one_shape(size: int, longest: int, vocabulary: int, share: bool) -> tuple[Pack, Pack]:
    """Return two random packs that pad to the same `size`, and differ in their tokens, lengths and labels."""
    count = max(size // max(longest, _SHORTEST) + 2, 4)
    common = size // count // 4 if share else 0  # The tokens that the second example takes from the first.
    draw, packs = np.random.default_rng(0), []
    for room in (size - 1, size - 20):
        lengths = np.diff(np.linspace(0, room + common, count + 1).astype(int))
        # Where prefixes are shared, a pack leaves out each example's last token.
        rows = [draw.integers(vocabulary, size=length + share) for length in lengths]
        rows[1][:common] = rows[0][:common]
        packs.append(make_pack([Example(0, row, row) for row in rows], share))
    return packs[0], packs[1]


def as_one_pair(pack: Pack) -> Pack:
    """Return the pack as one preference pair, which is ranked so wrongly that rounding does not move its gradient."""
    count = len(pack.targets)
    reference = torch.tensor([[0.0, -100.0 * count]], dtype=torch.float64)
    return PairPack(
        **vars(pack), pairs=[0], answers=torch.arange(count) % 2, reference=reference, weights=torch.ones(1)
    )
