"""Everything that is read, and can be found wrong, before any weights load."""

import logging
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..config.declaration import is_jinja
from ..data.prepare import Prepared, label_dump_file, prepare
from ..distributed.world import World
from ..errors import UserError
from ..model.architecture import context_length, read_architecture
from ..model.build import Inputs
from ..model.loading.tokenizer import load_tokenizer
from ..model.lora.four_bit import require_bitsandbytes
from ..report.console import use_colour
from ..report.data import describe_data
from ..report.trackers import tracker_names
from ..resume.candidates import data_settings
from .answering import check_prompts, read_prompts

logger = logging.getLogger(__name__)


class Rows(NamedTuple):
    """Data that a Python caller has in memory: each a `datasets.Dataset` or a list of dicts."""

    train: Any = None
    eval: Any = None


def read_inputs(config: Config, rows: Rows, world: World, full_report: bool, purpose: str = "training") -> Inputs:
    """Read and check the model's config, the tokenizer, the data and the sample prompts. Every rank calls this."""
    if path := config.dump_labels:
        world.on_rank_zero(lambda: label_dump_file(path).check(config))
    seed, day = world.on_rank_zero(lambda: data_settings(config))
    day = world.broadcast(day or date.today().isoformat())  # Ranks may start on either side of midnight.
    config = replace(config, data_seed=seed)
    with world.fail_together():
        _check_flags(config)
        prompts = read_prompts(config)
        architecture = read_architecture(config)
        tokenizer = load_tokenizer(config)
    context = context_length(architecture.config)
    arguments = (tokenizer, context, day, rows.train, rows.eval, purpose)
    # Rank 0 fills the cache with every core. The others then find it, or on another node fill their own.
    with world.fail_together():
        if world.is_rank_zero:
            data = prepare(config, *arguments)
            logger.info(describe_data(data, tokenizer, full=full_report, colour=use_colour()))
    with world.fail_together():
        if not world.is_rank_zero:
            data = prepare(replace(config, overwrite_cache=False), *arguments)
    fingerprints = world.all_gather(data.train.fingerprint)
    with world.fail_together():
        if others := [str(rank) for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
            raise UserError(f"Rank {', '.join(others)} reads other data than rank 0. Give every node the same files.")
        _check_evaluation(config, data)
        check_prompts(prompts, data, tokenizer, context)
    return Inputs(architecture, tokenizer, data, prompts)


def label_flags(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Return the flags that decide the labels and that the export's files do not carry, for `steadytune eval`."""
    names = (
        *("use_special_tokens", "train_on", "model_max_length"),
        *("drop_reasoning", "chat_template_kwargs", "tags_in_text"),
    )
    flags = {name: getattr(config, name) for name in names}
    # A template from a file, or given as text, is the export's own from now on.
    if not (is_jinja(config.template) or Path(config.template).exists()):
        flags["template"] = config.template if config.template != "auto" else inputs.data.template_name
    return flags


def _check_flags(config: Config) -> None:
    """Log the tracker and best-model flags that have no effect, and raise if --q_lora lacks bitsandbytes."""
    trackers = tracker_names(config)
    if config.logging_dir and "tensorboard" not in trackers:
        logger.info("--logging_dir has no effect without TensorBoard in --report_to.")
    if config.run_name and not {"wandb", "mlflow"} & set(trackers):
        logger.info("--run_name has no effect without wandb or MLflow in --report_to.")
    if (config.metric_for_best_model or config.greater_is_better) and not config.needs_evaluation:
        logger.info("--metric_for_best_model and --greater_is_better have no effect without --load_best_model_at_end.")
    if config.q_lora:
        require_bitsandbytes()


def _check_evaluation(config: Config, data: Prepared) -> None:
    """Raise or warn if the flags ask for evaluation and there is no evaluation data."""
    if data.eval is not None:
        return
    advice = "Give --eval_data_path or --eval_fraction"
    if config.needs_evaluation:
        raise UserError(f"--load_best_model_at_end and --early_stopping_patience need evaluation data. {advice}.")
    if config.eval_strategy not in (None, "no") or config.eval_on_start or config.eval_steps:
        logger.warning("There is nothing to evaluate on. %s to see a held-out loss.", advice)
