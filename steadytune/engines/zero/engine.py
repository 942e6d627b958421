"""DeepSpeed ZeRO-1, -2 and -3, with or without offload."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...config import Config
from ...data.batching.pack import Pack
from ...distributed.world import World
from ...model.architecture import blocks
from ...model.kernels.linear_layers import is_plain_lora
from ...model.lora.experts import adapted_experts
from ...model.objective import Objective
from ...model.parameters import DTYPES, trainable_parameters
from ...optimizers import adamw
from ...schedule import Plan
from ...state import Counters, Kind, Slice
from .. import interface
from ..interface import Engine, Update, smallest_loss_scale_error
from ..layout import Layout
from . import config as zero_config
from . import internals
from .config import value_at

_PERSISTENCE = "stage3_param_persistence_threshold"
_LARGEST_BUCKET = 500_000_000  # Elements. This is DeepSpeed's default size.


def import_deepspeed(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # It would take a GPU that --use_cpu declines.
    import deepspeed

    if device.type == "cpu":
        internals.skip_shared_memory_extension()
    return deepspeed


class ZeroEngine(Engine):
    replica = (0, 1)

    def __init__(self, objective: Objective, config: Config, plan: Plan, world: World, layout: Layout) -> None:
        deepspeed = import_deepspeed(world.device)
        # DeepSpeed takes its device from this, and a caller of the API may have chosen another.
        if world.device.type == "cuda":
            os.environ["LOCAL_RANK"] = str(world.device.index or 0)
        os.environ.setdefault("LOCAL_RANK", "0")
        self._objective, self._world, self._fp16 = objective, world, config.fp16
        self._layout, self._parameters = layout, trainable_parameters(objective.model)
        self._gathered = ExitStack()  # Open while weights are gathered once a step.
        self._keep_gradients = False
        self._unreduced: ExitStack | None = None  # Open during a step whose gradients are reduced at its end.
        dtype = DTYPES[config.precision]
        originals = interface.rounded_by(dtype, self._parameters)
        units = blocks(objective.inner)
        settings = _settings(layout, config, objective.inner.config.get_text_config().hidden_size, units)
        deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False)
        internals.use_default_group()

        gathered = units if layout.stage == 3 and _can_gather_whole(units, settings) else []
        if gathered:
            for unit in gathered:
                _gather_whole(unit)
            if layout.zero_settings["zero_optimization"].get(_PERSISTENCE) == "auto":
                # Norms come with their block. Kept whole, each would cost a collective of its own after every step.
                settings["zero_optimization"][_PERSISTENCE] = 0
        elif layout.stage == 3:
            for experts in adapted_experts(objective):
                _gather_whole(experts)
        buffers = {buffer: buffer.data for buffer in objective.buffers()}
        # `zero.Init` replaces this for the whole process, by a version that does not keep a gathered weight alive.
        self._stock_linear = nn.functional.linear
        partition = _partitioner(deepspeed, settings, dtype) if layout.stage == 3 else None
        for parameter in objective.parameters():
            if parameter.is_floating_point():
                # A copy, because DeepSpeed broadcasts into the tensor, which may be mapped from the model's file.
                parameter.data = interface.move_and_cast(parameter.data, world.device, dtype, copy=True)
            if partition:
                partition([parameter])
        for wrapper in _reading_inner_weights(objective, gathered) if partition else ():
            for parameter in wrapper.parameters():
                deepspeed.zero.register_external_parameter(wrapper, parameter)
        optimizer = adamw.torch_adamw(self._parameters.values(), plan)
        self._engine, self._zero, *_ = deepspeed.initialize(model=objective, optimizer=optimizer, config=settings)
        for buffer, values in buffers.items():
            buffer.data = values.to(world.device)  # RoPE frequencies must stay in fp32.
        self._adam = self._zero.optimizer
        adamw.create_moments(self._adam, internals.masters(self._zero))
        interface.write_weights(self.slices("weight"), originals)

    def keep_between_micro_batches(self, weights: bool, gradients: bool) -> None:
        self._gathered.close()
        if weights and self._layout.stage == 3:
            self._gathered.enter_context(internals.keeping_weights_gathered(self._zero, self._objective.parameters()))
        self._keep_gradients = gradients

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Run a micro-batch forward and backward, accumulating its gradient, and return `weight` times its loss."""
        factor = weight * self._world.size  # Ranks are averaged.
        if self._keep_gradients and not last and not self._unreduced:
            self._unreduced = ExitStack()
            self._unreduced.enter_context(self._engine.coalesce_grad_reduction())
        self._engine.set_gradient_accumulation_boundary(last)
        loss = self._engine(pack.to(self._world.device), factor * (self._zero.loss_scale if self._fp16 else 1))
        self._engine.backward(loss * factor)
        if self._unreduced and last:
            self._unreduced.close()
            self._unreduced = None
        elif not self._unreduced and not last:
            self._engine.step()  # Between boundaries this only counts the micro-batch.
        return loss.detach() * weight

    def update(self, loss: torch.Tensor, learning_rate: float) -> Update:
        """Take DeepSpeed's optimizer step, unless the summed loss is not finite. Return loss and gradient norm."""
        total = self._world.all_reduce_sum(loss).item()
        if not math.isfinite(total):
            return Update(total, math.nan)
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        try:
            with interface.optimizer_threads(self._layout.offload_optimizer):
                self._engine.step()
        except Exception as error:  # DeepSpeed raises a plain Exception for this.
            raise smallest_loss_scale_error() if "loss scale already at minimum" in str(error) else error from None
        norm = math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())
        return Update(total, norm if norm >= 0 else math.inf)  # DeepSpeed reports a norm that is not finite as -1.

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        return interface.infer(self._objective, lambda: self._engine(work))

    def slices(self, kind: Kind) -> Iterator[Slice]:
        """Yield this rank's shard of each trained parameter's weight or Adam moment, to read or to write."""
        return internals.slices(self._zero, self._parameters, kind, self._world.rank)

    def counters(self) -> Counters:
        steps = max(int(state["step"]) for state in self._adam.state.values())
        return Counters(steps, internals.loss_scale(self._zero) if self._fp16 else None)

    def finish_restore(self, counters: Counters) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(counters.adam_step)
        if self._fp16 and counters.loss_scale:
            internals.set_loss_scale(self._zero, counters.loss_scale)
        internals.refresh_working_weights(self._zero)

    def close(self) -> None:
        self._engine.destroy()
        nn.functional.linear = self._stock_linear


