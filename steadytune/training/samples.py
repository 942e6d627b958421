"""Greedy answers to --sample_prompts, from the model as it trains."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from ..config import Config
from ..distributed.world import World
from ..errors import UserError
from ..model.assets import ModelAssets
from .hardware import Hardware


def read_prompts(config: Config) -> list[str]:
    prompts = []
    for text in config.sample_prompts:
        try:
            is_file = Path(text).expanduser().is_file()
        except (OSError, ValueError, RuntimeError):  # Too long for a file name, or `~` before no user's.
            is_file = False
        if not is_file and text.endswith(".txt") and " " not in text:
            raise UserError(f"--sample_prompts names the file {text}, which does not exist.")
        try:
            prompts += Path(text).expanduser().read_text(encoding="utf-8-sig").splitlines() if is_file else [text]
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read --sample_prompts {text} as UTF-8 text: {error}") from None
    return [prompt for prompt in prompts if prompt.strip()]


def prompt_ids(tokenizer: Any, messages: list[dict[str, str]], plain_text: bool) -> list[int]:
    """A model that learned plain text continues the last message as it stands."""
    if plain_text or not tokenizer.chat_template:
        return tokenizer.encode(messages[-1]["content"])
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def greedy_settings(model: Any, stops: Any, prompt_length: int, most: int) -> Any:
    """Stops at the end of the context too, where learned position embeddings would fail."""
    room = (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30) - prompt_length
    if room < 1:
        raise UserError(f"A prompt of {prompt_length} tokens leaves no room in the model's context for an answer.")
    first_stop = stops[0] if isinstance(stops, list) else stops
    neutral = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
    return GenerationConfig(max_new_tokens=min(most, room), eos_token_id=stops, pad_token_id=first_stop, **neutral)


def answer_text(tokenizer: Any, ids: list[int], stops: Any) -> str:
    """Added tokens stay visible, since they may be what is being learned."""
    ended = bool(ids) and ids[-1] in (stops if isinstance(stops, list) else [stops])
    return tokenizer.decode(ids[:-1] if ended else ids).strip()


@dataclass(frozen=True)
class Sampler:
    prompts: list[str]
    max_new_tokens: int
    plain_text: bool
    assets: ModelAssets
    hardware: Hardware
    world: World

    def sample(self) -> str:
        """Every rank must call this, because sharded weights are gathered for each token."""
        generated = [self.hardware.engine.infer(partial(self._generate, prompt)).tolist() for prompt in self.prompts]
        answers = [answer_text(self.assets.tokenizer, ids, self.assets.generation.eos_token_id) for ids in generated]
        return "\n".join(f"> {prompt}\n{answer}" for prompt, answer in zip(self.prompts, answers, strict=True))

    def _generate(self, prompt: str) -> torch.Tensor:
        model, stops = self.hardware.objective.inner, self.assets.generation.eos_token_id
        ids = prompt_ids(self.assets.tokenizer, [{"role": "user", "content": prompt}], self.plain_text)
        inputs = torch.tensor([ids], device=self.world.device)
        with self.hardware.objective.own_attention():
            outputs = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                generation_config=greedy_settings(model, stops, len(ids), self.max_new_tokens),
                logits_processor=[self._follow_leader],
                synced_gpus=False,
            )
        return outputs[0, len(ids) :]

    def _follow_leader(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A rank whose rounding chose another token could stop early, and leave the others waiting."""
        forced = torch.full_like(scores, -torch.inf)
        forced[:, self.world.broadcast(int(scores.argmax()))] = 0
        return forced
