"""The model card: README.md beside an export, which says how the model was made, and how to load and serve it.

The card prints the code of a `Loader`, and the export's check runs that same code.
"""

import json
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from transformers.quantizers.quantizers_utils import should_convert_module

from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.prepare import Prepared, Thinking, describe_thinking
from ..model.architecture import is_linear, meta_model
from ..model.assets import ModelAssets
from ..model.families.wrappers import auto_class
from ..model.loading.fingerprint import BaseModelRef
from ..model.loading.quantized import is_four_bit, published_quantization
from ..model.lora.experts import stacked_experts
from ..model.lora.four_bit import quantized_layers

CARD = "README.md"
SERVING_A_MODEL = "vLLM, SGLang and llama.cpp's converter take the whole model."
SERVING_IN_FLOAT32 = "To keep it, give vLLM or SGLang --dtype float32, and llama.cpp's converter --outtype f32."
_SERVING_CHATML = (
    "The chat template writes tools, calls and reasoning in the form of Hermes and Qwen. To get calls back as calls, "
    "give llama-server `--jinja`, and vLLM `--enable-auto-tool-choice --tool-call-parser hermes`. If the model was "
    "taught to reason, send each answer back with its `reasoning_content`, as in training. vLLM then also needs "
    "`--reasoning-parser deepseek_r1` if `<think>` and `</think>` are tokens of their own, and `olmo3` if not."
)

# A card gets published. These flags say nothing of the model, and some hold the user's own words or places.
# --deepspeed may be a whole configuration, with folders and a tracker's key in it.
_PRIVATE_FLAGS = re.compile(
    r"output_dir|cache_dir|logging_dir|run_name|report_to|sample_.*|hub_.*|push_to_hub|deepspeed"
)
_PLAN_FLAGS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "seed")
_LOCAL_BASE = (
    "The base is a folder and no model on the Hub. On another machine, name your copy of it as "
    "`base_model_name_or_path` in `adapter_config.json`."
)
_TEXT_INPUTS = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
_CHAT_INPUTS = """\
messages = [{"role": "user", "content": "Who are you?"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"%s
)"""

# The class of settings that has transformers dequantize each kind of base. On a GPU it would keep them quantized, and
# peft would add the experts' adapter to their unscaled values, where it has no effect.
_DEQUANTIZING = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}

_FOUR_BITS = """BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype={dtype},
        llm_int8_skip_modules={skipped!r},
    )"""

_ROUNDING_EXPERTS = """\
for name, weight in base.named_parameters():  # Round the experts as training did. transformers holds them in 16 bits.
    if name.endswith({endings!r}):
        packed, state = quantize_4bit(weight.data.contiguous(), quant_type="nf4", compress_statistics=True)
        weight.data = dequantize_4bit(packed, state).view(weight.shape)"""


