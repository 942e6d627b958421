"""Keeps control tokens that stand in a message as text.

Cutting the text around them would change how its pieces are split: SentencePiece marks the start of each piece.
So the whole text goes through a copy of the tokenizer in which control tokens have other names. Each alias is as
long as its token, so that character positions hold on both sides of the exchange.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from ..read.records import BadRow
from .chat_format import any_of


class Literals:
    def __init__(self, backend: Tokenizer, controls: Iterable[str]) -> None:
        self._backend = backend
        self._aliases = {token: chr(0x10F000 + index) * len(token) for index, token in enumerate(sorted(controls))}
        self._exchange = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._controls = re.compile(any_of(self._aliases))
        self._either = re.compile(any_of(self._exchange))

    def occur_in(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._controls.search(value) is not None
        if isinstance(value, dict):
            return any(map(self.occur_in, value)) or any(map(self.occur_in, value.values()))
        return isinstance(value, list) and any(map(self.occur_in, value))

    def are_hidden_in(self, text: str) -> bool:
        return any(alias in text for alias in self._aliases.values())

    def hide(self, value: Any, found: Counter[str]) -> Any:
        """`value` with aliases in place of control tokens, which are counted in `found`."""
        if isinstance(value, dict):
            return {self.hide(key, found): self.hide(item, found) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, found) for item in value]
        if not isinstance(value, str):
            return value
        matches = self._either.findall(value)
        if any(match not in self._aliases for match in matches):
            raise BadRow("the row holds both a control token and a run of private-use characters from U+10F000 up")
        found.update(matches)
        return self.exchange(value)

    def reveal(self, text: str) -> str:
        """Undoes `hide`."""
        return self._either.sub(lambda match: match[0] if match[0] in self._aliases else self._exchange[match[0]], text)

    def exchange(self, text: str) -> str:
        """Gives a rendering its literal text back, and its real control tokens the names that `tokenizer` knows."""
        return self._either.sub(lambda match: self._exchange[match[0]], text)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        spec = json.loads(self._backend.to_str())
        rename, model = self._aliases.get, spec["model"]
        for token in spec["added_tokens"]:
            token["content"] = rename(token["content"], token["content"])
        # The model must not assemble a control token from its characters either.
        if isinstance(model["vocab"], dict):
            model["vocab"] = {rename(piece, piece): index for piece, index in model["vocab"].items()}
        else:
            model["vocab"] = [[rename(piece, piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if self._aliases.keys().isdisjoint((*pair, "".join(pair)))
            ]
        if model.get("unk_token"):
            model["unk_token"] = rename(model["unk_token"], model["unk_token"])
        return Tokenizer.from_str(json.dumps(spec))
