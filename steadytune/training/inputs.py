"""Everything that is read, and can be found wrong, before any weights load."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config import Config
from ..data.prepare import Prepared, prepare
from ..distributed.world import World
from ..errors import UserError
from ..model.architecture import Architecture, read_architecture
from ..model.lora import require_bitsandbytes
from ..model.tokenizer import load_tokenizer
from ..report.console import colours
from ..report.data import describe_data
from ..report.trackers import tracker_names
from .samples import read_prompts
from .start import first_day

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    architecture: Architecture
    tokenizer: Any
    data: Prepared
    prompts: list[str]


def read_inputs(config: Config, world: World) -> Inputs:
    with world.together():
        _check_flags(config)
        prompts = read_prompts(config)
        architecture = read_architecture(config)
        tokenizer = load_tokenizer(config)
    day = world.on_leader(lambda: first_day(config))
    # Rank 0 fills the cache with every core. The others then find it, or on another node fill their own.
    with world.together():
        if world.leads:
            data = prepare(config, tokenizer, architecture.max_length, day)
            logger.info(describe_data(data, tokenizer, full=config.dry_run, colour=colours()))
    with world.together():
        if not world.leads:
            data = prepare(replace(config, overwrite_cache=False), tokenizer, architecture.max_length, day)
    fingerprints = world.gather(data.train.fingerprint)
    with world.together():
        if others := [str(rank) for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
            raise UserError(f"Rank {', '.join(others)} reads other data than rank 0. Give every node the same files.")
    return Inputs(architecture, tokenizer, data, prompts)


def _check_flags(config: Config) -> None:
    trackers = tracker_names(config)
    if config.logging_dir and "tensorboard" not in trackers:
        logger.info("--logging_dir has no effect without TensorBoard in --report_to.")
    if config.run_name and not {"wandb", "mlflow"} & set(trackers):
        logger.info("--run_name has no effect without wandb or MLflow in --report_to.")
    if config.cuda_graphs:
        logger.info("--cuda_graphs has no effect: micro-batches are not recorded as CUDA graphs.")
    sources = {Path(path).expanduser().resolve() for path in (*config.data_path, *config.eval_data_path)}
    if config.dump_labels and sources & {(dump := Path(config.dump_labels).resolve()), *dump.parents}:
        raise UserError(f"--dump_labels {config.dump_labels} would overwrite the data, or become part of it.")
    if config.q_lora:
        require_bitsandbytes()
    if config.output_dir and Path(config.output_dir).resolve() == Path(config.model_name_or_path).resolve():
        raise UserError("--output_dir is the model's own folder, whose weights the run would replace. Name another.")
    evaluates = config.eval_strategy not in (None, "no") or config.eval_on_start or config.eval_steps
    if evaluates and not (config.eval_data_path or config.eval_fraction):
        logger.warning(
            "There is nothing to evaluate on. Give --eval_data_path or --eval_fraction to see a held-out loss."
        )
