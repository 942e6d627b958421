"""Whole tiny runs, held to the curve of plain training: each engine, resumes across engines, LoRA and QLoRA."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ..config import Config
from ..data.read.tokens import IGNORE_INDEX
from ..distributed.world import World
from ..memory.estimate import GB
from ..model.checks.agreement import Disagreement
from ..model.families import PLAIN_MODEL_TYPE
from ..training.run import run
from .findings import Finding, Report
from .machine import installed_version

Curve = list[dict[str, Any]]  # Each step's "loss" and "grad_norm".

_BYTES = 256
_WORDS = ("one", "two", "three", "four", "five", "six", "seven")
_STEPS, _SAVED_STEP = 4, 2  # The last loss comes after an update that used the saved optimizer state.
_EXAMPLES_A_RANK = 4
# The relative differences that are only rounding.
_ROUNDING_IN_FP32 = {"loss": 1e-4, "grad_norm": 2e-3}
_ROUNDING_IN_16_BITS = {"loss": 1e-2, "grad_norm": 0.1}
_FIX = "Install the versions in requirements.txt. Until this passes, train on another engine."
_LORA_FIX = "Install the peft of requirements.txt."
_QLORA_FIX = "Run `python -m bitsandbytes`, which tests its own installation. Until this passes, leave out --q_lora."
_RESUME_FIX = "Install the versions in requirements.txt. Until this passes, resume on the engine that saved."


def engine_flags(ranks: int) -> dict[str, dict[str, Any]]:
    """Return the flags that select each engine, by the engine's name in the report."""
    return {
        "one device" if ranks == 1 else "DDP": {},
        "FSDP2": {"fsdp": "full_shard auto_wrap"},
        "ZeRO-2": {"deepspeed": "zero2"},
        "ZeRO-3": {"deepspeed": "zero3"},
        "ZeRO-3 offload": {"deepspeed": "zero3_offload"},
    }


def check_engines(report: Report, scratch: Path) -> None:
    """Report whether tiny runs match plain training: on each engine, across resumes, and with LoRA and QLoRA."""
    trial = _Trial(scratch, report.world)
    if not report.check("Plain training", trial.prepare, "Install the versions in requirements.txt."):
        return
    passing = []
    for name, flags in trial.engines.items():
        if "deepspeed" in flags and not installed_version("deepspeed"):
            report.add(f"Engine: {name}", Finding("skipped", "DeepSpeed is not installed"))
        elif report.check(f"Engine: {name}", partial(trial.train_on, name), _FIX):
            passing.append(name)
    # In a ring, so that each engine writes a checkpoint for another, and reads one of another's.
    for saver, resumer in zip(passing, passing[1:] + passing[:1], strict=True):
        report.check(f"Resume: {saver} to {resumer}", partial(trial.resume, saver, resumer), _RESUME_FIX)
    report.check("LoRA", partial(trial.train_adapter, four_bit=False), _LORA_FIX)
    if installed_version("bitsandbytes"):
        report.check("QLoRA", partial(trial.train_adapter, four_bit=True), _QLORA_FIX)
    else:
        report.add("QLoRA", Finding("skipped", "bitsandbytes is not installed"))


