"""The trainers that benchmarks compare. Each runs in processes of its own, and tells a clock of its steps."""

import inspect
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch

from benchmarks.common import memory
from steadytune import Config

Rows = list[dict[str, list[int]]]
_LORA = {"r": 16, "lora_alpha": 32}


@dataclass(frozen=True)
class Setting:
    """Written as the per-device batch and then any of the options, such as 16,padding_free,recompute."""

    micro_batch: int
    recompute: bool = False
    padding_free: bool = False
    flash: bool = False
    liger: bool = False
    varlen: bool = False  # With padding_free: torch's variable-length kernel.
    compiled: bool = False  # These two are TRL's.
    precompute: bool = False  # DPO's reference, before step 1.
    unfused: bool = False  # These two are steadytune's.
    auto_fit: bool = False

    @classmethod
    def parse(cls, text: str) -> "Setting":
        size, *options = text.split(",")
        return cls(int(size), **dict.fromkeys(options, True))

    def within(self, examples: int) -> "Setting":
        return replace(self, micro_batch=min(self.micro_batch, examples))

    def __str__(self) -> str:
        return ",".join([str(self.micro_batch), *(name for name, value in vars(self).items() if value is True)])


AUTO_FIT = Setting(1, recompute=True, auto_fit=True)  # What train_mem.py runs.


@dataclass(frozen=True)
class Job:
    trainer: str  # steadytune, trl, unsloth or fastchat
    config: Config  # For one rank with no accumulation; the fields below spread it.
    steps: list[Rows]  # Tokens and labels in the order that steadytune takes them.
    setting: Setting
    ranks: int = 1
    limit: float | None = None  # GB on each rank.
    warm_heap: float = 0  # GB. For a single timed step, which would otherwise pay for first touching its memory.
    flags: tuple[str, ...] = ()  # More words for steadytune's command line.

    def check(self) -> None:
        size, batch = self.setting.micro_batch, len(self.steps[0])
        if not size or batch % (size * self.ranks):
            raise SystemExit(f"{self}: micro-batches of {size} on {self.ranks} rank(s) do not divide {batch} examples.")

    def __str__(self) -> str:
        if self.setting.auto_fit:
            extras = replace(self.setting, recompute=False, auto_fit=False)
            return " ".join(["steadytune --auto_fit", *str(extras).split(",")[1:]])
        return f"{self.trainer} {self.setting}"

    @property
    def is_dpo(self) -> bool:
        return self.config.objective == "dpo"

    @property
    def turns(self) -> int:
        """The timed parts: the steps, and under DPO one before them, for a trainer that takes its reference then."""
        return self.config.max_steps + self.is_dpo

    @property
    def accumulation(self) -> int:
        return len(self.steps[0]) // (self.setting.micro_batch * self.ranks)


class Clock(Protocol):
    def begin(self) -> None: ...

    def end(self) -> None: ...

    def report(self, loss: float, notes: list[str]) -> None:
        """Follows each `end`. `notes` are what the trainer has said so far of its path, its fit and its troubles."""


@contextmanager
def reference_turn(clock: Clock) -> Iterator[None]:
    clock.begin()
    yield
    clock.end()
    clock.report(0.0, [])


def peak_memory() -> int:
    return torch.cuda.max_memory_reserved() if torch.cuda.is_available() else memory(field="VmHWM")


