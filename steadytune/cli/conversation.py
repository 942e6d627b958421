"""The conversation of `steadytune chat`."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, GenerationConfig

from ..checkpoint.files import holds_model
from ..checkpoint.run_state import RunState
from ..data.labels.chat_format import REASONING_TAGS, any_of
from ..data.read.thoughts import split_thought
from ..errors import UserError, one_line
from ..file_names import ADAPTER_CONFIG
from ..model.architecture import is_for_wrapper, load_config
from ..model.build import model_identity
from ..model.families.wrappers import as_causal_lm, auto_class
from ..model.generation import Generator, Prompter, stop_ids
from ..model.loading.fingerprint import sample_fingerprint, whole_digest
from ..model.loading.load import load_model
from ..model.loading.tokenizer import read_tokenizer
from ..model.lora.four_bit import quantize, quantize_experts, require_bitsandbytes
from ..model.objective import ForwardMode
from ..model.transform import replace_forwards
from ..report.console import printable
from ..resume.given_adapter import check_adapter_base, trained_flags
from ..standalone.resize import resize_embeddings


def converse(generator: Generator, prompter: Prompter, max_new_tokens: int) -> None:
    """Print the model's greedy answer to each line of standard input, given the chat so far."""
    turns: list[dict[str, str]] = []
    if sys.stdin.isatty():
        print("Type /reset to start a new conversation, and Ctrl-D to leave.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/reset":
            turns = []
        elif line:
            turns.append({"role": "user", "content": line})
            ids = prompter.encode(turns)
            limit = generator.new_token_limit(ids, max_new_tokens)
            (generated,) = generator.generate([ids], limit, generator.model.device).tolist()
            answer = generator.decode_answer(generated).text
            turns.append(_assistant_message(answer, generator.tokenizer))
            print(printable(answer), flush=True)


def make_prompter(tokenizer: Any, folder: Path, system: str | None, kwargs: Mapping[str, Any]) -> Prompter:
    """Return a `Prompter` with this system prompt and these template arguments, or else those of training."""
    state = RunState.of_model(folder)
    if state is None:
        return Prompter(tokenizer, False, system, kwargs)
    system = state.system_prompt if system is None else system
    return Prompter(tokenizer, state.plain_text, system, {**state.chat_template_kwargs, **kwargs})


def _assistant_message(answer: str, tokenizer: Any) -> dict[str, str]:
    """Turn generated text into a chat message as a server would: reasoning apart, and content after the last tag.

    A template in the harmony format refuses an earlier answer that still has its channels.
    """
    template, message = str(tokenizer.chat_template), {"role": "assistant"}
    tags = {token for token in tokenizer.get_added_vocab() if token.strip() and token in template}
    if not tags.isdisjoint(REASONING_TAGS) and (inline := split_thought(answer)):
        answer, message["reasoning_content"] = inline.rest, inline.thought
    message["content"] = re.split(any_of(tags - {*REASONING_TAGS}), answer)[-1].strip() or answer
    return message


def load_generator(folder: Path, base_name: str | None, trust_remote_code: bool) -> Generator:
    """Load the tokenizer and the model or adapter in `folder`, on the GPU if there is one, ready to generate."""
    if folder.exists() and not holds_model(folder):
        raise UserError(f"{folder} holds no model. For a checkpoint, run `steadytune checkpoint export` first.")
    if base_name and not (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"--base is for an adapter's folder, and {folder} has no {ADAPTER_CONFIG}.")
    try:
        tokenizer = read_tokenizer(str(folder), trust_remote_code)
        if (folder / ADAPTER_CONFIG).exists():
            model = _load_adapter(folder, base_name, len(tokenizer), trust_remote_code)
        else:
            loader = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
            # By default transformers would put kernels from the Hub, which nothing has checked, into some layers.
            options = {"dtype": "auto", "trust_remote_code": trust_remote_code, "use_kernels": False}
            model = loader.from_pretrained(str(folder), **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load {folder}: {one_line(error)}") from None
    has_own_settings = (folder / "generation_config.json").exists()  # peft has taken the base model's.
    stops = stop_ids(GenerationConfig.from_pretrained(folder) if has_own_settings else model.generation_config)
    if torch.cuda.is_available():
        model.cuda()
    replace_forwards(model, ForwardMode(packed=False), model.device)
    return Generator(model.eval(), tokenizer, stops)


def _load_adapter(folder: Path, base_name: str | None, tokens: int, trust_remote_code: bool) -> Any:
    """Load the base model as training does, resized to `tokens` rows, and return it with the adapter on it.

    AutoPeftModelForCausalLM would drop vision towers, and would not dequantize a quantized base.
    """
    from peft import PeftConfig, PeftModel

    settings = PeftConfig.from_pretrained(str(folder))
    name, revision = (base_name, None) if base_name else (str(settings.base_model_name_or_path), settings.revision)
    config, _ = load_config(name, None, trust_remote_code, revision)
    base = load_model(
        name, config if is_for_wrapper(folder) else as_causal_lm(config), None, trust_remote_code, revision
    )
    if RunState.read(folder):  # Another trainer's adapter has no hashes to compare the base's with.
        digest = whole_digest(base, name, rows=len(base.get_input_embeddings().weight))
        identity = model_identity(name, base.config, sample_fingerprint(base), digest)
        check_adapter_base(folder, identity, revision, how_to_name="with --base")
    resize_embeddings(base, tokens)
    flags, dtype = trained_flags(folder), base.dtype
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if flags.get("q_lora"):
        require_bitsandbytes()
        quantize(base, device, dtype)
    adapted = PeftModel.from_pretrained(base, str(folder))
    if flags.get("quantize_moe_experts"):
        quantize_experts(adapted, device, dtype)
    return adapted
