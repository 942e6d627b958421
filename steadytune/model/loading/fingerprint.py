"""The base that a run started from: how to load it again, and the hashes that identify it in any files and dtype."""

import copy
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...errors import UserError
from ...hashing import new_hash, new_short_hash
from ...standalone.resize import resize_embeddings, set_vocabulary_size, token_tables
from .fetch import fetch_weights
from .load import load_model

_PIECE = 1 << 20  # Values upcast at a time.
_THREADS = 8


def sample_fingerprint(model: Any) -> str:
    """Return a hash of the first 64 values of each tensor. It is all that some checkpoints know of their base."""
    digest = new_short_hash()
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        digest.update(parameter.detach().reshape(-1)[:64].float().numpy().tobytes())
    return digest.hexdigest()


class PendingDigest:
    """A hash of every value, taken in background threads. The same pass refuses weights that are not finite.

    Of the embeddings and the head it takes the first `rows` rows, so that a base stays the same when it gains tokens.

    It reads the memory that the tensors have now, so the model may move, cast or replace them meanwhile. The embeddings
    and the head are hashed at once. No other tensor may be written in place until `result` returns.
    """

    def __init__(self, model: Any, model_name: str, rows: int) -> None:
        saved, tables = model.state_dict(), token_tables(model)
        parameters = dict(model.named_parameters())
        buffers = {name: each for name, each in model.named_buffers() if name in saved and each.is_floating_point()}
        tensors = parameters | buffers
        self._model_name, self._rows, self._parameter_names = model_name, rows, set(parameters)
        self._pool, self._hashes = ThreadPoolExecutor(_THREADS), {}
        for name in sorted(tensors, key=lambda name: name not in tables):
            tensor = tensors[name].detach()
            self._hashes[name] = self._pool.submit(self._hash, name, tensor[:rows] if name in tables else tensor)
        wait(future for name, future in self._hashes.items() if name in tables)

    def result(self) -> dict[str, Any]:
        """Wait for the threads, and return the digest. Raises `UserError` if the weights are damaged."""
        digests = b"".join(self._hashes[name].result() for name in sorted(self._hashes))
        return {"xxh3": new_hash(digests).hexdigest(), "rows": self._rows}

    def close(self) -> None:
        """End the threads, without hashing what they have not begun."""
        self._pool.shutdown(cancel_futures=True)

    def _hash(self, name: str, tensor: torch.Tensor) -> bytes:
        """Return the hash of the tensor's values as fp32. Raises `UserError` if a parameter holds NaN or infinity."""
        # One buffer for all pieces, since glibc does not give back what a thread's own heap has grown by.
        digest, buffer = new_hash(), np.empty(min(tensor.numel(), _PIECE), np.float32)
        for piece in tensor.reshape(-1).split(_PIECE):
            values = buffer[: len(piece)]
            if piece.dtype == torch.bfloat16:
                # Its bits are the upper half of fp32's. torch would give each thread a team of threads of its own.
                np.left_shift(piece.view(torch.uint16).numpy(), 16, out=values.view(np.uint32), dtype=np.uint32)
            else:
                torch.from_numpy(values).copy_(piece)
            if name in self._parameter_names and not np.isfinite(values).all():  # A buffer may have infinite bounds.
                raise UserError(
                    f"The weights of {self._model_name} are damaged: {name} holds NaN or infinity. Download the model "
                    "again, or name another."
                )
            digest.update(values.data)
        return digest.digest()


def whole_digest(model: Any, model_name: str, rows: int) -> dict[str, Any]:
    """Return the hash of all of the model's values, as `PendingDigest` takes it."""
    with closing(PendingDigest(model, model_name, rows)) as pending:
        return pending.result()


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
        """Load the base and resize it to `config`'s vocabulary. Raises `UserError` if its weights have changed."""
        stored = copy.deepcopy(config)
        set_vocabulary_size(stored, self.vocabulary)
        fetch_weights(self.name, self.cache_dir, self.revision)
        model = load_model(self.name, stored, self.cache_dir, self.trust_remote_code, self.revision)
        if self.digest is None:
            matches = sample_fingerprint(model) == self.fingerprint
        else:
            matches = whole_digest(model, self.name, self.digest["rows"]) == self.digest
        if not matches:
            raise UserError(f"{self.name} is not the model that the adapter was trained on. Name that with --base.")
        resize_embeddings(model, config.get_text_config().vocab_size)  # An adapter brings its own new rows.
        return model

    def is_intact(self, config: Any) -> bool:
        """Return whether the base still loads, and has the weights that the run started from."""
        try:
            self.load(config)
        except UserError:
            return False
        return True
