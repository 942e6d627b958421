"""The flags of what a run saves, measures and reports: checkpoints, evaluation, logs, the dry run and the export."""

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import UserError
from .declaration import flag

EXPORT_DTYPES = ("auto", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32")
_STRATEGIES = ("no", "steps", "epoch")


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
