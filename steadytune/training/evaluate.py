"""`steadytune eval`: measures models, adapters and checkpoints on data, on any engine, and scores their answers."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, filterfalse
from os.path import expanduser
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..checkpoint import store
from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.declaration import path_to_write
from ..config.model import LoraFlags
from ..config.optimization import OptimizationFlags
from ..config.run import ExportFlags, RunFlags
from ..data.batching.pack import Pack
from ..data.result_file import PREDICTION_FIELDS, ResultFile
from ..distributed.world import World
from ..engines.layout import choose_layout
from ..engines.zero.config import with_deepspeed_values
from ..errors import UserError, same_on_every_rank
from ..export.from_checkpoint import export_checkpoint
from ..hashing import hash_file
from ..model.architecture import read_architecture
from ..model.kernels.loss import Logits
from ..model.loading.load import stored_dtype
from ..model.loading.quantized import check_quantization
from ..model.objective import Objective
from ..model.parameters import DTYPES, trainable_parameters
from ..model.prepare import prepare_model
from ..report.scores import describe_scores, score_table
from ..resume.given_adapter import check_given_adapter, resolve_adapter
from ..schedule import new_plan
from .answering import Answerer
from .hardware import build_engine, fit_to_device, joined_process, make_batcher
from .loop import evaluation_batches
from .predictions import Prediction, check_answers, predict
from .preflight import Rows, read_inputs

logger = logging.getLogger(__name__)

Result = dict[str, Any]  # A model's figures, as --json has them, and its "predictions".
# Returns the caller's flags over some defaults, and the notes for the user on those flags.
MakeConfig = Callable[[dict[str, Any]], tuple[Config, list[str]]]

_TRAINING_ONLY = {spec.name for group in (OptimizationFlags, RunFlags, ExportFlags) for spec in fields(group)}
_TRAINING_ONLY |= {"auto_fit", "memory_limit"}
_TRAINING_ONLY -= {"per_device_eval_batch_size", "seed", "data_seed", "disable_tqdm"}
_OF_ADAPTER = {spec.name for spec in fields(LoraFlags)} - {"q_lora", "quantize_moe_experts"}
_FIGURES = ("perplexity", "accuracy", "tokens", "answers", "exact", "unanswered", "stopped", "max_new_tokens")


@dataclass(frozen=True)
class Request:
    """What to measure and to write, beside the flags that `Config` has."""

    models: Sequence[str]
    with_base: bool = False
    predictions: str | None = None
    json: str | None = None
    max_new_tokens: int | None = None
    score: Callable[[Prediction], float] | None = None
    rows: Any = None  # In place of the data flags.

    @property
    def compares(self) -> bool:
        return len(self.models) > 1 or self.with_base

    @property
    def generates(self) -> bool:
        """Return whether answers are generated. They are not for one model's loss on the console, which is quick."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens > 0
        return bool(self.compares or self.predictions or self.json or self.score)

    def check(self) -> None:
        if (self.max_new_tokens or 0) < 0 or (not self.generates and (self.predictions or self.score)):
            raise UserError("--max_new_tokens must be at least 1, or 0 if no predictions are asked for.")
        if len({file.path.resolve() for file in self.files}) < len(self.files):
            raise UserError("--predictions and --json name the same file.")

    @property
    def files(self) -> list[ResultFile]:
        """Return the files to write: the predictions, and then the figures, as far as they are asked for."""
        return [file for file in (self._predictions_file, self._json_file) if file]

    @property
    def _predictions_file(self) -> ResultFile | None:
        return _result_file("--predictions", self.predictions, PREDICTION_FIELDS, ("model", "turn"))

    @property
    def _json_file(self) -> ResultFile | None:
        return _result_file("--json", self.json, ("model", "loss"), (*_FIGURES, "calls", "right_calls", "score"))

    def write(self, results: list[Result]) -> None:
        """Write the files for the models that have been measured so far."""
        if file := self._predictions_file:
            file.write(
                {"model": result["model"], **line} if self.compares else line
                for result in results
                for line in result["predictions"]
            )
        if file := self._json_file:
            figures = [
                {name: _finite_or_none(value) for name, value in result.items() if name != "predictions"}
                for result in results
            ]
            file.write([figures if self.compares else figures[0]])


def _result_file(flag: str, path: str | None, names: tuple[str, ...], optional: tuple[str, ...]) -> ResultFile | None:
    return None if path is None else ResultFile(flag, Path(path_to_write(flag, path)), names, optional)