@dataclass(frozen=True)
class Loader:
    """Source code that loads the export at `path` as `model`."""

    auto_class: str
    arguments: dict[str, str] = field(default_factory=dict)  # For `from_pretrained`, as source code.
    is_adapter: bool = False
    base_steps: tuple[str, ...] = ()  # Statements that change `base` before the adapter loads.
    four_bit: bool = False

    @classmethod
    def for_model(cls, config: Any, trust_remote_code: bool) -> "Loader":
        return cls(auto_class(config).__name__, {"trust_remote_code": "True"} if trust_remote_code else {})

    @classmethod
    def for_adapter(cls, config: Any, base: BaseModelRef) -> "Loader":
        """Return the loader that loads the base as training held it, then the adapter. `config` is the trained one."""
        loader = replace(cls.for_model(config, base.trust_remote_code), is_adapter=True, four_bit=base.quantized)
        published = {} if base.altered else published_quantization(base.name, base.cache_dir, base.revision)
        if dequantizing := _DEQUANTIZING.get(published.get("quant_method", "")):
            loader = loader.with_arguments(quantization_config=f"{dequantizing}(dequantize=True)")
        elif is_four_bit(published):
            loader = replace(loader, four_bit=True)
        elif base.quantized:
            skipped = _skip_module_patterns(meta_model(config, base.trust_remote_code))
            loader = loader.with_arguments(quantization_config=_FOUR_BITS.format(dtype=config.dtype, skipped=skipped))
        steps = []
        if base.quantized and base.quantized_experts:
            stacks = stacked_experts(meta_model(config, base.trust_remote_code))
            endings = {".".join(name.split(".")[-2:]) for name in stacks}
            steps.append(_ROUNDING_EXPERTS.format(endings=tuple(sorted(endings))))
        if (rows := config.get_text_config().vocab_size) > base.vocabulary and not base.altered:
            steps.append(f"base.resize_token_embeddings({rows}, mean_resizing=False)")
        return replace(loader, base_steps=tuple(steps))

    def with_arguments(self, **source: str) -> "Loader":
        return replace(self, arguments=self.arguments | source)

    @property
    def _loads_base_first(self) -> bool:
        """Return whether the code must load the base apart: peft's one call takes only causal models, as they are."""
        prepared = self.base_steps or self.four_bit or "quantization_config" in self.arguments
        return self.is_adapter and bool(prepared or self.auto_class != "AutoModelForCausalLM")

    def imports(self) -> str:
        lines = ["import torch"] if any("torch." in source for source in self.arguments.values()) else []
        if any("quantize_4bit" in step for step in self.base_steps):
            lines.append("from bitsandbytes.functional import dequantize_4bit, quantize_4bit")
        from_transformers = [self.auto_class, "AutoTokenizer"]
        if self._loads_base_first:
            lines.append("from peft import PeftConfig, PeftModel")
        elif self.is_adapter:
            lines.append("from peft import AutoPeftModelForCausalLM")
            from_transformers.remove(self.auto_class)
        if quantization := self.arguments.get("quantization_config"):
            from_transformers.append(quantization.partition("(")[0])
        return "\n".join([*lines, f"from transformers import {', '.join(from_transformers)}"])

    def statements(self) -> str:
        """Return the code's lines that load `path` as `model`."""
        arguments = [f"{name}={source}" for name, source in self.arguments.items()]
        if not self._loads_base_first:
            loader = "AutoPeftModelForCausalLM" if self.is_adapter else self.auto_class
            return f"model = {loader}.from_pretrained({', '.join(['path', *arguments])})"
        arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision", *arguments]
        lines = ["adapter = PeftConfig.from_pretrained(path)", f"base = {self.auto_class}.from_pretrained("]
        lines += [*(f"    {argument}," for argument in arguments), ")"]
        return "\n".join([*lines, *self.base_steps, "model = PeftModel.from_pretrained(base, path)"])

    def load(self, path: Path, cache_dir: str | None, device: torch.device) -> Any:
        """Run the code with no download, and return its model. Raises where the libraries would only warn."""
        loader = self.with_arguments(cache_dir=repr(cache_dir), local_files_only="True", use_kernels="False")
        if self.four_bit:  # bitsandbytes quantizes as it loads, which takes a CPU minutes.
            loader = loader.with_arguments(device_map=repr(str(device)))
        namespace: dict[str, Any] = {"path": str(path)}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
            exec(f"{loader.imports()}\n{loader.statements()}", namespace)
        model = namespace["model"]
        if not self.is_adapter:
            # transformers fills a missing weight at random and goes on. It marks those that it has read from a file.
            weights = dict(model.named_parameters())
            missing = [name for name, weight in weights.items() if not getattr(weight, "_is_hf_initialized", False)]
            if 0 < len(missing) < len(weights):
                raise KeyError(f"it lacks {missing[0]}")
        return model


def _skip_module_patterns(model: Any) -> list[str]:
    """Return short `llm_int8_skip_modules` patterns for the linear layers that --q_lora does not quantize."""
    quantized = quantized_layers(model)
    skipped: list[str] = []
    for name, layer in model.named_modules():
        if is_linear(layer) and name not in quantized and should_convert_module(name, skipped):
            parts = name.split(".")
            # A whole tower if that will do, and otherwise every layer of this name.
            candidates = [parts[0], ".".join(parts[:2]), parts[-1], name]
            harmless = (each for each in candidates if all(should_convert_module(own, [each]) for own in quantized))
            skipped.append(next(harmless, name))
    return skipped


