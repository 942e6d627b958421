"""Chooses the micro-batch size and the activation checkpointing that fit in memory and run fastest.

A choice changes time and memory, and the result only by rounding. Its `FitRecord` outlives the process: in each
checkpoint, and in the note that a sharded run leaves when it runs out of memory.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..data.batching.pack import rounded_length
from ..engines.layout import Layout

_FORWARD_SHARE = 1 / 3  # Of a block's arithmetic. This is what recomputing it adds.
_PASS_ON_DEVICE = 128  # The device's fixed time for each pass over the weights, in tokens computed.
_POOL_GAPS = 1.25  # The graphs' pool cannot lend its free blocks, so it is larger than the tensors in it.

_KEY = "auto_fit"  # In the manifest's "hardware".
_NOTE = ".auto_fit-rank{}.json"  # Several ranks may fail at once.
_DECIDING_FLAGS = (
    "precision",
    "memory_limit",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "fsdp",
    "flash_attn",
    "share_prefixes",
    "fused_kernels",
)
# These count only where they are not at their default, since the records of earlier releases do not have them.
_DEFAULTS = {
    "tiled_mlp": False,
    "activation_offloading": False,
    "lean_optimizer": False,
    "fp8_base": False,
    "cuda_graphs": True,
}


@dataclass(frozen=True)
class Choice:
    """The settings that trade time for memory. Checkpoints store these fields."""

    tokens: int  # In a micro-batch. A longer example goes alone.
    recomputed: int  # How many blocks use activation checkpointing, and so run again in the backward pass.
    keep_weights: bool = False  # Sharded weights are gathered once a step.
    keep_gradients: bool = False  # Gradients are reduced once a step.
    tiled: bool = False  # The MLPs and norms run in tiles along the sequence.
    offloaded: bool = False  # The inputs of recomputed blocks wait in host memory.
    replayed: int = 0  # Micro-batches that pad to at most this many tokens are padded, and replayed as CUDA graphs.

    def __str__(self) -> str:
        parts = [f"micro-batches of up to {self.tokens:,} tokens", f"blocks recomputed: {self.recomputed}"]
        if self.keep_weights:
            parts.append("weights gathered once a step")
        if self.keep_gradients:
            parts.append("gradients reduced once a step")
        if self.tiled:
            parts.append("MLPs and norms in tiles")
        if self.offloaded:
            parts.append("activations offloaded")
        if self.replayed:
            parts.append(f"CUDA graphs up to {self.replayed:,} tokens")
        return "; ".join(parts)


class Split(NamedTuple):
    """A rank's share of a step, on average, when it is cut into micro-batches of up to `tokens`."""

    tokens: int
    micro_batches: float
    computed: float  # Tokens. A shared prefix counts once in each micro-batch that has it.


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The cost model of a run under one layout. Memory is in bytes on one rank, and time in tokens computed."""

    layout: Layout
    blocks: int
    weights: float
    gradients: float
    optimizer: float
    buffers: float  # All else that is there with no tokens.
    kept_weights: float  # Of keeping the weights gathered, or 0 where the engine has no such choice.
    kept_gradients: float  # Of keeping the gradients unreduced, or 0 likewise.
    block: float  # What a block saves for the backward pass however few tokens it has.
    # For each token:
    input_token: float  # A block's input, which is saved even if the block is recomputed.
    block_token: float  # What a block that is not recomputed saves besides.
    backward_token: float  # What the backward pass adds to that, in the block that it is in.
    tiled_token: float | None  # Both together, in tiles. None if the model has nothing to tile.
    head_token: float  # What the loss needs,
    logit_token: float  # and more for each of the `chunk_tokens` whose logits exist at one time.
    chunk_tokens: int

    can_offload: bool  # Whether the host's memory is another than the device's, and has room for activations.
    overhead: float  # The time that the host takes for a micro-batch, however small it is.
    most_replayed: int = 0  # The largest micro-batch that a CUDA graph would speed up, or 0 where there can be none.

    def parts(self, choice: Choice) -> dict[str, float]:
        """Return the peak bytes under `choice`, by use: weights, gradients, optimizer, activations and so on."""
        parts = {
            "weights": self.weights + (self.kept_weights if choice.keep_weights else 0),
            "gradients": self.gradients + (self.kept_gradients if choice.keep_gradients else 0),
            "optimizer": self.optimizer,
            "activations": self._activations(choice),
            "buffers": self.buffers,
        }
        if choice.replayed:  # The first pack of each shape runs plainly, beside the pool.
            in_pool = self._activations(replace(choice, tokens=choice.replayed)) + max(self.buffers, 0)
            parts["CUDA graphs"] = _POOL_GAPS * in_pool
        return parts

    def memory(self, choice: Choice) -> float:
        """Return a rank's estimated peak bytes under `choice`."""
        return sum(self.parts(choice).values())

    def _activations(self, choice: Choice) -> float:
        """Return the peak bytes of activations, which comes as the backward pass begins: in the loss or last block."""
        tokens, kept = choice.tokens, self.blocks - choice.recomputed
        inputs = kept + 1 if choice.offloaded and self.can_offload else self.blocks
        saved = inputs * self.input_token * tokens + kept * (self.block + self.block_token * tokens)
        in_loss = self.head_token * tokens + self.logit_token * min(tokens, self.chunk_tokens)
        if kept:
            in_block = self.backward_token * tokens
        elif choice.tiled and self.tiled_token is not None:
            in_block = self.block + self.tiled_token * tokens
        else:
            in_block = self.block + (self.block_token + self.backward_token) * tokens
        return saved + max(in_loss, in_block)

    def time(self, choice: Choice, split: Split) -> float:
        """Estimate a step's time under `choice`, in tokens computed: the longer of the device's and the host's."""
        # The overhead is a few passes over the whole model, taken to cost alike: one to compute with it and, where
        # the engine shards, two to gather its weights and one to reduce its gradients.
        passes, passes_in_overhead = split.micro_batches, 1
        if self.kept_weights:
            passes += 1 if choice.keep_weights else 2 * split.micro_batches
            passes_in_overhead += 2
        if self.kept_gradients:
            passes += 1 if choice.keep_gradients else split.micro_batches
            passes_in_overhead += 1
        recomputing = _FORWARD_SHARE * choice.recomputed / max(self.blocks, 1)
        on_device, on_host = split.computed * (1 + recomputing), self.overhead * passes / passes_in_overhead
        if split.computed / split.micro_batches < choice.replayed:
            on_host = 0
        return max(on_device + _PASS_ON_DEVICE * passes, on_host * (1 + recomputing))

    def replay_sizes(self, tokens: int) -> list[int]:
        """Return the CUDA graph sizes that are worth trying for micro-batches of up to `tokens`, largest first."""
        size = min(rounded_length(tokens + 1), self.most_replayed)
        return [rounded_length(size * share // 4) for share in (4, 3, 2, 1)] if size else []

    def matching(self, choice: Choice, peak: float) -> "Costs":
        """Return these costs with `buffers` adjusted so that `choice` (without graphs) takes its measured `peak`."""
        return replace(self, buffers=self.buffers + peak - self.memory(choice))

    def last_resorts(self, tokens: int) -> list[Choice]:
        """Return the choices that recompute every block, each slower and smaller: plain, tiled, and offloaded."""
        choices = [Choice(tokens, self.blocks)]
        if self.tiled_token is not None:
            choices.append(replace(choices[-1], tiled=True))
        if self.can_offload:
            choices.append(replace(choices[-1], offloaded=True))
        return choices

    def most_tokens(self, choice: Choice, room: float) -> int:
        """Return the largest micro-batch size, up to that of `choice`, at which `choice` fits in `room` bytes."""
        sizes = range(1, choice.tokens + 1)
        return bisect_right(sizes, room, key=lambda tokens: self.memory(replace(choice, tokens=tokens)))


def choose(options: Sequence[Costs], splits: Sequence[Split], room: float, recompute: bool) -> tuple[Costs, Choice]:
    """Return the first layout's costs that fit `room`, with the fastest choice there; else the smallest choice.

    The first split is that of the longest example. Without `recompute`, blocks recompute only if they must.
    """
    for costs in options:
        if choice := _fastest(costs, splits, room, recompute):
            return costs, choice
    slow = [(costs, choice) for choice in options[0].last_resorts(splits[0].tokens) for costs in options]
    return next(((costs, choice) for costs, choice in slow if costs.memory(choice) <= room), slow[-1])


def _fastest(costs: Costs, splits: Sequence[Split], room: float, recompute: bool) -> Choice | None:
    """Return the fastest choice that fits in `room` bytes, or None. It has no tiles and no offload."""
    times = {choice: costs.time(choice, split) for split in splits for choice in _choices(costs, split.tokens)}
    fitting = [choice for choice in times if costs.memory(choice) <= room]
    if not recompute:
        fitting = [choice for choice in fitting if not choice.recomputed] or fitting

    def preference(choice: Choice) -> tuple[float, ...]:
        """Return the key that sorts choices by their time, and then by their extras."""
        # Ties go against recomputation, which unlike a collective overlaps with nothing. Of two budgets that cut the
        # usual step alike, the larger also takes an unusually long step in fewer pieces.
        extras = choice.recomputed, choice.keep_gradients, choice.replayed > 0
        return round(times[choice], 6), *extras, -choice.replayed, -choice.tokens

    return min(fitting, key=preference, default=None)


def _choices(costs: Costs, tokens: int) -> Iterator[Choice]:
    """Yield each candidate for micro-batches of `tokens`: by blocks recomputed, CUDA graphs, and what is kept."""
    for recomputed in range(costs.blocks + 1):
        yield Choice(tokens, recomputed)
        for replayed in costs.replay_sizes(tokens):
            yield Choice(tokens, recomputed, replayed=replayed)
        if costs.kept_weights:
            yield Choice(tokens, recomputed, keep_weights=True)
        if costs.kept_gradients:  # ZeRO-3 can hold a whole gradient only beside its whole weight.
            yield Choice(tokens, recomputed, keep_weights=bool(costs.kept_weights), keep_gradients=True)


def smaller_choice(choice: Choice, costs: Costs, divisible: int) -> Choice | None:
    """Return the choice to try after `choice` has run out of memory, or None if none is left.

    `divisible` is the size of the step's largest micro-batch, or 0 if that holds a single example.
    """
    if choice.replayed:
        return replace(choice, replayed=0)
    if divisible:
        return replace(choice, tokens=max(min(choice.tokens, divisible) // 2, 1), keep_gradients=False)
    if choice.offloaded and not costs.can_offload:  # All that is left would take more.
        return None
    untried = costs.last_resorts(choice.tokens)
    if choice in untried:
        untried = untried[untried.index(choice) + 1 :]
    return untried[0] if untried else None


@dataclass(frozen=True)
class FitRecord:
    """A choice as it is stored, with the hardware and flags that it was made for."""

    setting: dict[str, Any]
    choice: Choice
    sharded: bool  # Whether --auto_fit took FSDP2 in place of DDP.
    setbacks: int = 0  # How often the choice has been made smaller.


def setting_of(config: Config, layout: Layout, device: str, parameters: int, longest: int) -> dict[str, Any]:
    """Return the hardware and flags for which a choice holds. If one differs on a resume, the choice is made anew."""
    setting = {"device": device, "layout": str(layout), "parameters": parameters, "longest": longest}
    if not config.auto_fits:
        setting["fits"] = False
    names = [*_DECIDING_FLAGS, *(name for name, default in _DEFAULTS.items() if getattr(config, name) != default)]
    return setting | {name: getattr(config, name) for name in names}


def earlier_record(out: Path | None, saved: Mapping[str, Any], setting: dict[str, Any]) -> FitRecord | None:
    """Return the latest choice stored for `setting`, in the notes in `out` or a checkpoint's `saved` hardware."""
    records = []
    for source in [saved.get(_KEY), *(sorted(out.glob(_NOTE.format("*"))) if out else ())]:
        with suppress(OSError, ValueError, KeyError, TypeError):  # An unreadable record costs only a new measurement.
            content: Any = json.loads(source.read_bytes()) if isinstance(source, Path) else source
            if content["setting"] == setting:
                records.append(FitRecord(**content | {"choice": Choice(**content["choice"])}))
    return max(records, key=lambda record: record.setbacks, default=None)


def note_in(hardware: dict[str, Any], record: FitRecord) -> None:
    """Store `record` in the `hardware` dict that each checkpoint saves."""
    hardware[_KEY] = asdict(record)


def leave_note(out: Path, rank: int, record: FitRecord) -> None:
    """Write `record` to a file in the output folder, for the rerun of a run that has run out of memory."""
    (out / _NOTE.format(rank)).write_text(json.dumps(asdict(record)))


def remove_notes(out: Path) -> None:
    """Delete the files that `leave_note` has written to the output folder."""
    for path in out.glob(_NOTE.format("*")):
        path.unlink(missing_ok=True)
