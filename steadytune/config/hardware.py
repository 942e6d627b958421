"""The flags that change time and memory, and the result only by rounding."""

from dataclasses import dataclass
from typing import Literal

from ..errors import UserError
from .declaration import flag

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class HardwareFlags:
    bf16: bool = flag(False, "Compute in bfloat16, on fp32 master weights.", group="Hardware")
    fp16: bool = flag(False, "Compute in float16 with loss scaling, on fp32 master weights.")
    tf32: bool | None = flag(None, "Let fp32 matrix products use TF32 on GPUs that have it.")
    deepspeed: str | None = flag(None, "DeepSpeed configuration file.")
    fsdp: str = flag("", 'FSDP2 options, such as "full_shard auto_wrap" or "full_shard auto_wrap offload".')
    fsdp_transformer_layer_cls_to_wrap: tuple[str, ...] = flag((), "Classes that FSDP2 shards: the model's blocks.")
    gradient_checkpointing: bool = flag(
        False, "Recompute activations in the backward pass to save memory.", "activation_checkpointing"
    )
    flash_attn: bool = flag(False, "Prefer flash-attn's kernel to torch's.", "use_flash_attn")
    share_prefixes: bool = flag(True, "Compute tokens that examples begin with in common only once.")
    fused_kernels: bool = flag(True, "Run norms, rotary embedding, SwiGLU and the loss on fused kernels.")
    cuda_graphs: bool = flag(False, "Accepted, and has no effect.")
    use_cpu: bool = flag(False, "Train on the CPU even if there is a GPU.", "no_cuda")
    ddp_find_unused_parameters: bool = flag(False, "Let DDP train a model that skips some parameters.")
    ddp_timeout: int = flag(1800, "Seconds that a rank waits for the others within a step.", least=1)

    @property
    def precision(self) -> Precision:
        if self.bf16:
            return "bf16"
        return "fp16" if self.fp16 else "fp32"

    def _check_hardware(self) -> None:
        if self.bf16 and self.fp16:
            raise UserError("Give --bf16 or --fp16, not both.")
        if self.deepspeed and self.fsdp:
            raise UserError("Give --deepspeed or --fsdp, not both.")