def _finite_or_none(value: Any) -> Any:
    """Return None for NaN and infinity, which JSON does not have, and any other value as it is."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def evaluate(request: Request, make_config: MakeConfig) -> list[Result]:
    """Measure each model in turn, print and write the figures, and return them. Every rank calls this."""
    with same_on_every_rank():
        request.check()
        configs, notes = zip(*(_config_of(model, request, make_config) for model in request.models), strict=True)
    results: list[Result] = []
    with joined_process(configs[0], builds_engine=True) as world:
        for note in dict.fromkeys(chain(*notes)):
            logger.info(note)
        for file in request.files:
            world.on_rank_zero(partial(file.check, configs[0]))
        fingerprints = set()
        for name, config in _models(request, configs, world):
            if request.compares:
                logger.info("%-11s %s", "Measuring", name)
            result, fingerprint = _measure(config, request, world)
            gc.collect()  # The model is held in cycles, and the next one needs its memory.
            results.append({"model": name, **result})
            fingerprints.add(fingerprint)
            world.on_rank_zero(lambda: request.write(results))  # Before the caller's function, which may raise.
            if request.score and result["answers"]:
                results[-1]["score"] = world.on_rank_zero(partial(_mean_score, request.score, result["predictions"]))
                world.on_rank_zero(lambda: request.write(results))
            logger.info(describe_scores(results[-1]))
        if len(results) > 1:
            logger.info("\n%s", score_table(results))
        if len(fingerprints) > 1:
            logger.warning("The models' templates or labels differ, so their losses are over different tokens.")
        for file in request.files:
            logger.info("%-11s %s", "Wrote", file.path)
    return results


def _mean_score(score: Callable[[Prediction], float], predictions: list[Prediction]) -> float:
    return fmean(score(dict(each)) for each in predictions if each["answer"] is not None)


def _config_of(model: str, request: Request, make_config: MakeConfig) -> tuple[Config, list[str]]:
    """Build a model's `Config` from the flags, over the settings that it was trained with. Return it and the notes."""
    state = RunState.of_model(Path(expanduser(model)))
    defaults = {"model_name_or_path": model, **(state.label_flags if state else {})}
    needs_whole_rows = request.compares or (request.generates and not (state and state.plain_text))
    trained_length = defaults.pop("model_max_length", None) if needs_whole_rows else None
    config, notes = make_config(defaults)
    config = replace(config, model_name_or_path=model)  # A run's configuration file names its base.
    if trained_length and not config.model_max_length:
        notes.append(f"Rows are measured whole, where training cut them to {trained_length:,} tokens.")
    if config.eval_data_path or config.eval_fraction or config.validation_split_percentage:
        raise UserError("`steadytune eval` measures all the rows of --data_path. Name the file with that flag alone.")
    # The rows that a run would train on are the measured ones here, so the flags for evaluation data choose those.
    if config.dataset_test_split:
        config = replace(config, dataset_train_split=config.dataset_test_split, dataset_test_split=None)
    if config.max_eval_samples:
        config = replace(config, max_train_samples=config.max_eval_samples, max_eval_samples=None)
    unused = sorted(_TRAINING_ONLY.intersection(config.given))
    if unused:
        notes.append(f"These have no effect on an evaluation: --{', --'.join(unused)}.")
    used = {name: value for name, value in config.given.items() if name not in unused}
    return Config(**with_deepspeed_values(used, config.deepspeed)), notes  # The engine holds the flags to its file.


def _models(request: Request, configs: Sequence[Config], world: World) -> Iterator[tuple[str, Config]]:
    """Yield the name and the flags of each model to measure, with any base before its first fine-tune."""
    with world.fail_together():
        configs = [config if _is_checkpoint(config) else resolve_adapter(config) for config in configs]
        for config in filterfalse(_is_checkpoint, configs[1:]):
            read_architecture(config)  # A mistyped name fails now, and not after the models before it.
    measured_bases = []
    for name, config in zip(request.models, configs, strict=True):
        with ExitStack() as stack:
            if _is_checkpoint(config):
                exported = replace(config, model_name_or_path=world.on_rank_zero(partial(_export, config, stack)))
                with world.fail_together():
                    config = resolve_adapter(exported)
            base = _base_config(config, RunState.of_model(Path(expanduser(name)))) if request.with_base else None
            if request.with_base and not base:
                logger.warning("--with_base adds nothing for %s, which is no adapter and no run's output.", name)
            if base and (key := world.on_rank_zero(partial(_what_is_measured, base))) not in measured_bases:
                measured_bases.append(key)
                yield f"{base.model_name_or_path} (base)", base
            yield name, config


def _is_checkpoint(config: Config) -> bool:
    return store.is_ours(Path(config.model_name_or_path))


