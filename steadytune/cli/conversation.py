"""The conversation of `steadytune chat`, with a model that the stock libraries load."""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from ..checkpoint.model_files import holds_model
from ..checkpoint.run_state import RunState
from ..errors import UserError, one_line
from ..model.kernels.cpu_linear import use_fast_products
from ..model.wrappers import auto_class
from ..report.console import printable, quiet_libraries
from ..standalone.resize import resize_embeddings
from ..training.samples import answer_text, greedy_settings, prompt_ids


def converse(folder: Path, system: str | None, max_new_tokens: int, trust_remote_code: bool) -> None:
    """Answers each line of standard input, greedily, with the conversation so far."""
    if folder.exists() and not holds_model(folder):
        raise UserError(f"{folder} holds no model. For a checkpoint, run `steadytune checkpoint export` first.")
    with quiet_libraries():
        model, tokenizer, stops = _load(folder, trust_remote_code)
        state = RunState.read(folder)
        plain_text = state is not None and state.plain_text
        opening = [{"role": "system", "content": system}] if system else []
        messages = list(opening)
        if sys.stdin.isatty():
            print("Type /reset to start a new conversation, and Ctrl-D to leave.")
        while (line := _next_line()) is not None:
            if line == "/reset":
                messages = list(opening)
            elif line:
                messages.append({"role": "user", "content": line})
                ids = torch.tensor([prompt_ids(tokenizer, messages, plain_text)], device=model.device)
                settings = greedy_settings(model, stops, ids.shape[1], max_new_tokens)
                outputs = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings)
                answer = answer_text(tokenizer, outputs[0, ids.shape[1] :].tolist(), stops)
                messages.append({"role": "assistant", "content": answer})
                print(printable(answer), flush=True)


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _load(folder: Path, trust_remote_code: bool) -> tuple[Any, Any, Any]:
    """The model, its tokenizer, and the tokens that end an answer."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if (folder / "adapter_config.json").exists():
            model = _load_adapter(folder, len(tokenizer), trust_remote_code)
        else:
            loader = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
            model = loader.from_pretrained(str(folder), dtype="auto", trust_remote_code=trust_remote_code)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load {folder}: {one_line(error)}") from None
    has_own_settings = (folder / "generation_config.json").exists()  # peft has taken the base model's.
    stops = (GenerationConfig.from_pretrained(folder) if has_own_settings else model.generation_config).eos_token_id
    if torch.cuda.is_available():
        return model.cuda().eval(), tokenizer, stops
    use_fast_products(model)
    return model.eval(), tokenizer, stops


def _load_adapter(folder: Path, tokens: int, trust_remote_code: bool) -> Any:
    """Not by AutoPeftModelForCausalLM, which cannot load every image-text base whole."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    settings = PeftConfig.from_pretrained(str(folder))
    name, options = settings.base_model_name_or_path, {"revision": settings.revision}
    options["trust_remote_code"] = trust_remote_code
    for_wrapper = any(".language_model." in key or ".text_model." in key for key in load_peft_weights(folder, "cpu"))
    loader = auto_class(AutoConfig.from_pretrained(name, **options)) if for_wrapper else AutoModelForCausalLM
    base = loader.from_pretrained(name, dtype="auto", **options)
    resize_embeddings(base, tokens)
    return PeftModel.from_pretrained(base, str(folder))
