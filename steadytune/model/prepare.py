"""From the model flags to a model that is whole, on the CPU, and ready for an engine."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..config import Config
from ..data.prepare import Prepared
from ..distributed.shared_memory import load_once_per_node
from ..distributed.world import World
from ..errors import UserError
from ..identity import ContinuedRun, RunIdentity
from . import build
from .architecture import Architecture, meta_model
from .assets import ModelAssets
from .assets.base_files import Sources
from .build import adapter_identity, data_identity, model_identity
from .families.wrappers import hide_towers
from .loading.fetch import fetch_weights
from .loading.fingerprint import BaseModelRef, PendingDigest, sample_fingerprint
from .loading.load import compute_buffers_in_fp32, constants, load_model
from .lora import attach
from .new_tokens import keeping_new_rows, prepare_tokens, trained_token_rows
from .objective import ForwardMode
from .parameters import trainable_parameters
from .recompute import Recomputation
from .transform import transform

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedModel:
    model: Any
    mode: ForwardMode
    recomputation: Recomputation
    assets: ModelAssets
    base: BaseModelRef
    identity: RunIdentity
    shapes: dict[str, tuple[int, ...]]  # Of the parameters that train.
    constants: dict[str, torch.Tensor]  # What an export needs besides those.

    @property
    def adapter(self) -> Any:
        """Return peft's configuration, or None where the whole model trains."""
        return self.model.active_peft_config if hasattr(self.model, "peft_config") else None


def prepare_model(
    config: Config,
    architecture: Architecture,
    tokenizer: Any,
    data: Prepared,
    world: World,
    continued: ContinuedRun | None = None,
    starts_training: bool = False,
) -> PreparedModel:
    """Load the base, resize its vocabulary, add the adapter and kernels, and return it ready for an engine.

    Only a run that `starts_training` gives new rows to tokens that the model has never learned.
    """
    architecture = build.continued_architecture(architecture, continued)
    # The ranks of a node map one copy of the weights, so one of them downloads, loads and hashes for all.
    host = socket.gethostname()
    first_on_node = world.all_gather(host).index(host) == world.rank
    model, base = _load_base(config, architecture, world, first_on_node)
    hashed_rows = continued.digest["rows"] if continued and continued.digest else base.vocabulary
    with _hashing_in_background(model, config.model_name_or_path, hashed_rows, world, first_on_node) as wait_for_digest:
        # Another model altogether could take its rank out of step in the collectives that come before the digest.
        _require_same_weights(base.fingerprint, config.model_name_or_path, world)
        untrained = prepare_tokens(model, config, tokenizer, data, world, continued, starts_training)
        with world.fail_together():
            assets = ModelAssets.of(model, tokenizer, data, Sources.of(config))

        longest = max(int(examples.lengths.max()) for examples in (data.train, data.eval) if examples is not None)
        tokens = trained_token_rows(config, architecture, tokenizer, untrained) if config.lora else []
        add_adapter = partial(build.adapt, config=config, tokens=tokens, continued=continued, device=world.device)
        model, mode, recomputation = transform(model, config, longest, world, add_adapter if config.lora else None)
        base = replace(base, digest=wait_for_digest())  # A given adapter and the engine write to the weights in place.

    adapter = None
    if config.lora:
        with world.fail_together(), keeping_new_rows(model, config, tokenizer):
            frozen_tensors = attach.fill_adapter(model, config)
            adapter = adapter_identity(model, config, untrained)
    else:
        frozen_tensors = constants(model)
    if count := hide_towers(model):
        logger.info("Only the language model trains. The other towers stay on the host: %s parameters.", f"{count:,}")
    shapes = {name: tuple(parameter.shape) for name, parameter in trainable_parameters(model).items()}
    base_identity = model_identity(base.name, assets.config, base.fingerprint, base.digest)
    identity = RunIdentity(data_identity(data), base_identity, adapter)
    return PreparedModel(model, mode, recomputation, assets, base, identity, shapes, frozen_tensors)


def _load_base(
    config: Config, architecture: Architecture, world: World, first_on_node: bool
) -> tuple[Any, BaseModelRef]:
    """Load the base on every rank, once for each node. Return it, and a reference to it that has no digest yet."""
    name = config.model_name_or_path
    # Rank 0 goes first. Where the nodes share a cache, the others then find its download.
    fetch = partial(fetch_weights, name, config.cache_dir, config.model_revision, bar=not config.disable_tqdm)
    world.on_rank_zero(fetch)
    with world.fail_together():
        if first_on_node and not world.is_rank_zero:
            fetch()
        if not first_on_node:  # Unpickling a model neither imports its remote code nor registers it with transformers.
            meta_model(architecture.config, config.trust_remote_code)

    def load() -> Any:
        model = load_model(name, architecture.config, config.cache_dir, config.trust_remote_code, config.model_revision)
        if config.precision == "fp32":
            compute_buffers_in_fp32(model, config.trust_remote_code)
        return model

    model = load_once_per_node(load, name, world)
    if model.config.model_type != architecture.config.model_type:
        logger.warning(
            "This run began on the language part of %s alone, so its export has none of the other towers.", name
        )
    if unused := model.stored_layout.unused:
        logger.info("%d tensors of %s, such as %s, do not train and are kept.", len(unused), name, min(unused))
    return model, BaseModelRef(
        name=build.base_name(config),
        cache_dir=config.cache_dir,
        trust_remote_code=config.trust_remote_code,
        altered=architecture.altered,
        quantized=bool(config.q_lora),
        vocabulary=len(model.get_input_embeddings().weight),
        fingerprint=sample_fingerprint(model),
        revision=config.model_revision,
        tensor_names=model.stored_layout.names,
        quantized_experts=config.quantizes_experts,
    )


@contextmanager
def _hashing_in_background(model: Any, name: str, rows: int, world: World, hashes: bool) -> Iterator[Callable[[], Any]]:
    """Hash the weights during the block, on the ranks where `hashes` is true.

    Every rank calls the function that this yields. It returns the digest, or refuses weights that are damaged or that
    differ between ranks.
    """
    with world.fail_together():
        pending = PendingDigest(model, name, rows) if hashes else None

    def wait_for_digest() -> Any:
        with world.fail_together():
            digest = pending.result() if pending else None
        return _require_same_weights(digest, name, world)

    try:
        yield wait_for_digest
    except UserError as error:
        if error.on_every_rank:
            wait_for_digest()  # Damaged weights fail the checks of the model too, and they are the cause to name.
        raise
    finally:
        if pending:
            pending.close()


def _require_same_weights(own_hash: Any, name: str, world: World) -> Any:
    """Return rank 0's hash, and raise on every rank if any has another. A rank that has not hashed gives None."""
    hashes = world.all_gather(own_hash)
    if others := [str(rank) for rank, each in enumerate(hashes) if each not in (None, hashes[0])]:
        raise UserError(
            f"Rank {', '.join(others)} finds other weights in {name} than rank 0. Give every node the same files.",
            on_every_rank=True,
        )
    return hashes[0]