@dataclass(frozen=True)
class RunFacts:
    """What the card says of a run."""

    state: RunState
    step: int  # Of the exported weights.
    flags: Mapping[str, Any]
    template: str | None
    eval_examples: int | None = None
    name: str | None = None  # The model's, if not that of its folder.

    @classmethod
    def of_run(cls, config: Config, data: Prepared, state: RunState, step: int) -> "RunFacts":
        """Collect the card's facts from a run's flags and data, without the flags that are private."""
        return cls(
            state=state,
            step=step,
            flags={name: value for name, value in config.given.items() if not _PRIVATE_FLAGS.fullmatch(name)},
            template=data.template_name,
            eval_examples=None if data.eval is None else data.eval.item_count,
            name=config.hub_model_id or Path(config.output_dir).resolve().name,
        )

    @classmethod
    def of_checkpoint(cls, state: RunState) -> "RunFacts":
        """Collect the card's facts from a checkpoint, which has only the schedule's and the adapter's flags."""
        flags = {name: getattr(state.plan, name) for name in _PLAN_FLAGS}
        if state.plan.beta:
            flags |= {"objective": "dpo", "beta": state.plan.beta}
        if adapter := state.identity.adapter:
            flags |= {name: value for name, value in adapter.flags.items() if value}
        return cls(state, state.step, flags, state.label_flags.get("template"))

    @property
    def thinking_settings(self) -> list[Thinking]:
        return [Thinking(*setting) for setting in self.state.identity.data.thinking]


