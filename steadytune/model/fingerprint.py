"""Tells one base model from another by the values of its weights, whatever files and dtype they are stored in."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash

from ..errors import UserError

_PIECE = 1 << 20  # Values widened at a time.
_THREADS = 8


def sample_fingerprint(model: Any) -> str:
    """A hash of the first 64 values of each tensor. It is all that some checkpoints know of their base."""
    digest = xxhash.xxh3_64()
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        digest.update(parameter.detach().reshape(-1)[:64].float().numpy().tobytes())
    return digest.hexdigest()


def whole_digest(model: Any, model_name: str, rows: int) -> dict[str, Any]:
    """A hash of every value. The same pass refuses weights that are not finite.

    Of the embedding and the head it takes the first `rows` rows, so that a base stays the same when it gains tokens.
    """
    parameters = dict(model.named_parameters())
    saved = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved and buffer.is_floating_point()}
    tensors = parameters | buffers
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    per_token = {parameter for end in ends for parameter in end.parameters()}

    def hash_tensor(name: str) -> bytes:
        tensor = tensors[name].detach()
        if tensors[name] in per_token:
            tensor = tensor[:rows]
        digest = xxhash.xxh3_128()
        for piece in tensor.reshape(-1).split(_PIECE):
            values = piece.float()
            if name in parameters and not _is_finite(values):  # A buffer may hold infinity as a bound.
                raise UserError(
                    f"The weights of {model_name} are damaged: {name} holds NaN or infinity. Download the model again, "
                    "or name another."
                )
            digest.update(values.numpy().data)
        return digest.digest()

    with ThreadPoolExecutor(_THREADS) as pool:
        digests = b"".join(pool.map(hash_tensor, sorted(tensors)))
    return {"xxh3": xxhash.xxh3_128_hexdigest(digests), "rows": rows}


def _is_finite(values: torch.Tensor) -> bool:
    # A sum is the quickest pass. Large finite values can overflow it too, so a failure gets a second look.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())