def with_block_buckets(settings: Mapping[str, Any], block: int, block_trained: int, hidden_size: int) -> dict[str, Any]:
    """Return `settings` with each "auto" bucket large enough for a block of that many parameters.

    Left alone, ZeRO gathers and reduces one matrix at a time.
    """
    zero = dict(settings["zero_optimization"])
    for key, size in {"reduce_bucket_size": block_trained, "stage3_prefetch_bucket_size": block}.items():
        if zero.get(key) == "auto":
            zero[key] = min(max(size, hidden_size**2), _LARGEST_BUCKET)
    if zero.get(_PERSISTENCE) == "auto":
        zero[_PERSISTENCE] = 10 * hidden_size
    return {**settings, "zero_optimization": zero}


def _can_gather_whole(blocks: Sequence[nn.Module], settings: Mapping[str, Any]) -> bool:
    """Return whether ZeRO-3 can gather each block as one leaf module, under the config's own settings and limits."""
    leaf_keys = ("leaf_module", "stage3_module_granularity_threshold")
    if any(value_at(settings, f"zero_optimization.{key}") for key in leaf_keys):
        return False
    allowed = float(value_at(settings, "zero_optimization.stage3_max_live_parameters") or 1e9)
    if any(sum(parameter.numel() for parameter in block.parameters()) > allowed for block in blocks):
        return False
    parameters = [parameter for block in blocks for parameter in block.parameters()]
    if len(set(parameters)) < len(parameters):  # A weight that two blocks share would be reduced twice.
        return False
    # DeepSpeed's hooks see positional arguments only, and these blocks promise to take their input as one.
    return all(isinstance(block, GradientCheckpointingLayer) for block in blocks)


def _gather_whole(block: nn.Module) -> None:
    """Make `block` a ZeRO-3 leaf module, whose weights are gathered together. Call it before `deepspeed.initialize`."""
    from deepspeed.utils.z3_leaf_module import set_z3_leaf_module

    set_z3_leaf_module(block, True)
    if any(parameter.requires_grad for parameter in block.parameters()):
        block.register_forward_pre_hook(_require_input_gradient)


def _require_input_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make a block's input require a gradient, since DeepSpeed reduces a leaf module when that one is ready.

    Behind a frozen embedding there is no such gradient, and it would reduce zeros before the block's backward pass.
    """
    hidden, *others = inputs
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return hidden, *others


def _settings(layout: Layout, config: Config, hidden_size: int, units: list[nn.Module]) -> dict[str, Any]:
    """Return the DeepSpeed config with its "auto" values filled in, and buckets sized to the model's blocks."""
    block = max((sum(each.numel() for each in unit.parameters()) for unit in units), default=0)
    trained = max((sum(each.numel() for each in trainable_parameters(unit).values()) for unit in units), default=0)
    return zero_config.resolve(with_block_buckets(layout.zero_settings, block, trained, hidden_size), config)


def _partitioner(deepspeed: Any, settings: dict[str, Any], dtype: torch.dtype) -> Callable[[list[Any]], None]:
    """Return a function that partitions parameters for ZeRO-3, so that each is cut before the next is read."""
    seed: Any = nn.ParameterList([torch.zeros(1, dtype=dtype)])
    deepspeed.zero.Init(module=seed, config_dict_or_path=settings, dtype=dtype)
    return seed[0].convert_to_zero_parameters


def _reading_inner_weights(objective: Objective, gathered: list[nn.Module]) -> list[nn.Module]:
    """Return peft's wrappers that read weights without calling their modules, outside the `gathered` blocks."""
    inside = {module for unit in gathered for module in unit.modules()}
    wrappers = [each for each in objective.modules() if hasattr(each, "token_adapter") or is_plain_lora(each)]
    return [wrapper for wrapper in wrappers if wrapper not in inside]
