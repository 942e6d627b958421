"""The flags of the batch, the schedule, the loss and the optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .declaration import flag

_SCHEDULES = (
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
)
_FULL_ADAMW = (
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_hf",
    "adamw_apex_fused",
    "adamw_torch_xla",
    "adamw_torch_npu_fused",
    "adamw_anyprecision",
    "paged_adamw_32bit",
)
_LEAN_ADAMW = ("lean", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "adamw_torch_4bit")


@dataclass(frozen=True, kw_only=True)
class OptimizationFlags:
    per_device_train_batch_size: int = flag(
        8,
        "Examples per rank. Without --auto_fit, a micro-batch holds up to this x the max length in tokens.",
        least=1,
        group="Batch and schedule",
    )
    gradient_accumulation_steps: int = flag(1, "Global batch = per-device batch x this x ranks.", least=1)
    global_batch_size: int | None = flag(
        None, "Examples per update, on any number of ranks. Overrides --gradient_accumulation_steps.", least=1
    )
    num_train_epochs: float = flag(3.0, "Passes over the data.", least=0)
    max_steps: int = flag(-1, "Number of updates; overrides the epochs when positive.", "max_train_steps")
    learning_rate: float = flag(5e-5, "Peak learning rate.", least=0)
    lr_scheduler_type: str = flag("linear", "Learning rate schedule after the warm-up.", choices=_SCHEDULES)
    lr_scheduler_kwargs: Mapping[str, Any] | None = flag(None, "The schedule's own arguments, as JSON.")
    warmup_steps: float = flag(0, "Warm-up updates; below 1, a share of all updates.", "num_warmup_steps", least=0)
    warmup_ratio: float = flag(0.0, "Warm-up as a share of all updates, unless --warmup_steps is set.", least=0)
    seed: int = flag(42, "Seeds data order, dropout and new weights.", least=0, below=2**32)
    data_seed: int | None = flag(None, "Seeds data order and the held-out split instead of --seed.", least=0)

    objective: str = flag(
        "sft",
        'sft learns the answers. dpo learns to prefer each row\'s "chosen" to its "rejected"; its batch counts pairs.',
        choices=("sft", "dpo"),
        group="Loss",
    )
    beta: float = flag(0.1, "DPO's beta. A higher one keeps the model closer to where it began.", least=0)

    optim: str = flag(
        "adamw_torch",
        "AdamW in fp32 takes 16 bytes per trained parameter. `lean` and the 8-bit names take 9 with --bf16.",
        choices=(*_FULL_ADAMW, *_LEAN_ADAMW),
        group="Optimizer",
    )
    weight_decay: float = flag(0.0, "AdamW's weight decay; norms and biases get none.", least=0)
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.", least=0, below=1)
    adam_beta2: float = flag(0.999, "Decay of Adam's second moment.", least=0, below=1)
    adam_epsilon: float = flag(1e-8, "Adam's epsilon.", least=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 turns clipping off.", least=0)

    @property
    def order_seed(self) -> int:
        """Return the seed of the data order: --data_seed, or else --seed."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def lean_optimizer(self) -> bool:
        """Return whether --optim asks for AdamW with 8-bit moments. ZeRO runs the fp32 one anyway."""
        return self.optim in _LEAN_ADAMW

    def global_batch(self, ranks: int) -> int:
        """Return the number of examples per update on `ranks` ranks."""
        return self.global_batch_size or self.per_device_train_batch_size * self.gradient_accumulation_steps * ranks

    def _check_optimization(self) -> None:
        """Raise if the run would have no steps, or its warm-up ratio is above 1."""
        if self.max_steps <= 0 and not self.num_train_epochs:
            raise UserError("--num_train_epochs must be above 0.")
        if self.warmup_ratio > 1:
            raise UserError("--warmup_ratio must be at most 1.")
