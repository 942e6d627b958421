"""The model that a run started from."""

import copy
from dataclasses import dataclass
from typing import Any

from ...errors import UserError
from ...standalone.resize import resize_embeddings, set_vocabulary_size
from .fetch import fetch_weights
from .fingerprint import sample_fingerprint, whole_digest
from .load import load_model


@dataclass(frozen=True)
class BaseModelRef:
    """The model that a run started from, in enough detail to load it again for a merge."""

    name: str
    cache_dir: str | None
    trust_remote_code: bool
    altered: bool
    quantized: bool
    vocabulary: int  # Before any resize.
    fingerprint: str
    digest: dict[str, Any] | None = None  # Some checkpoints have only the fingerprint.
    revision: str | None = None
    tensor_names: dict[str, str] | None = None  # As in `StoredLayout`. Some checkpoints lack them.
    quantized_experts: bool = False

    def load(self, config: Any) -> Any:
        """With the rows of new tokens as placeholders: an adapter has its own."""
        stored = copy.deepcopy(config)
        set_vocabulary_size(stored, self.vocabulary)
        fetch_weights(self.name, self.cache_dir, self.revision)
        model = load_model(self.name, stored, self.cache_dir, self.trust_remote_code, self.revision)
        if not self._matches(model):
            raise UserError(f"{self.name} is not the model that the adapter was trained on. Name that with --base.")
        resize_embeddings(model, config.get_text_config().vocab_size)
        return model

    def is_intact(self, config: Any) -> bool:
        """Whether it still loads, and has the weights that the run started from."""
        try:
            self.load(config)
        except UserError:
            return False
        return True

    def _matches(self, model: Any) -> bool:
        if self.digest is None:
            return sample_fingerprint(model) == self.fingerprint
        return whole_digest(model, self.name, self.digest["rows"]) == self.digest
