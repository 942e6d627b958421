"""Everything that describes a run. Each field is also a command-line flag of the same name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from math import isfinite
from os import PathLike, fspath
from typing import Any, Literal

from .errors import UserError

Precision = Literal["fp32", "bf16", "fp16"]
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


def _flag(default: Any, text: str, *aliases: str, **rules: Any) -> Any:
    """A field with its help text. Rules: `choices`, `least`, `below`, and `group`, which opens a help section."""
    return field(default=default, metadata={"help": text, "aliases": aliases, **rules})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings. Paths may be `Path` objects, and a field that holds several values also takes a single one."""

    model_name_or_path: str = _flag("", "Model folder or Hub name.", group="Model")
    tokenizer_name: str | None = _flag(None, "Tokenizer, if not the model's own.", "tokenizer_path")
    config_name: str | None = _flag(None, "Model configuration, if not the model's own.")
    cache_dir: str | None = _flag(None, "Folder for downloads and tokenized data.")
    trust_remote_code: bool = _flag(False, "Run the code that ships with the model.")
    use_special_tokens: bool = _flag(
        False, "Add Self-RAG's reflection tokens and mask retrieved passages.", "use_special_token"
    )
    add_tokens: tuple[str, ...] = _flag((), "Tokens to add to the vocabulary.")

    data_path: tuple[str, ...] = _flag((), "Training files or folders.", "train_file", group="Data")
    dataset_name: str | None = _flag(None, "A `datasets` name to train on.")
    dataset_config_name: str | None = _flag(None, "That dataset's configuration.")
    eval_data_path: tuple[str, ...] = _flag((), "Evaluation files or folders.")
    eval_fraction: float = _flag(0.0, "Share of the training rows to hold out for evaluation.", least=0, below=1)
    template: str = _flag("auto", "auto, vicuna, selfrag, selfrag_critic, tokenizer, or a Jinja file.")
    model_max_length: int | None = _flag(
        None, "Tokens kept from the start of an example: 2048, or the context if shorter.", "max_seq_length", least=2
    )
    skip_bad_rows: bool = _flag(False, "Drop and count bad rows instead of stopping.")
    preprocessing_num_workers: int | None = _flag(None, "Most processes that tokenize: one per core.", least=1)
    overwrite_cache: bool = _flag(False, "Tokenize again even if the cache has this data.")

    per_device_train_batch_size: int = _flag(
        8, "A micro-batch holds at most this many times the max length in tokens.", least=1, group="Batch and schedule"
    )
    gradient_accumulation_steps: int = _flag(1, "Global batch = per-device batch x this x ranks.", least=1)
    num_train_epochs: float = _flag(3.0, "Passes over the data.", least=0)
    max_steps: int = _flag(-1, "Number of updates; overrides the epochs when positive.", "max_train_steps")
    learning_rate: float = _flag(5e-5, "Peak learning rate.", least=0)
    lr_scheduler_type: str = _flag("linear", "Schedule after the warm-up.", choices=_SCHEDULES)
    lr_scheduler_kwargs: Mapping[str, Any] | None = _flag(None, "The schedule's own arguments, as JSON.")
    warmup_steps: float = _flag(0, "Warm-up updates; below 1, a share of all updates.", "num_warmup_steps", least=0)
    warmup_ratio: float = _flag(0.0, "Warm-up as a share of all updates, unless --warmup_steps is set.", least=0)
    seed: int = _flag(42, "Seeds data order, dropout and new weights.", least=0, below=2**32)
    data_seed: int | None = _flag(None, "Seeds data order and the held-out split instead of --seed.", least=0)

    weight_decay: float = _flag(0.0, "AdamW's decay; norms and biases get none.", least=0, group="Optimizer")
    adam_beta1: float = _flag(0.9, "Decay of Adam's first moment.", least=0, below=1)
    adam_beta2: float = _flag(0.999, "Decay of Adam's second moment.", least=0, below=1)
    adam_epsilon: float = _flag(1e-8, "Adam's epsilon.", least=0)
    max_grad_norm: float = _flag(1.0, "Clip the gradient to this norm; 0 turns clipping off.", least=0)

    bf16: bool = _flag(False, "Compute in bfloat16, on fp32 master weights.", group="Hardware")
    fp16: bool = _flag(False, "Compute in float16 with loss scaling, on fp32 master weights.")
    tf32: bool | None = _flag(None, "Let fp32 matrix products use TF32 on GPUs that have it.")
    deepspeed: str | None = _flag(None, "DeepSpeed configuration file.")
    fsdp: str = _flag("", 'FSDP2 options, such as "full_shard auto_wrap" or "full_shard auto_wrap offload".')
    fsdp_transformer_layer_cls_to_wrap: tuple[str, ...] = _flag((), "Classes that FSDP2 shards: the model's blocks.")
    gradient_checkpointing: bool = _flag(
        False, "Recompute activations in the backward pass to save memory.", "activation_checkpointing"
    )
    flash_attn: bool = _flag(False, "Prefer flash-attn's kernel to torch's.", "use_flash_attn")
    share_prefixes: bool = _flag(True, "Compute tokens that examples begin with in common only once.")
    fused_kernels: bool = _flag(True, "Run norms, rotary embedding, SwiGLU and the loss on fused kernels.")
    cuda_graphs: bool = _flag(False, "Accepted, and has no effect.")
    use_cpu: bool = _flag(False, "Train on the CPU even if there is a GPU.", "no_cuda")
    ddp_find_unused_parameters: bool = _flag(False, "Let DDP train a model that skips some parameters.")
    ddp_timeout: int = _flag(1800, "Seconds that a rank waits for the others within a step.", least=1)

    use_lora: bool = _flag(False, "Train a LoRA adapter; --lora_r and --q_lora imply it.", group="LoRA")
    lora_r: int | None = _flag(None, "Adapter rank: 16.", "lora_rank", least=1)
    lora_alpha: float = _flag(32.0, "Adapter scale, divided by the rank.", least=0)
    lora_dropout: float = _flag(0.0, "Dropout on the adapter's input.", least=0, below=1)
    lora_target_modules: tuple[str, ...] = _flag((), "Layers to adapt: all linear layers of the blocks.")
    lora_bias: str = _flag("none", "Biases that train too.", choices=("none", "all", "lora_only"))
    q_lora: bool = _flag(False, "Hold the frozen base in 4 bits.")
    merge_lora: bool = _flag(False, "Also write the base with the adapter merged in, to OUT/merged.")

    output_dir: str = _flag("", "Folder for checkpoints, logs and the final model (OUT).", group="Checkpoints")
    save_strategy: str = _flag("steps", "When to save a checkpoint.", choices=_STRATEGIES)
    save_steps: float = _flag(500, "Updates between checkpoints; below 1, a share of all updates.", least=0)
    save_total_limit: int | None = _flag(None, "Keep only this many of the newest checkpoints.", least=0)
    resume_from_checkpoint: str | None = _flag(None, "Resume from this folder, not the newest checkpoint in OUT.")
    init_from_checkpoint: str | None = _flag(None, "Start a new run from this checkpoint's weights.")

    eval_strategy: str | None = _flag(
        None,
        "When to evaluate: each epoch if there is evaluation data.",
        "evaluation_strategy",
        choices=_STRATEGIES,
        group="Evaluation and logs",
    )
    eval_steps: float | None = _flag(None, "Updates between evaluations: --logging_steps.", least=0)
    eval_on_start: bool = _flag(False, "Evaluate before the first update too.")
    per_device_eval_batch_size: int = _flag(8, "As --per_device_train_batch_size, for evaluation.", least=1)
    logging_strategy: str = _flag("steps", "When to log.", choices=_STRATEGIES)
    logging_steps: float = _flag(500, "Updates between log entries; below 1, a share of all updates.", least=0)
    logging_first_step: bool = _flag(False, "Log the first update too.")
    report_to: tuple[str, ...] = _flag((), "Trackers: tensorboard, wandb, mlflow, all or none.")
    with_tracking: bool = _flag(False, "Use every installed tracker unless --report_to names some.")
    logging_dir: str | None = _flag(None, "Folder for TensorBoard's files: OUT/runs.")
    run_name: str | None = _flag(None, "The run's name in wandb and MLflow.")
    disable_tqdm: bool = _flag(False, "Print plain lines on a terminal too.")
    sample_prompts: tuple[str, ...] = _flag((), "Prompts to answer during training, or a file with one per line.")
    sample_max_new_tokens: int = _flag(64, "Longest sample answer, in tokens.", least=1)

    dry_run: bool = _flag(False, "Check flags and data and print the plan, without loading weights.", group="Preflight")
    dump_labels: str | None = _flag(None, "With --dry_run: write each example's ids and labels to this file.")
    plan_gpus: int | None = _flag(None, "With --dry_run: plan for this many GPUs.", least=1)
    plan_gpu_memory: float | None = _flag(None, "With --dry_run: plan for GPUs of this many GB.", least=1)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = _normalise(getattr(self, spec.name), several=isinstance(spec.default, tuple))
            object.__setattr__(self, spec.name, value)
            if value is not None:
                _check_rules(spec.name, value, spec.metadata)
        for broken, message in self._conflicts():
            if broken:
                raise UserError(message)

    def _conflicts(self) -> list[tuple[object, str]]:
        of_lora = ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_bias", "merge_lora")
        lora_flags = [f"--{name}" for name in of_lora if getattr(self, name) != getattr(Config, name)]
        return [
            (not self.model_name_or_path, "--model_name_or_path is required."),
            (not (self.data_path or self.dataset_name), "Name the training data with --data_path or --dataset_name."),
            (self.data_path and self.dataset_name, "Give --data_path or --dataset_name, not both."),
            (self.dataset_config_name and not self.dataset_name, "--dataset_config_name needs --dataset_name."),
            (not (self.output_dir or self.dry_run), "--output_dir is required."),
            (self.eval_data_path and self.eval_fraction, "Give --eval_data_path or --eval_fraction, not both."),
            (self.bf16 and self.fp16, "Give --bf16 or --fp16, not both."),
            (self.deepspeed and self.fsdp, "Give --deepspeed or --fsdp, not both."),
            (self.max_steps <= 0 and not self.num_train_epochs, "--num_train_epochs must be above 0."),
            (self.warmup_ratio > 1, "--warmup_ratio must be at most 1."),
            (self.save_strategy == "steps" and not self.save_steps, "--save_steps must be above 0."),
            (self.logging_strategy == "steps" and not self.logging_steps, "--logging_steps must be above 0."),
            (self.dump_labels and not self.dry_run, "--dump_labels needs --dry_run."),
            (
                (self.plan_gpus or self.plan_gpu_memory) and not self.dry_run,
                "--plan_gpus and --plan_gpu_memory need --dry_run.",
            ),
            (
                self.q_lora and self.lora_bias != "none",
                "--lora_bias cannot train under --q_lora: bitsandbytes would round the biases to 16 bits in place.",
            ),
            (lora_flags and not self.lora, f"Give --use_lora or --lora_r with {', '.join(lora_flags)}."),
            (
                self.resume_from_checkpoint and self.init_from_checkpoint,
                "Give --resume_from_checkpoint or --init_from_checkpoint, not both.",
            ),
        ]

    @property
    def precision(self) -> Precision:
        return "bf16" if self.bf16 else "fp16" if self.fp16 else "fp32"

    @property
    def lora(self) -> bool:
        return self.use_lora or self.q_lora or self.lora_r is not None

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed


def _normalise(value: Any, several: bool) -> Any:
    if several:
        return tuple(map(fspath, [value] if isinstance(value, str | PathLike) else value or ()))
    return fspath(value) if isinstance(value, PathLike) else value


def _check_rules(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if "choices" in rules and value not in rules["choices"]:
        raise UserError(f"--{name} {value} is not supported. Choose from: {', '.join(rules['choices'])}.")
    if "least" in rules and not (isfinite(value) and value >= rules["least"]):
        raise UserError(f"--{name} must be at least {rules['least']}, not {value}.")
    if "below" in rules and value >= rules["below"]:
        raise UserError(f"--{name} must be below {rules['below']}, not {value}.")
