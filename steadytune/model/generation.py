"""Greedy answers to prompts, as a server would give them. Samples, predictions and the chat all come from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from ..errors import UserError, one_line
from .architecture import context_length

Ids = Sequence[int] | np.ndarray


class Answer(NamedTuple):
    text: str  # Without the token that stopped it. Added tokens stay visible, since they may be what is being learned.
    stopped: bool  # False if the length limit ended it.


@dataclass(frozen=True)
class Prompter:
    """Formats a conversation as the model's training rows were."""

    tokenizer: Any
    plain_text: bool
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, Any]

    def encode(self, turns: Sequence[Mapping[str, str]]) -> list[int]:
        """Return the token ids of the prompt for `turns`. A model that learned plain text continues the last turn."""
        if self.plain_text or not self.tokenizer.chat_template:
            return self.tokenizer.encode(turns[-1]["content"])
        opening = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        try:
            return self.tokenizer.apply_chat_template(
                [*opening, *turns], add_generation_prompt=True, return_dict=False, **self.chat_template_kwargs
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The chat template cannot write this prompt: {one_line(error)}") from None


@dataclass(frozen=True)
class Generator:
    model: Any
    tokenizer: Any
    stops: Sequence[int]

    def new_token_limit(self, prompt: Ids, max_new_tokens: int) -> int:
        """Return `max_new_tokens`, cut to what the context holds after `prompt`. Raises if no token fits."""
        context = context_length(self.model.config)
        if context and len(prompt) >= context:
            raise UserError(f"A prompt of {len(prompt):,} tokens leaves no room in the model's context for an answer.")
        return min(max_new_tokens, context - len(prompt)) if context else max_new_tokens

    def generate(self, prompts: Sequence[Ids], limit: int, device: torch.device, synced: bool = False) -> torch.Tensor:
        """Return up to `limit` greedy tokens for each prompt. `synced` keeps a rank going until all are done."""
        width, padding = max(map(len, prompts)), self.stops[0] if self.stops else 0
        ids = torch.tensor([[padding] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        settings = GenerationConfig(
            max_new_tokens=limit,
            eos_token_id=list(self.stops) or None,
            pad_token_id=padding,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
        )
        # transformers would compute a mixture's balancing loss at each token, and fail on the length of the mask.
        has_router_loss = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        options = {"output_router_logits": False} if has_router_loss else {}
        outputs = self.model.generate(
            input_ids=ids, attention_mask=mask, generation_config=settings, synced_gpus=synced, **options
        )
        return outputs[:, width:]

    def before_stop(self, ids: Sequence[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self.stops, ids))

    def decode_answer(self, ids: Sequence[int]) -> Answer:
        """Decode `ids` up to the first stop token, and say whether there was one."""
        body = self.before_stop(ids)
        return Answer(self.tokenizer.decode(body, clean_up_tokenization_spaces=False).strip(), len(body) < len(ids))


def stop_ids(settings: Any) -> list[int]:
    """Return the EOS ids of a configuration or its dict, as a list. transformers allows one id, a list, or None."""
    stops = settings.get("eos_token_id") if isinstance(settings, dict) else getattr(settings, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())
