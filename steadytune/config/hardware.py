"""The flags that change time and memory, and the result only by rounding."""

from dataclasses import dataclass
from typing import Literal

from .declaration import flag

Precision = Literal["fp32", "bf16", "fp16"]
# In the order in which torch numbers them.
FSDP_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")


@dataclass(frozen=True, kw_only=True)
class HardwareFlags:
    bf16: bool = flag(False, "Compute in bfloat16, on fp32 master weights.", group="Hardware")
    fp16: bool = flag(False, "Compute in float16 with loss scaling, on fp32 master weights.")
    tf32: bool | None = flag(None, "Let fp32 matmuls use TF32 on GPUs that have it.")
    deepspeed: str | None = flag(None, "DeepSpeed file, or a bundled one: zero2, zero3 or zero3_offload.")
    fsdp: str = flag("", 'FSDP2 options, such as "full_shard auto_wrap" or "full_shard auto_wrap offload".')
    fsdp_transformer_layer_cls_to_wrap: tuple[str, ...] = flag((), "Classes for FSDP2 to wrap. Defaults to the blocks.")
    gradient_checkpointing: bool = flag(
        False,
        "Activation checkpointing, to save memory. With --auto_fit, only on as many blocks as needed.",
        "activation_checkpointing",
    )
    tiled_mlp: bool = flag(
        False, "Also run the MLPs and norms in tiles along the sequence; with --auto_fit, only if needed."
    )
    activation_offloading: bool = flag(
        False, "Also offload checkpointed activations to host memory; with --auto_fit, only if needed."
    )
    auto_fit: bool | None = flag(
        None,
        "Measure the memory, and choose the fastest micro-batch size, activation checkpointing and sharding that fit. "
        "On in `steadytune train` and train_mem.py, and with --memory_limit.",
        "auto_find_batch_size",
    )
    memory_limit: float | None = flag(
        None, "GB of GPU memory (on a CPU, of RAM) that --auto_fit may use on each rank.", least=0.001
    )
    flash_attn: bool = flag(False, "Prefer flash-attn's attention kernel to torch's.", "use_flash_attn")
    share_prefixes: bool = flag(True, "Compute a prefix that several examples share only once.")
    fused_kernels: bool = flag(
        True, "Run linear layers, experts, norms, MLPs, recurrent layers, the loss and more on fused kernels."
    )
    cuda_graphs: bool = flag(True, "Replay small micro-batches as CUDA graphs, on one GPU or under DDP with LoRA.")
    use_cpu: bool = flag(False, "Train on the CPU even if there is a GPU.", "no_cuda")
    ddp_find_unused_parameters: bool = flag(False, "Has no effect: DDP always allows unused parameters.")
    ddp_timeout: int = flag(1800, "Seconds that a rank waits for one that makes no progress.", least=1)

    @property
    def precision(self) -> Precision:
        if self.bf16:
            return "bf16"
        return "fp16" if self.fp16 else "fp32"

    @property
    def auto_fits(self) -> bool:
        """Return whether --auto_fit is on, which --memory_limit implies."""
        return self.memory_limit is not None if self.auto_fit is None else self.auto_fit

    @property
    def checkpoints_activations(self) -> bool:
        """Return whether a flag asks for activation checkpointing, as tiling and offloading do too."""
        return self.gradient_checkpointing or self.tiled_mlp or self.activation_offloading

    @property
    def block_classes(self) -> tuple[str, ...]:
        """Return the names of the classes for FSDP2 to wrap. They count only if --fsdp is given."""
        return self.fsdp_transformer_layer_cls_to_wrap if self.fsdp else ()
