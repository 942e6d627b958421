"""`steadytune chat OUT`: try a trained model in the terminal."""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from ..checkpoint.run_state import read_state
from ..checkpoint.store import holds_model
from ..errors import UserError, one_line
from ..model.kernels.cpu_linear import use_fast_products
from ..report.console import quiet_libraries
from ..training.samples import answer_text, greedy_settings, prompt_ids


def chat(folder: Path, system: str | None, max_new_tokens: int, trust_remote_code: bool) -> None:
    """Answers each line of standard input, greedily, with the conversation so far."""
    if max_new_tokens < 1:
        raise UserError("--max_new_tokens must be at least 1.")
    if folder.exists() and not holds_model(folder):
        raise UserError(f"{folder} holds no model. For a checkpoint, run `steadytune checkpoint export` first.")
    with quiet_libraries():
        model, tokenizer, stops = _load(folder, trust_remote_code)
        plain_text = read_state(folder).get("steadytune", {}).get("plain_text", False)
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
                print(answer, flush=True)


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _load(folder: Path, trust_remote_code: bool) -> tuple[Any, Any, Any]:
    loader = AutoModelForCausalLM
    if (folder / "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM as loader  # type: ignore[no-redef]
    try:
        model = loader.from_pretrained(str(folder), dtype="auto", trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load {folder}: {one_line(error)}") from None
    own = (folder / "generation_config.json").exists()  # peft has taken the base model's.
    stops = (GenerationConfig.from_pretrained(folder) if own else model.generation_config).eos_token_id
    if torch.cuda.is_available():
        return model.cuda().eval(), tokenizer, stops
    use_fast_products(model)
    return model.eval(), tokenizer, stops