class Turns:
    """A clock that lets a step begin only when the runner says so."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._began, self._seconds = pipe, 0.0, 0.0

    def begin(self) -> None:
        self._pipe.send("ready")
        self._pipe.recv()
        self._began = time.perf_counter()

    def end(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._seconds = time.perf_counter() - self._began

    def report(self, loss: float, notes: list[str]) -> None:
        choices = [note.removeprefix("Auto fit").strip() for note in notes if note.startswith("Auto fit")]
        self._pipe.send((self._seconds, loss, peak_memory(), choices[-1] if choices else ""))


def work(job: Job, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    torch.zeros(int(job.warm_heap * 1e9), dtype=torch.uint8)
    warnings.simplefilter("ignore", FutureWarning)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    train(job, Turns(pipe))


def import_libraries(trainer: str) -> None:
    """Import what `trainer` needs, so that its start-up can be timed without that."""
    if trainer == "unsloth":
        _accept_enable_gqa()
        import_module("unsloth")  # First, as it patches the others.
    own = "steadytune.training.run" if trainer == "steadytune" else "trl.trainer.sft_trainer"
    for name in (own, "peft", "datasets", "transformers.models.llama.modeling_llama"):
        import_module(name)


def train(job: Job, clock: Clock) -> None:
    (_steadytune if job.trainer == "steadytune" else _peer)(job, clock)


def command_line(job: Job) -> list[str]:
    """steadytune's flags: the fields of the job's config that are not at their defaults, and then `job.flags`."""
    setting = job.setting
    config = replace(
        job.config,
        per_device_train_batch_size=setting.micro_batch,
        gradient_accumulation_steps=job.accumulation,
        gradient_checkpointing=setting.recompute,
        auto_fit=None if setting.auto_fit else False,  # The command line turns it on.
        memory_limit=job.limit if setting.auto_fit else None,
        flash_attn=setting.flash,
        fused_kernels=not setting.unfused,
    )
    words = []
    for name in (field.name for field in fields(config)):
        value = getattr(config, name)
        if value != getattr(Config, name):
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return [*words, *job.flags]


def _steadytune(job: Job, clock: Clock) -> None:
    from steadytune.cli import main
    from steadytune.training.loop import Loop
    from steadytune.training.step import Stepper

    take, notes = Stepper.train_step, []

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            text = " ".join(record.getMessage().split())
            if record.levelno >= logging.WARNING:
                notes.append(f"Warning: {text}")
            elif text.startswith(("Path ", "Auto fit ")) or "CUDA graph" in text:
                notes.append(text)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        clock.begin()
        result = take(*arguments, **keywords)
        clock.end()
        clock.report(float(result.loss), notes)
        return result

    Stepper.train_step = timed
    Loop._take_reference = reference_turn(clock)(Loop._take_reference)
    logging.getLogger("steadytune").addHandler(Notes())
    print("steadytune train", *command_line(job), flush=True)
    sys.exit(main(["train", *command_line(job)]))


def _peer(job: Job, clock: Clock) -> None:
    import transformers
    from datasets import Dataset, disable_progress_bars

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.end()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                clock.report(float(logs["loss"]), notes)

    disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config, settings = job.config, _settings(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model_name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if job.trainer == "fastchat":
        arguments = transformers.TrainingArguments(**settings)
        collator = transformers.DataCollatorForSeq2Seq(
            tokenizer, padding="max_length", max_length=config.model_max_length
        )
        kind, extras = transformers.Trainer, {"data_collator": collator}
    elif job.is_dpo:
        from trl import DPOConfig, DPOTrainer

        DPOTrainer._precompute_ref_logps = reference_turn(clock)(DPOTrainer._precompute_ref_logps)
        arguments = DPOConfig(**settings, precompute_ref_log_probs=job.setting.precompute, max_length=None)
        kind, extras = dpo_trainer, {"processing_class": tokenizer}
    else:
        from trl import SFTConfig, SFTTrainer

        settings["router_aux_loss_coef"] = 0.0  # steadytune adds that loss only where the model's config asks for it.
        arguments = SFTConfig(**settings, padding_free=job.setting.padding_free, max_length=None)
        kind, extras = SFTTrainer, {"processing_class": tokenizer}
    model = _unsloth_model(job) if job.trainer == "unsloth" else _stock_model(job)
    rows = [row for step in job.steps for row in arranged(step, job.setting)]
    trainer = kind(model=model, args=arguments, train_dataset=Dataset.from_list(rows), callbacks=[Timer()], **extras)
    notes = [f"{model.num_parameters(only_trainable=True):,} trainable parameters"] if config.use_lora else []
    if job.setting.padding_free and not getattr(trainer.data_collator, "padding_free", False):
        notes.append("Warning: it pads its batches")
    if job.is_dpo and not job.setting.precompute:
        with reference_turn(clock):
            pass  # Each step runs the reference.
    trainer.train()


def tokens_of(row: dict[str, list[int]]) -> int:
    """An example's length, or the sum of a pair's two."""
    return len(row["input_ids"]) if "input_ids" in row else len(row["prompt_ids"]) + sum(map(len, row.values()))


def dpo_trainer(**arguments: Any) -> Any:
    """TRL's DPOTrainer, for data that has its tokens already."""
    from trl import DPOTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    return OnTokens(**arguments)


