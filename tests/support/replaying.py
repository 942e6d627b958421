"""Replay on a CPU: a trace stands in for the CUDA graph, and dense attention for the variable-length kernel."""

from dataclasses import replace

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from steadytune.engines import cuda_graphs
from steadytune.memory import estimate, plan
from steadytune.model.checks import forward
from steadytune.model.kernels import attention

LARGEST = 384


def visible(query_offsets, key_offsets, queries, keys, window):
    """Which keys each query sees, from the offsets alone."""
    query, key = torch.arange(queries), torch.arange(keys)
    segment, key_segment = (
        torch.searchsorted(offsets, own, right=True) for offsets, own in [(query_offsets, query), (key_offsets, key)]
    )
    own_key = (query - query_offsets[segment] + key_offsets[segment])[:, None]
    return (segment[:, None] == key_segment) & (key <= own_key) & (key > own_key - (window or keys))


def scores_of(query, key, query_offsets, key_offsets, scale, window):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return scores.masked_fill(~visible(query_offsets, key_offsets, len(query), len(key), window), -torch.inf)


def mixed(weights, value):
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(len(weights) // value.shape[1], dim=1))


def dense_attention(query, key, value, pack, options):
    scores = scores_of(query, key, pack.query_offsets, pack.key_offsets, options.scale, options.window)
    return mixed(scores.softmax(-1), value)


class _NoWaits(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        return function(*args, **kwargs or {})


class Traces:
    """Like a graph, a trace repeats the operations that it saw, with every Python value as it was then."""

    recorded = replayed = 0
    forbidding_syncs = _NoWaits

    def run(self, run, pack):
        return run(pack)

    def record(self, run, pack):
        tensors, engine = pack.tensors(), run.__self__
        # Tracing runs the pass, where recording a graph does not.
        sums = [*engine._buckets.flat, *filter(torch.is_tensor, vars(engine._objective.loss).values())]
        before = [each.clone() for each in sums]
        trace = make_fx(lambda given: run(replace(pack, **given)))(tensors)
        torch._foreach_copy_(sums, before)
        Traces.recorded += 1

        def again():
            Traces.replayed += 1
            with torch.no_grad():
                return trace(tensors)

        return again


def replay_on_cpu(patch):
    """Have runs plan as on a roomy GPU, in fp32 too. Returns the class that counts recordings and replays."""
    can_replay = estimate._can_replay
    Traces.recorded = Traces.replayed = 0
    patch.setattr(cuda_graphs, "CudaGraphs", Traces)
    patch.setattr(forward, "choose_kernel", lambda *_: dense_attention)
    patch.setattr(attention, "_ALIGNMENT", 4)
    patch.setattr(estimate, "_CPU_OVERHEAD", LARGEST)
    patch.setattr(
        estimate,
        "_can_replay",
        lambda sizes, *given: can_replay(replace(sizes, replayable=True), *given[:2], "cuda"),
    )
    patch.setattr(plan, "_graph_size_without_fit", lambda made: made.costs.most_replayed)
    return Traces
