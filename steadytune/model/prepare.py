"""From the model flags to a model that is whole, on the CPU, and ready for an engine."""

import logging
import socket
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..config import Config
from ..data.identity import data_identity
from ..data.prepare import Prepared
from ..distributed.world import World
from ..errors import UserError
from ..standalone.guard import prepare_for_training
from ..standalone.resize import resize_embeddings
from . import identity, lora, outline
from .architecture import Architecture
from .assets import ModelAssets, Sources
from .base_model import BaseModelRef
from .checks.forward import choose_forward_mode
from .experts import warn_of_unquantized_experts
from .fetch import fetch_weights
from .fingerprint import sample_fingerprint, whole_digest
from .kernels.cpu_linear import use_fast_products
from .kernels.fused import fuse
from .load import constants, load_model
from .lora_settings import token_rows, wants_untrained_rows
from .objective import ForwardMode
from .outline import Continued
from .parameters import DTYPES, trained
from .untrained_tokens import untrained_tokens, warn_untrained_tokens
from .wrappers import freeze_towers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedModel:
    model: Any
    mode: ForwardMode
    assets: ModelAssets
    base: BaseModelRef
    identity: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]  # Of the parameters that train.
    constants: dict[str, torch.Tensor]  # What an export needs besides those.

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
    continued: Continued = None,
) -> PreparedModel:
    architecture = outline.continued_architecture(architecture, continued)
    model, base = _load_base(config, architecture, world, continued)
    stored_embedding = model.get_input_embeddings().weight.detach()
    with world.together():
        old, new = resize_embeddings(model, outline.vocabulary_rows(config, tokenizer), config.seed)
        sources = Sources(
            config.model_name_or_path,
            config.config_name,
            config.tokenizer_name,
            config.model_revision,
            config.cache_dir,
        )
        assets = ModelAssets.of(model, tokenizer, data, sources)
    if new > old:
        logger.info(
            "The tokenizer has %d tokens, so the embedding and the head grow from %d rows to %d.",
            len(tokenizer),
            old,
            new,
        )
    if model.config.model_type != architecture.config.model_type:
        logger.warning(
            "This run began on the language part of %s alone, so its export has none of the other towers.", base.name
        )
    if frozen := sum(parameter.numel() for parameter in freeze_towers(model)):
        logger.info("Only the language model trains. The other towers stay frozen: %s parameters.", f"{frozen:,}")

    longest = max(int(examples.lengths.max()) for examples in (data.train, data.eval) if examples is not None)
    mode = choose_forward_mode(model, config, longest, world, DTYPES[config.precision])
    fuse(model, mode.fused)
    prepare_for_training(model)

    known: dict[str, Any] = {
        "data": data_identity(data),
        "model": identity.model_identity(base.name, assets.config, base.fingerprint, base.digest),
        "adapter": None,
    }
    rows = []
    if config.lora:
        added = outline.trained_token_rows(config, architecture, tokenizer)
        found = world.on_leader(lambda: _untrained_rows(config, model, stored_embedding, data, continued))
        untrained = [token for token in found if token not in added]
        with world.together():
            # Added tokens come last, so that a later run can add more.
            model = _adapt(model, config, architecture, [*untrained, *added], world, continued)
            fixed = lora.fill_adapter(model, config)
            known["adapter"] = identity.adapter_identity(model, config, untrained)
        rows = token_rows(model.active_peft_config)
    else:
        fixed = constants(model)
    if world.leads:
        warn_untrained_tokens(data, tokenizer, stored_embedding, rows)
    if world.device.type == "cpu":
        use_fast_products(model)
    shapes = {name: tuple(parameter.shape) for name, parameter in trained(model).items()}
    return PreparedModel(model, mode, assets, base, known, shapes, fixed)


def _load_base(
    config: Config, architecture: Architecture, world: World, continued: Continued
) -> tuple[Any, BaseModelRef]:
    """The ranks of a node map the same files, so one of them downloads, reads and hashes for all."""
    name, host = config.model_name_or_path, socket.gethostname()
    first_on_node = world.gather(host).index(host) == world.rank
    # Rank 0 goes first. Where the nodes share a cache, the others then find its download.
    fetch = partial(fetch_weights, name, config.cache_dir, config.model_revision, bar=not config.disable_tqdm)
    world.on_leader(fetch)
    with world.together():
        if first_on_node and not world.leads:
            fetch()
    with world.together():
        model = load_model(
            name,
            architecture.config,
            architecture.from_internlm2,
            config.cache_dir,
            config.trust_remote_code,
            config.model_revision,
        )
        vocabulary = len(model.get_input_embeddings().weight)
        saved = continued.get("model", {}).get("digest") if continued else None
        digest = whole_digest(model, name, saved["rows"] if saved else vocabulary) if first_on_node else None
    digests = world.gather(digest)
    with world.together():
        if others := [str(rank) for rank, each in enumerate(digests) if each not in (None, digests[0])]:
            raise UserError(
                f"Rank {', '.join(others)} finds other weights in {name} than rank 0. Give every node the same files."
            )
    return model, BaseModelRef(
        name=outline.base_name(config),
        cache_dir=config.cache_dir,
        trust_remote_code=config.trust_remote_code,
        from_internlm2=architecture.from_internlm2,
        altered=architecture.altered,
        quantized=config.q_lora,
        vocabulary=vocabulary,
        fingerprint=sample_fingerprint(model),
        digest=digests[0],
        revision=config.model_revision,
    )


def _untrained_rows(
    config: Config, model: Any, stored_embedding: torch.Tensor, data: Prepared, continued: Continued
) -> list[int]:
    """The template's tokens whose rows train beside the adapter. Frozen, they would keep the model from stopping."""
    if continued is not None:
        return outline.continued_untrained_tokens(continued)
    if config.lora_weight_path or not wants_untrained_rows(config, model):
        return []
    return untrained_tokens(data, stored_embedding)


def _adapt(
    model: Any, config: Config, architecture: Architecture, tokens: list[int], world: World, continued: Continued
) -> Any:
    stock_targets = outline.keeps_stock_targets(model, continued)
    if config.q_lora:
        warn_of_unquantized_experts(model)
        lora.quantize(model, world.device, DTYPES[config.precision])
    adapted = lora.add_adapter(model, config, tokens, architecture.from_internlm2, stock_targets)
    # Checkpoints carry these settings. peft records the path as it was typed, which holds in one working folder only.
    adapted.active_peft_config.base_model_name_or_path = outline.base_name(config)
    return adapted.train()