class _Trial:
    def __init__(self, scratch: Path, world: World) -> None:
        self.engines = engine_flags(world.size)
        self._scratch, self._world = scratch, world
        self._labels = scratch / "labels.jsonl"
        self._expected: Curve = []
        # Every step has all the examples, so the plain training needs to know nothing of their order.
        self._config = Config(
            model_name_or_path=str(scratch / "model"),
            data_path=(str(scratch / "chats.jsonl"),),
            output_dir=str(scratch / "dry-run"),
            cache_dir=str(scratch / "cache"),
            use_cpu=world.device.type == "cpu",
            model_max_length=256,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=_EXAMPLES_A_RANK,
            max_steps=_STEPS,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            preprocessing_num_workers=1,
        )

    def prepare(self) -> Finding:
        """Write the tiny model and data, and compute the reference's loss curve on them."""
        self._world.on_rank_zero(lambda: _write_inputs(self._config, _EXAMPLES_A_RANK * self._world.size))
        run(replace(self._config, dry_run=True, dump_labels=str(self._labels)))
        self._expected = self._world.on_rank_zero(lambda: self._plain_curve(tiny_model()))
        first, last = self._expected[0]["loss"], self._expected[-1]["loss"]
        return Finding("ok", f"the reference's loss goes from {first:.3f} to {last:.3f} in {_STEPS} steps")

    def train_on(self, engine: str) -> Finding:
        """Check an engine against the reference: in fp32, which shows small faults, and in 16 bits as real runs are."""
        half = half_precision(self._world.device)
        as_real: dict[str, Any] = {half: True, "gradient_checkpointing": True, "auto_fit": True}
        as_real["flash_attn"] = bool(installed_version("flash-attn"))
        if self._world.device.type == "cpu":  # There --auto_fit measures only under a limit.
            as_real["memory_limit"] = psutil.virtual_memory().total / GB
        exact = self._run(engine, self._expected, **self.engines[engine], save_strategy="steps", save_steps=_SAVED_STEP)
        rough = self._run(f"{engine} in {half}", self._expected, **self.engines[engine], **as_real)
        detail = f"the loss is within {exact:.0e} of the reference in fp32, and {rough:.0e} in {half}"
        return Finding("ok", detail, figures={"fp32": exact, half: rough})

    def resume(self, saver: str, resumer: str) -> Finding:
        """Resume engine `saver`'s checkpoint on engine `resumer`, and check the curve against the reference."""
        checkpoint = self._scratch / saver / f"checkpoint-{_SAVED_STEP}"
        flags = self.engines[resumer] | {"resume_from_checkpoint": str(checkpoint)}
        difference = self._run(f"{saver} to {resumer}", self._expected, **flags)
        return Finding("ok", f"the loss is within {difference:.0e} of the reference", figures={"fp32": difference})

    def train_adapter(self, four_bit: bool) -> Finding:
        """Train and merge a LoRA or QLoRA adapter, and check the curve against stock peft's from the same start."""
        name = "qlora" if four_bit else "lora"
        adapter = self._scratch / f"{name}-start"
        expected = self._world.on_rank_zero(lambda: self._plain_curve(_adapted_model(adapter, four_bit)))
        flags: dict[str, Any] = {"lora_weight_path": str(adapter), "merge_lora": True}
        precision = "fp32"
        if four_bit:  # bitsandbytes may multiply in 16 bits, whatever the run's precision.
            precision = half_precision(self._world.device)
            flags |= {"q_lora": True, precision: True}
        difference = self._run(name, expected, **flags)
        detail = f"the loss is within {difference:.0e} of stock peft's in {precision}, and the adapter merges"
        return Finding("ok", detail, figures={precision: difference})

    def _run(self, folder: str, expected: Curve, **flags: Any) -> float:
        """Train with `flags`, raise if the curve strays from `expected`, and return the largest relative error."""
        config = replace(self._config, output_dir=str(self._scratch / folder), **flags)
        steps = [entry for entry in run(config) if "loss" in entry]
        rounding = _ROUNDING_IN_FP32 if config.precision == "fp32" else _ROUNDING_IN_16_BITS
        largest = {}
        for name, allowed in rounding.items():
            ours = np.array([entry[name] for entry in steps], dtype=float)  # A skipped update's None becomes NaN.
            theirs = np.array([entry[name] for entry in expected])
            differences = np.abs(ours / theirs - 1)
            for step, difference in enumerate(differences):
                if not difference <= allowed:
                    raise Disagreement(
                        f"in {config.precision} the {name} at step {step + 1} is {ours[step]:.5f}, "
                        f"and plain training gives {theirs[step]:.5f}"
                    )
            largest[name] = float(differences.max())
        return largest["loss"]

    def _plain_curve(self, model: Any) -> Curve:
        """Train `model` with a plain torch loop on the CPU, all examples in each step, and return its curve."""
        rows = [json.loads(line) for line in self._labels.read_text().splitlines()]
        copies = Counter((tuple(row["input_ids"]), tuple(row["labels"])) for row in rows)
        model.train().config._attn_implementation = "eager"
        optimizer = torch.optim.AdamW(model.parameters(), self._config.learning_rate, weight_decay=0.0)
        curve: Curve = []
        for _ in range(self._config.max_steps):
            total, tokens = torch.zeros(()), 0
            for (input_ids, labels), count in copies.items():
                supervised = count * sum(label != IGNORE_INDEX for label in labels[1:])
                total = total + supervised * model(torch.tensor([input_ids]), labels=torch.tensor([labels])).loss
                tokens += supervised
            loss = total / tokens
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), self._config.max_grad_norm)
            curve.append({"loss": loss.item(), "grad_norm": norm.item()})
            optimizer.step()
            optimizer.zero_grad()
        return curve


def half_precision(device: torch.device) -> str:
    """Return the 16-bit precision to train in on this device: "bf16", or "fp16" on a GPU without it."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "fp16"
    return "bf16"


def tiny_model(vocabulary: int = _BYTES + 1, activation: str = "silu") -> Any:
    """Build a tiny model, with the same random weights each time. They are large enough for attention to matter."""
    settings = AutoConfig.for_model(
        PLAIN_MODEL_TYPE,
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=176,
        hidden_act=activation,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=_BYTES,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(settings)


def _write_inputs(config: Config, chats: int) -> None:
    """Write the tiny model with a token for each byte, and chats of uneven lengths, where `config` names them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(config.model_name_or_path)
    tiny_model().save_pretrained(config.model_name_or_path)
    with open(config.data_path[0], "w") as file:
        for row in range(chats):
            words = _WORDS[: 1 + row % len(_WORDS)]
            question, answer = f"Count to {words[-1]}.", ", ".join(words)
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def _adapted_model(folder: Path, four_bit: bool) -> Any:
    """Return the tiny model with a random LoRA adapter from stock peft, and save that adapter to `folder`."""
    from peft import LoraConfig, get_peft_model

    model = tiny_model()
    if four_bit:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for weight in model.model.layers.parameters():
            if weight.dim() == 2:
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))
    settings = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        adapted = get_peft_model(model, settings)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return adapted
