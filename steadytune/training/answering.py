"""Answers many prompts on an engine: in batches, and with each rank taking its share.

Greedy answers to --sample_prompts, from the model as it trains.
"""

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
    assets: ModelAssets
    objective: Objective
    engine: Engine
    world: World
    batch_size: int  # On each rank.

    @property
    def generator(self) -> Generator:
        """It stops where the export does."""
        return Generator(self.objective.inner, self.assets.tokenizer, stop_ids(self.assets.generation))

    def answers(self, prompts: Sequence[Ids], most: int) -> Iterator[tuple[int, Answer]]:
        """Each prompt's index and answer, in no fixed order. Every rank must take part, and each gets them all."""
        for indices, room in self._rounds(prompts, most):
            # Sharded weights are gathered for each token, so a rank that has no prompt of its own repeats one.
            own = indices[self.world.rank :: self.world.size] or indices[:1]
            generated = self.engine.infer(partial(self._generate, [prompts[index] for index in own], room))
            answers = dict(zip(own, map(self.generator.read, generated.tolist()), strict=True))
            for of_a_rank in self.world.gather(answers)[: len(indices)]:
                yield from of_a_rank.items()

    def _rounds(self, prompts: Sequence[Ids], most: int) -> Iterator[tuple[list[int], int]]:
        """The prompts that can go together with no effect on each other, and how long their answers may be.

        A model that cannot keep packed examples apart may not ignore padding either, so it gets none.
        """
        groups = defaultdict(list)
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            length = None if self.objective.mode.packed else len(prompts[index])
            groups[self.generator.room(prompts[index], most), length].append(index)
        size = self.batch_size * self.world.size
        for (room, _), indices in groups.items():
            for first in range(0, len(indices), size):
                yield indices[first : first + size], room

    def _generate(self, prompts: list[Ids], most: int) -> torch.Tensor:
        with self.objective.own_attention():
            return self.generator.generate(prompts, most, self.world.device, in_step=self.world.size > 1)


def read_prompts(config: Config) -> list[str]:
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
    """Before the weights load: the run's template must take each prompt, and the model have room to answer."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = data.chat_template
    longest = max(map(len, _encode(prompts, data, tokenizer)), default=0)
    if context and longest >= context:
        raise UserError(f"One of --sample_prompts has {longest:,} tokens, and the model's context is {context:,}.")


def _encode(prompts: list[str], data: Prepared, tokenizer: Any) -> list[list[int]]:
    prompter = Prompter(tokenizer, data.plain_text, data.system_prompt, data.chat_template_kwargs)
    return [prompter.ids([{"role": "user", "content": prompt}]) for prompt in prompts]


def sample(prompts: list[str], data: Prepared, answerer: Answerer, max_new_tokens: int) -> str:
    """Every rank must call this."""
    answers = dict(answerer.answers(_encode(prompts, data, answerer.assets.tokenizer), max_new_tokens))
    return "\n".join(f"> {prompt}\n{answers[index].text}" for index, prompt in enumerate(prompts))