def _what_is_measured(base: Config) -> dict[str, Any]:
    """Return a base's flags, with the hashes of its tokenizer's files in place of the folder, which each run has."""
    paths = [Path(base.tokenizer_name or "", name) for name in ("tokenizer.json", "chat_template.jinja")]
    return base.given | {"tokenizer_name": [hash_file(path) for path in paths if path.is_file()]}


def _export(config: Config, stack: ExitStack) -> str:
    """Write the checkpoint that `config` names as a model or an adapter, in a folder that goes when `stack` closes."""
    checkpoint, manifest = store.open_checkpoint(Path(config.model_name_or_path), verified=False)
    target = Path(stack.enter_context(TemporaryDirectory(prefix="steadytune-")), checkpoint.resolve().name)
    is_lora = bool(manifest.identity.adapter)
    dtype = "fp32" if is_lora else manifest.hardware["precision"]  # Which rounds nothing that the run computed with.
    export_checkpoint(checkpoint, target, None, is_lora, config.trust_remote_code, check=False, dtype=dtype)
    return str(target)


def _base_config(config: Config, state: RunState | None) -> Config | None:
    """Return the flags that measure a model's base on the same tokens as the model, or None if it has no known base."""
    flags = {name: value for name, value in config.given.items() if name not in _OF_ADAPTER}
    if config.lora_weight_path:
        return Config(**flags)
    if state is None:
        return None
    flags["tokenizer_name"] = config.tokenizer_name or config.model_name_or_path
    flags["model_name_or_path"], flags["model_revision"] = state.identity.model.name, state.base and state.base.revision
    return Config(**flags)


def _measure(config: Config, request: Request, world: World) -> tuple[Result, str]:
    """Return one model's figures and predictions, and the fingerprint of the tokens that it was measured on."""
    world.on_rank_zero(lambda: check_quantization(config))
    config = _with_stored_precision(config, world)
    with world.fail_together():
        layout = choose_layout(config, world.size)
    config = fit_to_device(config, layout, world.device)
    inputs = read_inputs(
        config, Rows(request.rows), world, full_report=False, purpose="evaluation", keeps_unanswered=request.generates
    )
    data = inputs.data
    if request.generates:
        world.on_rank_zero(lambda: check_answers(data, allows_text=not request.predictions))

    model = prepare_model(config, inputs.architecture, inputs.tokenizer, data, world)
    world.on_rank_zero(lambda: check_given_adapter(config, model.identity.model))
    logger.info("%-11s %s", "Path", model.mode)
    # Engines keep fp32 weights and optimizer state for whatever trains, and need at least one such parameter.
    for parameter in sorted(trainable_parameters(model.model).values(), key=torch.Tensor.numel)[1:]:
        parameter.requires_grad_(False)
    objective = Objective(model.model, model.mode)
    plan = new_plan(config, len(data.train), world.size, {"global_batch": 1})
    batcher = make_batcher(data.train, config.per_device_eval_batch_size, data, model, world, {})
    tokens = int(data.train.supervised.sum())
    with closing(build_engine(objective, config, plan, world, layout)) as engine:
        totals = torch.zeros(2, dtype=torch.float64, device=world.device)
        for batch in evaluation_batches(batcher, config, world) if tokens else ():
            for pack in batch.packs:
                totals += engine.infer(partial(objective.measure, pack.to(world.device), _loss_and_correct))
        answerer = Answerer(model.assets, objective, engine, world, config.per_device_eval_batch_size)
        predictions, counts = predict(data, answerer, request.max_new_tokens) if request.generates else ([], {})
    loss, accuracy = world.all_reduce_sum(totals) / tokens  # NaN if no row has an answer.
    figures = {"loss": loss.item(), "perplexity": loss.exp().item(), "accuracy": accuracy.item(), "tokens": tokens}
    return figures | counts | {"predictions": predictions}, data.train.fingerprint


def _loss_and_correct(logits: Logits, pack: Pack) -> torch.Tensor:
    return logits.scores(pack.targets, pack.counts)


def _with_stored_precision(config: Config, world: World) -> Config:
    """Return `config` with the 16-bit precision that the model is stored in, on a GPU and if no flag says otherwise.

    For an adapter, `config` names its base as the model.
    """
    if world.device.type != "cuda" or config.precision != "fp32":
        return config
    name = config.model_name_or_path
    dtype = world.on_rank_zero(lambda: stored_dtype(name, config.cache_dir, config.model_revision))
    allowed = [precision for precision in ("bf16", "fp16") if precision not in config.given]
    stored = next((precision for precision in allowed if DTYPES[precision] == dtype), None)
    if stored is None:
        return config
    logger.info("Computing in %s, as %s is stored. For fp32, give --%s False.", stored, name, stored)
    return replace(config, bf16=stored == "bf16", fp16=stored == "fp16")
