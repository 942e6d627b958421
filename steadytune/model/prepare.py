"""From the model flags to a model that is whole, on the CPU, and ready for an engine."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..config import Config
from ..data.identity import data_identity
from ..data.prepare import Prepared
from ..distributed.world import World
from ..standalone.guard import prepare_for_training
from ..standalone.resize import resize_embeddings
from . import identity, lora
from .architecture import Architecture
from .assets import ModelAssets
from .base_model import BaseModelRef
from .checks.forward import choose_forward_mode
from .kernels.cpu_linear import use_fast_products
from .kernels.fused import fuse
from .load import constants, load_model, weights_fingerprint
from .objective import ForwardMode
from .outline import base_name, trained_token_rows
from .parameters import DTYPES, trained
from .untrained_tokens import warn_untrained_tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedModel:
    model: Any
    mode: ForwardMode
    assets: ModelAssets
    base: BaseModelRef
    identity: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]  # Of the parameters that train.
    constants: dict[str, torch.Tensor]

    @property
    def adapter(self) -> Any:
        """peft's configuration, or None where the whole model trains."""
        return self.model.active_peft_config if hasattr(self.model, "peft_config") else None


def prepare_model(
    config: Config,
    architecture: Architecture,
    tokenizer: Any,
    data: Prepared,
    world: World,
    continued: Mapping[str, Any] | None = None,
) -> PreparedModel:
    """`continued` is the identity stored by the run that this one continues, if there is one."""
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
    assets = ModelAssets.of(model, tokenizer, data)
    longest = max(int(examples.lengths.max()) for examples in (data.train, data.eval) if examples is not None)
    mode = choose_forward_mode(model, config, longest, world, dtype)
    place = base_name(config)
    base = BaseModelRef(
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
        "data": data_identity(data),
        "model": identity.model_identity(place, assets.config, fingerprint),
        "adapter": None,
    }
    if mode.fused:
        fuse(model)
    prepare_for_training(model)
    if config.lora:
        tokens = trained_token_rows(config, architecture, tokenizer)
        with world.together():
            if config.q_lora:
                lora.quantize(model, world.device, dtype)
            model = lora.add_adapter(model, config, tokens, architecture.from_internlm2).train()
        known["adapter"] = identity.adapter_identity(model, config.q_lora, tokens)
    if world.device.type == "cpu":
        use_fast_products(model)
    shapes = {name: tuple(parameter.shape) for name, parameter in trained(model).items()}
    return PreparedModel(model, mode, assets, base, known, shapes, {} if config.lora else constants(model))
