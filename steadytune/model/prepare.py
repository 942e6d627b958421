"""From the model flags to a model that is whole, on the CPU, and ready for an engine."""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any

import torch

from ..checkpoint import identity
from ..config import Config
from ..data.prepare import Prepared
from ..engines.base import DTYPES, trained
from ..errors import UserError
from ..report.data import warn_untrained_tokens
from ..standalone.guard import prepare_for_training
from ..standalone.resize import resize_embeddings
from ..world import World
from . import lora
from .architecture import Architecture
from .card import Card
from .check import choose_path
from .cpu_linear import use_fast_products
from .fused import fuse
from .load import constants, enable_activation_checkpointing, load_model, weights_fingerprint
from .objective import Path
from .tokenizer import added_token_ids

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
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


@dataclass(frozen=True)
class Trainee:
    model: Any
    path: Path
    card: Card
    base: Base
    identity: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]  # Of the parameters that train.
    constants: dict[str, torch.Tensor]

    @property
    def adapter(self) -> Any:
        """peft's configuration, or None where the whole model trains."""
        return self.model.active_peft_config if hasattr(self.model, "peft_config") else None


def prepare_model(config: Config, architecture: Architecture, tokenizer: Any, data: Prepared, world: World) -> Trainee:
    name, dtype = config.model_name_or_path, DTYPES[config.precision]
    with world.together():
        model = load_model(
            name, architecture.config, architecture.from_internlm2, config.cache_dir, config.trust_remote_code
        )
        fingerprint = weights_fingerprint(model)
        if world.leads:
            warn_untrained_tokens(data, tokenizer, model.get_input_embeddings().weight)
        old, new = resize_embeddings(model, len(tokenizer), config.seed)
    if new > old:
        logger.info(
            "The tokenizer has %d tokens, so the embedding and the head grow from %d rows to %d.", new, old, new
        )
    card = Card.of(model, tokenizer, data)
    longest = max(int(examples.lengths.max()) for examples in (data.train, data.eval) if examples is not None)
    path = choose_path(model, config, longest, world, dtype)
    place = str(FilePath(name).resolve()) if FilePath(name).exists() else name
    base = Base(
        name=place,
        cache_dir=config.cache_dir,
        trust_remote_code=config.trust_remote_code,
        from_internlm2=architecture.from_internlm2,
        altered=architecture.altered,
        quantized=config.q_lora,
        vocabulary=old,
        fingerprint=fingerprint,
    )
    known: dict[str, Any] = {
        "data": identity.data_identity(data),
        "model": identity.model_identity(place, card.config, fingerprint),
        "adapter": None,
    }
    if config.gradient_checkpointing:
        enable_activation_checkpointing(model)
    if path.fused:
        fuse(model)
    prepare_for_training(model)
    if config.lora:
        tokens = sorted({*added_token_ids(config, tokenizer), *range(old, new)})
        with world.together():
            if config.q_lora:
                lora.quantize(model, world.device, dtype)
            model = lora.add_adapter(model, config, tokens, architecture.from_internlm2).train()
        known["adapter"] = identity.adapter_identity(model, config.q_lora, tokens)
    if world.device.type == "cpu":
        use_fast_products(model)
    shapes = {name: tuple(parameter.shape) for name, parameter in trained(model).items()}
    return Trainee(model, path, card, base, known, shapes, {} if config.lora else constants(model))