def card_text(facts: RunFacts, assets: ModelAssets, base: BaseModelRef, loader: Loader, notes: Iterable[str]) -> str:
    """Return the model card as Markdown. `notes` are paragraphs on how to use the export."""
    adapter = loader.is_adapter
    # The Hub refuses a card whose base_model is no name of its own.
    on_hub = not Path(base.name).is_absolute()
    metadata = ModelCardData(
        base_model=base.name if on_hub else None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["steadytune", "dpo" if facts.state.plan.beta else "sft"],
    )
    kind = "A LoRA adapter for" if adapter else "A fine-tuned"
    flags = [_format_flag(name, value) for name, value in facts.flags.items()]
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_markdown_code(facts.name or 'model')}",
        f"{kind} {_markdown_code(_strip_local_dirs(base.name))}, trained with steadytune.",
        "## Use",
        _markdown_code_block("python", _example_code(assets, base, loader, facts)),
        *notes,
        *([_SERVING_CHATML] if _has_chatml_with_tools(facts, assets) else []),
        *([_LOCAL_BASE] if adapter and (base.altered or not on_hub) else []),
        "## Training",
        "\n".join(f"- {label}: {text}" for label, text in _training_summary(facts).items()),
        "Flags:",
        _markdown_code_block("text", "\n".join(flags)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _has_chatml_with_tools(facts: RunFacts, assets: ModelAssets) -> bool:
    """Return whether the template is our ChatML with tool calls. A checkpoint may bring an older text of that name."""
    return facts.template == "chatml" and not facts.state.plain_text and "<tool_call>" in assets.tokenizer.chat_template


def _training_summary(facts: RunFacts) -> dict[str, str]:
    """Return the lines of the card's Training section, by label."""
    data, log = facts.state.identity.data, facts.state.log_history
    lines = {"Training data": f"{data.examples:,} {facts.state.plan.items}, {data.tokens:,} tokens"}
    if facts.eval_examples:
        lines["Evaluation data"] = f"{facts.eval_examples:,} {facts.state.plan.items}"
    if facts.template and not facts.state.plain_text:
        is_own = facts.template == "tokenizer"
        lines["Chat template"] = "the tokenizer's own" if is_own else _markdown_code(_strip_local_dirs(facts.template))
    if facts.thinking_settings:
        lines["Thinking"] = _markdown_code(describe_thinking(facts.thinking_settings))
    lines["Updates"] = f"{facts.step:,}"
    # The console shows the mean since the entry before. Other trainers log that as "loss".
    entries = [entry for entry in log if entry.get("loss") is not None and entry["step"] <= facts.step]
    losses = [f"{entry.get('mean_loss', entry['loss']):.4f} at step {entry['step']}" for entry in entries]
    lines["Training loss"] = ", ".join(losses[:1] + losses[1:][-1:])
    lines["Evaluation loss"] = facts.state.describe_evaluation(facts.step)
    lines["Rewards"] = facts.state.describe_eval_rewards(facts.step)
    return {label: text for label, text in lines.items() if text}


def _example_code(assets: ModelAssets, base: BaseModelRef, loader: Loader, facts: RunFacts) -> str:
    """Return the card's Python example, which loads the export and generates an answer."""
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    stops = json.dumps(assets.generation.eos_token_id)
    kwargs = dict(facts.flags.get("chat_template_kwargs") or {})
    if facts.thinking_settings:  # The one that most answers were trained under.
        kwargs |= max(facts.thinking_settings, key=lambda setting: setting.answers).kwargs
    chat_inputs = _CHAT_INPUTS % (f", **{kwargs!r}" if kwargs else "")
    return f"""\
{loader.imports()}

path = "."  # This folder, or its name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(path{trust})
{loader.statements()}
{_TEXT_INPUTS if facts.state.plain_text else chat_inputs}
outputs = model.generate(**inputs.to(model.device), max_new_tokens=64, eos_token_id={stops})
print(tokenizer.decode(outputs[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def _format_flag(name: str, value: Any) -> str:
    """Return `--name value` as it is typed in a shell, with local paths cut to their last part."""
    if isinstance(value, Mapping):
        value = json.dumps(dict(value))
    words = [str(word) for word in (value if isinstance(value, tuple | list) else [value])]
    if name not in ("add_tokens", "eos_token", "pad_token"):
        words = [_strip_local_dirs(word) for word in words]
    return _escape_control_characters(shlex.join([f"--{name}", *words]))


def is_local_path(name: str) -> bool:
    """Return whether `name` has folders of this machine in it, and is no OWNER/NAME on the Hub."""
    first, slash, rest = name.partition("/")
    return bool(slash) and (first[:1] in ("", "~", ".") or "/" in rest or os.path.exists(name))


def _strip_local_dirs(name: str) -> str:
    """Return the last part of a local path, and any other name as it is."""
    return Path(name).name if is_local_path(name) else name


def _escape_control_characters(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _backtick_fence(text: str, least: int) -> str:
    """Return at least `least` backticks, and more than `text` has in a row, so that it cannot end its own fence."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)


def _markdown_code(text: str) -> str:
    fence = _backtick_fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{_escape_control_characters(text)}{padding}{fence}"


def _markdown_code_block(language: str, text: str) -> str:
    fence = _backtick_fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def adapter_serving_advice(lora_config: Any, base: BaseModelRef, adds_tokens: bool, merged: bool) -> str:
    """Return the advice on which servers take the adapter. `merged` says that a merged model is written too."""
    # SGLang 1.0 skips the parts of an adapter that it does not know, and gives no error.
    unsupported = {
        "adapts experts": lora_config.target_parameters,
        "trains token rows": lora_config.trainable_token_indices or adds_tokens,
        "trains whole modules": lora_config.modules_to_save,
        "trains biases": lora_config.bias != "none",
        "uses DoRA": lora_config.use_dora,
        "was trained on a 4-bit base": base.quantized,
        "needs the base that it brings": base.altered,
    }
    whole = "the merged model"
    if not merged:
        whole += ", which --merge_lora or `steadytune checkpoint export` writes"
    if reasons := [reason for reason, holds in unsupported.items() if holds]:
        return (
            f"The adapter {' and '.join(reasons)}, so load it only with the code on its card. vLLM and SGLang may "
            f"refuse it or compute another model without an error. Give them and llama.cpp {whole}."
        )
    if lora_config.use_rslora or lora_config.rank_pattern or lora_config.alpha_pattern:
        return f"vLLM takes the adapter beside its base. SGLang would scale it wrongly: give it and llama.cpp {whole}."
    return f"vLLM and SGLang take the adapter beside its base. Give llama.cpp {whole}."
