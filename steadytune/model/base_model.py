"""The model that a run started from."""

import copy
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from ..standalone.resize import resize_embeddings
from .load import load_model, weights_fingerprint


@dataclass(frozen=True)
class BaseModelRef:
    """The model that a run started from, in enough detail to load it again for a merge."""

    name: str
    cache_dir: str | None
    trust_remote_code: bool
    from_internlm2: bool
    altered: bool
    quantized: bool
    vocabulary: int  # Before any resize.
    fingerprint: str

    def load(self, config: Any) -> Any:
        """With the rows of new tokens as placeholders: an adapter has its own."""
        stored = copy.deepcopy(config)
        stored.get_text_config().vocab_size = self.vocabulary
        model = load_model(self.name, stored, self.from_internlm2, self.cache_dir, self.trust_remote_code)
        if weights_fingerprint(model) != self.fingerprint:
            raise UserError(f"{self.name} is not the model that the adapter was trained on. Name that with --base.")
        resize_embeddings(model, config.get_text_config().vocab_size)
        return model
