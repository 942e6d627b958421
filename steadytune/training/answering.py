"""Greedy generation on a training engine, for --sample_prompts and for `steadytune eval --predictions`."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..config import Config
from ..data.prepare import Prepared
from ..distributed.world import World
from ..engines.interface import Engine
from ..errors import UserError
from ..model.assets import ModelAssets
from ..model.generation import Answer, Generator, Ids, Prompter, stop_ids
from ..model.objective import Objective


@dataclass(frozen=True)
class Answerer:
    """Generates answers to many prompts in batches, with each rank taking its share."""

    assets: ModelAssets
    objective: Objective
    engine: Engine
    world: World
    batch_size: int  # On each rank.

    @property
    def generator(self) -> Generator:
        """Return a `Generator` for the model, with the stop tokens that the export will have."""
        return Generator(self.objective.inner, self.assets.tokenizer, stop_ids(self.assets.generation))

    def answers(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        """Yield each prompt's index and greedy answer, in no fixed order. Every rank calls this and gets them all."""
        for indices, room in self._batches(prompts, max_new_tokens):
            # Sharded weights are gathered for each token, so a rank that has no prompt of its own repeats one.
            own = indices[self.world.rank :: self.world.size] or indices[:1]
            generated = self.engine.infer(partial(self._generate, [prompts[index] for index in own], room))
            answers = dict(zip(own, map(self.generator.decode_answer, generated.tolist()), strict=True))
            for rank_answers in self.world.all_gather(answers)[: len(indices)]:
                yield from rank_answers.items()

    def _batches(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[list[int], int]]:
        """Yield batches of prompt indices that can be generated together, each with its limit on new tokens.

        A model that cannot keep packed examples apart may not ignore padding either, so it gets none.
        """
        groups = defaultdict(list)
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            length = None if self.objective.mode.packed else len(prompts[index])
            groups[self.generator.new_token_limit(prompts[index], max_new_tokens), length].append(index)
        size = self.batch_size * self.world.size
        for (room, _), indices in groups.items():
            for first in range(0, len(indices), size):
                yield indices[first : first + size], room

    def _generate(self, prompts: list[Ids], max_new_tokens: int) -> torch.Tensor:
        """Generate new tokens for one batch of prompts, under the model's own attention and not the packed one."""
        with self.objective.own_attention():
            return self.generator.generate(prompts, max_new_tokens, self.world.device, synced=self.world.size > 1)


def read_prompts(config: Config) -> list[str]:
    """Return the prompts of --sample_prompts. A value that names a file gives one prompt for each line."""
    prompts = []
    for text in config.sample_prompts:
        path = os.path.expanduser(text)
        if os.path.isfile(path):
            try:
                prompts += Path(path).read_text(encoding="utf-8-sig").splitlines()
            except (OSError, UnicodeError) as error:
                raise UserError(f"Cannot read --sample_prompts {text} as UTF-8 text: {error}") from None
        elif text.endswith(".txt") and " " not in text:
            raise UserError(f"--sample_prompts names the file {text}, which does not exist.")
        else:
            prompts.append(text)
    return [prompt for prompt in prompts if prompt.strip()]


def check_prompts(prompts: list[str], data: Prepared, tokenizer: Any, context: int | None) -> None:
    """Raise if the run's chat template refuses a sample prompt, or a prompt fills the model's context."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = data.chat_template
    longest = max(map(len, _encode(prompts, data, tokenizer)), default=0)
    if context and longest >= context:
        raise UserError(f"One of --sample_prompts has {longest:,} tokens, and the model's context is {context:,}.")


def _encode(prompts: list[str], data: Prepared, tokenizer: Any) -> list[list[int]]:
    """Return the token ids of each prompt, rendered as a user's turn under the run's template."""
    prompter = Prompter(tokenizer, data.plain_text, data.system_prompt, data.chat_template_kwargs)
    return [prompter.encode([{"role": "user", "content": prompt}]) for prompt in prompts]


def sample(prompts: list[str], data: Prepared, answerer: Answerer, max_new_tokens: int) -> str:
    """Generate an answer to each prompt, and return both as text for the log. Every rank must call this."""
    answers = dict(answerer.answers(_encode(prompts, data, answerer.assets.tokenizer), max_new_tokens))
    return "\n".join(f"> {prompt}\n{answers[index].text}" for index, prompt in enumerate(prompts))