def arranged(step: Rows, setting: Setting) -> Rows:
    """Order a step's rows for a peer: padded micro-batches get like lengths, and padding-free ones like sums."""
    rows = sorted(step, key=tokens_of)
    count = len(rows) // setting.micro_batch if setting.padding_free else 1
    return [row for first in range(count) for row in rows[first::count]]


def _stock_model(job: Job) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AttentionInterface, AutoModelForCausalLM

    config, setting = job.config, job.setting
    _accept_enable_gqa()
    AttentionInterface.register("varlen", _varlen_attention)
    frozen_or_lean = config.use_lora or "8bit" in config.optim  # fp32 weights would not fit where 8 bits are needed.
    model = AutoModelForCausalLM.from_pretrained(
        config.model_name_or_path,
        dtype=torch.bfloat16 if config.bf16 and frozen_or_lean else torch.float32,
        attn_implementation="flash_attention_2" if setting.flash else "varlen" if setting.varlen else None,
        device_map={"": 0} if torch.cuda.is_available() and job.ranks == 1 and not config.deepspeed else None,
        use_kernels=False,  # Loading fails where the Hub's kernels cannot be downloaded. Liger has the same ones.
    )
    model.config.use_cache = False
    if not config.use_lora:
        return model
    # What steadytune adapts: every matrix of the blocks, stacked experts included, but the router.
    layers = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and name != "lm_head"]
    stacks = [name for name, each in model.named_parameters() if ".experts." in name and each.ndim == 3]
    adapter = LoraConfig(task_type="CAUSAL_LM", **_LORA, target_modules=layers, target_parameters=stacks or None)
    if stacks:  # Two matrices in one.
        adapter.rank_pattern, adapter.alpha_pattern = ({"gate_up_proj": 2 * value} for value in _LORA.values())
    torch.manual_seed(config.seed)
    return get_peft_model(model, adapter)


def _unsloth_model(job: Job) -> Any:
    from unsloth import FastLanguageModel

    recompute = {"use_gradient_checkpointing": job.setting.recompute}
    model, _ = FastLanguageModel.from_pretrained(
        job.config.model_name_or_path,
        max_seq_length=max(2048, *(len(row["input_ids"]) for step in job.steps for row in step)),
        dtype=torch.bfloat16,
        load_in_4bit=bool(job.config.q_lora),
        fix_tokenizer=False,
        **recompute,
    )
    return FastLanguageModel.get_peft_model(model, **_LORA, **recompute)


def _varlen_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **given: Any
) -> tuple[torch.Tensor, None]:
    """Causal attention on (1, heads, positions, head size), within the bounds that TRL's collator gives."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each.squeeze(0).transpose(0, 1).bfloat16() for each in (query, key, value))
    bounds = (given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    window = ((given.get("sliding_window") or 0) - 1, 0)
    return varlen_attn(query, key, value, *bounds, scale=given["scaling"], window_size=window, enable_gqa=True)[
        None
    ], None


def _accept_enable_gqa() -> None:
    """Give torch 2.11's variable-length kernel, which takes grouped heads as they come, the argument of later releases.

    Without it, Unsloth passes the kernel over and attends to one example at a time.
    """
    from torch.nn.attention import varlen

    kernel = varlen.varlen_attn

    def with_gqa(*arguments: Any, window_size: tuple[int, int], enable_gqa: bool = False, **keywords: Any) -> Any:
        return kernel(*arguments, window_size=window_size, **keywords)

    if "enable_gqa" not in inspect.signature(kernel).parameters:
        varlen.varlen_attn = with_gqa


def _settings(job: Job) -> dict[str, Any]:
    config, on_cpu = job.config, not torch.cuda.is_available()
    settings = {
        name: getattr(config, name)
        for name in ("output_dir", "bf16", "max_steps", "learning_rate", "lr_scheduler_type")
    }
    settings |= {
        "per_device_train_batch_size": job.setting.micro_batch,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_checkpointing": job.setting.recompute,
        "train_sampling_strategy": "sequential",
        "use_liger_kernel": job.setting.liger,
        "torch_compile": job.setting.compiled,
        "optim": config.optim if "8bit" in config.optim else "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu,
    }
    if config.deepspeed and on_cpu:
        from accelerate import PartialState

        from steadytune.engines.zero.engine import import_deepspeed

        import_deepspeed(torch.device("cpu"))
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # Stock accelerate would not see its ranks.
        PartialState(backend="gloo")
        settings["ddp_backend"] = "gloo"
    return settings | {"deepspeed": config.deepspeed}
