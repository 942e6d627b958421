"""The flags of a run's course: batch, schedule, optimizer, checkpoints, evaluation, logs, dry run and export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .declaration import flag

EXPORT_DTYPES = ("auto", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32")
_STRATEGIES = ("no", "steps", "epoch")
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


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    output_dir: str = flag(
        "", "Folder for checkpoints, logs and the final model (OUT).", written=True, group="Checkpoints"
    )
    save_strategy: str = flag("steps", "When to save a checkpoint.", choices=_STRATEGIES)
    save_steps: float = flag(500, "Updates between checkpoints; below 1, a share of all updates.", least=0)
    save_minutes: float = flag(30, "Also save this many minutes after the last save; 0 turns that off.", least=0)
    save_total_limit: int | None = flag(None, "Keep only this many checkpoints: the newest, and the best.", least=0)
    background_save: bool = flag(True, "Write checkpoints while training goes on, from a copy in host memory.")
    check_disk_space: bool = flag(True, "Stop at the start if the disk is too small for the checkpoints and the model.")
    resume_from_checkpoint: str | None = flag(None, "Resume from this folder, not the newest checkpoint in OUT.")
    init_from_checkpoint: str | None = flag(None, "Start a new run from this checkpoint's weights.")

    eval_strategy: str | None = flag(
        None,
        "When to evaluate. Defaults to each epoch if there is evaluation data.",
        "evaluation_strategy",
        choices=_STRATEGIES,
        group="Evaluation and logs",
    )
    eval_steps: float | None = flag(None, "Updates between evaluations. Defaults to --logging_steps.", least=0)
    eval_on_start: bool = flag(False, "Evaluate before the first update too.")
    load_best_model_at_end: bool = flag(False, "Export the weights with the lowest evaluation loss, not the last ones.")
    allow_lost_best: bool = flag(False, "If the best evaluation has no good checkpoint, export the best that has one.")
    metric_for_best_model: str | None = flag(None, "Metric that picks the best model. Must be eval_loss.")
    greater_is_better: bool | None = flag(None, "Must stay False, since the metric is a loss.")
    early_stopping_patience: int | None = flag(None, "Stop after this many evaluations with no new best.", least=1)
    per_device_eval_batch_size: int = flag(8, "As --per_device_train_batch_size, for evaluation.", least=1)
    logging_strategy: str = flag("steps", "When to log.", choices=_STRATEGIES)
    logging_steps: float = flag(500, "Updates between log entries; below 1, a share of all updates.", least=0)
    logging_first_step: bool = flag(False, "Log the first update too.")
    report_to: tuple[str, ...] = flag((), "Trackers: tensorboard, wandb, mlflow, all or none.")
    with_tracking: bool = flag(False, "Use every installed tracker unless --report_to names some.")
    logging_dir: str | None = flag(None, "TensorBoard's folder. Defaults to OUT/runs.", written=True)
    run_name: str | None = flag(None, "The run's name in wandb and MLflow.")
    disable_tqdm: bool = flag(False, "Print plain lines on a terminal too.")
    sample_prompts: tuple[str, ...] = flag((), "Prompts to answer during training, or a file with one per line.")
    sample_max_new_tokens: int = flag(64, "Longest sample answer, in tokens.", least=1)

    dry_run: bool = flag(False, "Check flags and data and print the plan, without loading weights.", group="Preflight")
    dump_labels: str | None = flag(
        None, "With --dry_run: write each example's ids and labels to this file.", written=True
    )
    plan_gpus: int | None = flag(None, "With --dry_run: plan for this many GPUs.", least=1)
    plan_gpu_memory: float | None = flag(None, "With --dry_run: plan for GPUs of this many GB.", least=1)

    @property
    def eval_schedule(self) -> tuple[str, float]:
        """Return the strategy and the interval of the evaluations, with their defaults filled in."""
        return self.eval_strategy or ("steps" if self.eval_steps else "epoch"), self.eval_steps or self.logging_steps

    @property
    def needs_evaluation(self) -> bool:
        """Return whether a flag needs evaluation losses: best-model export or early stopping."""
        return self.load_best_model_at_end or self.early_stopping_patience is not None

    @property
    def saves_by_time(self) -> bool:
        return self.save_strategy != "no" and self.save_minutes > 0

    @property
    def plans_for_another_machine(self) -> bool:
        """Return whether the dry run plans for GPUs that the flags describe."""
        return bool(self.plan_gpus or self.plan_gpu_memory)

    def _check_run(self, asks_for: Callable[[str], bool]) -> None:
        """Raise if the flags of saving, logging, evaluation or the dry run contradict one another."""
        if self.save_strategy == "no" and asks_for("save_minutes"):
            raise UserError(
                "--save_minutes asks for checkpoints, and --save_strategy no for none. Give --save_strategy steps or "
                "epoch, or --save_minutes 0."
            )
        if self.save_strategy == "steps" and not self.save_steps:
            raise UserError("--save_steps must be above 0.")
        if self.logging_strategy == "steps" and not self.logging_steps:
            raise UserError("--logging_steps must be above 0.")
        if self.load_best_model_at_end and self.save_strategy == "no":
            raise UserError("--load_best_model_at_end reads a checkpoint, so --save_strategy cannot be no.")
        if self.needs_evaluation and self.eval_strategy == "no":
            raise UserError(
                "--load_best_model_at_end and --early_stopping_patience need an --eval_strategy other than no."
            )
        if self.needs_evaluation and (
            self.metric_for_best_model not in (None, "eval_loss", "loss") or self.greater_is_better
        ):
            raise UserError(
                "The best model is the one with the lowest eval_loss, and no other metric is computed. Drop "
                "--metric_for_best_model and --greater_is_better."
            )
        if self.dump_labels and not self.dry_run:
            raise UserError("--dump_labels needs --dry_run.")
        if self.plans_for_another_machine and not self.dry_run:
            raise UserError("--plan_gpus and --plan_gpu_memory need --dry_run.")


@dataclass(frozen=True, kw_only=True)
class ExportFlags:
    export_dtype: str = flag(
        "auto",
        "dtype of the exported model, or of the adapter if no whole model is written. auto is the base's dtype, or "
        "float32 for an adapter and where rounding would cost over a tenth of the run's gain.",
        choices=EXPORT_DTYPES,
        group="Export and upload",
    )
    push_to_hub: bool = flag(False, "Upload the final model and its card, but no checkpoint or log.")
    hub_model_id: str | None = flag(None, "The repository, as NAME or OWNER/NAME. Defaults to OUT's name.")
    hub_revision: str | None = flag(None, "The branch to upload to. Defaults to main.")
    hub_private_repo: bool | None = flag(None, "False allows a public repository, and makes a new one public.")
    hub_overwrite: bool = flag(False, "Replace a model in the repository that this run did not upload.")
    hub_token: str | None = flag(None, "A write token. Defaults to HF_TOKEN, or `hf auth login`'s.", secret=True)
