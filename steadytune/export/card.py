"""The model card: README.md beside an export, which says how the model was made and how to load it."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ..checkpoint.manifest import Manifest
from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.prepare import Prepared
from ..model.assets import ModelAssets
from ..model.base_model import BaseModelRef
from ..model.wrappers import auto_class

CARD = "README.md"

# A card gets published. These flags say nothing of the model, and some hold the user's own words or places.
# --deepspeed may be a whole configuration, with folders and a tracker's key in it.
_PRIVATE_FLAGS = re.compile(
    r"output_dir|cache_dir|logging_dir|run_name|report_to|sample_.*|hub_.*|push_to_hub|deepspeed"
)
_PLAN_FLAGS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "seed")
_TEXT_INPUTS = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
_CHAT_INPUTS = """\
messages = [{"role": "user", "content": "Who are you?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""


@dataclass(frozen=True)
class RunFacts:
    step: int  # Of the exported weights.
    log_history: Sequence[Mapping[str, Any]]
    flags: Mapping[str, Any]
    examples: int
    tokens: int
    plain_text: bool  # Whether all of the data was text with no template.
    eval_examples: int | None = None
    template: str | None = None
    name: str | None = None  # The model's, if not that of its folder.

    @classmethod
    def of_run(cls, config: Config, data: Prepared, step: int, log_history: Sequence[Mapping[str, Any]]) -> "RunFacts":
        given = [spec.name for spec in fields(config) if spec.repr and getattr(config, spec.name) != spec.default]
        return cls(
            step=step,
            log_history=log_history,
            flags={name: getattr(config, name) for name in given if not _PRIVATE_FLAGS.fullmatch(name)},
            examples=len(data.train),
            tokens=int(data.train.lengths.sum()),
            plain_text=data.plain_text,
            eval_examples=None if data.eval is None else len(data.eval),
            template=None if data.plain_text else data.template_name,
            name=config.hub_model_id or Path(config.output_dir).resolve().name,
        )

    @classmethod
    def of_checkpoint(cls, folder: Path, manifest: Manifest) -> "RunFacts":
        """A checkpoint knows the flags of the schedule and of the adapter, but not the whole command."""
        flags = {name: manifest.plan[name] for name in _PLAN_FLAGS if name in manifest.plan}
        if adapter := manifest.identity["adapter"]:
            flags |= {name: value for name, value in adapter["flags"].items() if value}
        data = manifest.identity["data"]
        state = RunState.read(folder)
        if state is None:
            return cls(manifest.step, [], flags, data["examples"], data["tokens"], plain_text=False)
        return cls(
            step=manifest.step,
            log_history=state.log_history,
            flags=flags,
            examples=data["examples"],
            tokens=data["tokens"],
            plain_text=state.plain_text,
            template=None if state.plain_text else state.label_flags.get("template"),
        )


def card_text(facts: RunFacts, assets: ModelAssets, base: BaseModelRef, adapter: bool) -> str:
    # The Hub refuses a card whose base_model is no name of its own.
    on_hub = not Path(base.name).is_absolute()
    metadata = ModelCardData(
        base_model=base.name if on_hub else None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["steadytune", "sft"],
    )
    kind = "A LoRA adapter for" if adapter else "A fine-tuned"
    flags = [_flag(name, value) for name, value in facts.flags.items()]
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_code(facts.name or 'model')}",
        f"{kind} {_code(_without_folders(base.name))}, trained with steadytune.",
        "## Use",
        _block("python", _loading_example(assets, base, adapter, facts.plain_text)),
        "## Training",
        "\n".join(f"- {label}: {text}" for label, text in _summary(facts).items()),
        "Flags:",
        _block("text", "\n".join(flags)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _summary(facts: RunFacts) -> dict[str, str]:
    lines = {"Training data": f"{facts.examples:,} examples, {facts.tokens:,} tokens"}
    if facts.eval_examples:
        lines["Evaluation data"] = f"{facts.eval_examples:,} examples"
    if facts.template == "tokenizer":
        lines["Chat template"] = "the tokenizer's own"
    elif facts.template:
        lines["Chat template"] = _code(_without_folders(facts.template))
    lines["Updates"] = f"{facts.step:,}"
    for label, key in (("Training loss", "loss"), ("Evaluation loss", "eval_loss")):
        entries = [entry for entry in facts.log_history if entry.get(key) is not None and entry["step"] <= facts.step]
        ends = entries if len(entries) < 2 else [entries[0], entries[-1]]
        if ends:
            lines[label] = ", ".join(f"{entry[key]:.4f} at step {entry['step']}" for entry in ends)
    return lines


def _loading_example(assets: ModelAssets, base: BaseModelRef, adapter: bool, plain_text: bool) -> str:
    loader = auto_class(assets.config).__name__
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    imports = f"from transformers import {loader}, AutoTokenizer"
    loading = f"model = {loader}.from_pretrained(path{trust})"
    if adapter and loader == "AutoModelForCausalLM":
        imports = "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
        loading = f"model = AutoPeftModelForCausalLM.from_pretrained(path{trust})"
    elif adapter:  # peft's own loader would drop an image-text model's other towers, or refuse it.
        imports = f"from peft import PeftConfig, PeftModel\n{imports}"
        loading = (
            f"base = {loader}.from_pretrained(PeftConfig.from_pretrained(path).base_model_name_or_path{trust})\n"
            f"base.resize_token_embeddings({assets.config.get_text_config().vocab_size})\n"
            "model = PeftModel.from_pretrained(base, path)"
        )
    return f"""\
{imports}

path = "."  # This folder, or its name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(path{trust})
{loading}
{_TEXT_INPUTS if plain_text else _CHAT_INPUTS}
outputs = model.generate(**inputs, max_new_tokens=64, eos_token_id={json.dumps(assets.generation.eos_token_id)})
print(tokenizer.decode(outputs[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def _flag(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        value = json.dumps(dict(value))
    words = [str(word) for word in (value if isinstance(value, tuple | list) else [value])]
    if name not in ("add_tokens", "eos_token", "pad_token"):
        words = [_without_folders(word) for word in words]
    return _visible(shlex.join([f"--{name}", *words]))


def _without_folders(name: str) -> str:
    """The last part of a path that leads out of the current folder, which says nothing to a reader elsewhere."""
    return Path(name).name if name.startswith(("/", "~", "../")) else name


def _visible(text: str) -> str:
    """On one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _fence(text: str, least: int) -> str:
    """More backticks than `text` has in a row, so that Markdown and HTML inside it stay text."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "".ljust(max(least, longest + 1), "`")


def _code(text: str) -> str:
    fence = _fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{_visible(text)}{padding}{fence}"


def _block(language: str, text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"
