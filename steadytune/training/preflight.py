"""What is read, checked and printed before any weights load: the data, and the plan for memory and disk space."""

import logging
import math
import shutil
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..config import Config
from ..config.declaration import is_jinja
from ..data.batching.pairs import new_batcher
from ..data.batching.plan import RankBalancer
from ..data.prepare import Prepared, label_dump_file, prepare
from ..distributed.world import World
from ..engines.layout import Layout
from ..errors import UserError
from ..export.prechecks import export_bytes
from ..memory.advice import check_fit, describe_memory
from ..memory.choice import earlier_record, setting_of
from ..memory.estimate import GB, checkpoint_bytes
from ..memory.plan import MemoryPlan, Workload, find_machine, plan_memory
from ..memory.sizes import ModelSizes, measure_model, sizes_of
from ..model.architecture import Architecture, context_length, meta_model, read_architecture
from ..model.build import Inputs, trainable_meta_model
from ..model.checks.forward import expected_forward_mode
from ..model.loading.tokenizer import load_tokenizer
from ..model.lora.four_bit import require_bitsandbytes
from ..model.lora.targets import describe_targets
from ..model.objective import ForwardMode
from ..report.console import use_colour
from ..report.data import describe_data
from ..report.trackers import tracker_names
from ..resume.candidates import data_settings
from ..resume.start import Start
from ..schedule import Plan
from .answering import check_prompts, read_prompts

logger = logging.getLogger(__name__)

_FEW_UPDATES = 20
_FIRST_WITH_FP8 = (8, 9)  # Compute capability.
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")


class Rows(NamedTuple):
    """Data that a Python caller has in memory: each a `datasets.Dataset` or a list of dicts."""

    train: Any = None
    eval: Any = None


def read_inputs(config: Config, rows: Rows, world: World, full_report: bool, **options: Any) -> Inputs:
    """Read and check the model's config, the tokenizer, the data and the sample prompts. Every rank calls this.

    `options` are the last ones of `prepare`.
    """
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
    arguments = (tokenizer, context, day, rows.train, rows.eval)
    # Rank 0 fills the cache with every core. The others then find it, or on another node fill their own.
    with world.fail_together():
        if world.is_rank_zero:
            data = prepare(config, *arguments, **options)
            logger.info(describe_data(data, tokenizer, full=full_report, colour=use_colour()))
    with world.fail_together():
        if not world.is_rank_zero:
            data = prepare(replace(config, overwrite_cache=False), *arguments, **options)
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


def plan_run(config: Config, layout: Layout, inputs: Inputs, start: Start, world: World) -> MemoryPlan:
    """Print the run's plan, raise if it cannot fit in memory or on the disk, and return its memory plan."""
    plan, step = start.state.plan, start.state.step
    machine, examples = find_machine(config, world), inputs.data.train
    with world.fail_together():
        model = trainable_meta_model(config, inputs.architecture, inputs.tokenizer, start.continued)
        mode = _expected_mode(config, inputs.architecture, model, int(examples.lengths.max()), machine.device)
        sizes = sizes_of(model, config, mode)
        _check_fp8(config, sizes, world.device)
        balancer = RankBalancer.for_model(layout.ranks, int(mode.packed), sizes.hidden)  # Other budgets are tried.
        workload = Workload.from_data(inputs.data, plan, new_batcher(examples, balancer, 0, mode.share, {}), machine)
    setting = setting_of(config, layout, machine.name, sizes.total, workload.longest)
    out = Path(config.output_dir) if config.output_dir else None
    earlier = world.on_rank_zero(lambda: earlier_record(out, start.hardware, setting))
    memory = plan_memory(config, layout, sizes, workload, machine, earlier)
    schedule = {
        "Batch": _describe_global_batch(config, layout, plan, resumed=step > 0),
        "Updates": f"{plan.total_steps:,}, at {plan.steps_per_epoch:,} an epoch; {plan.warmup_steps:,} of warm-up to "
        f"{plan.learning_rate:g}, then {plan.lr_scheduler_type}",
    }
    if config.dry_run:  # A real run prints this line once its checks have decided.
        schedule["Path"] = _expected_path(mode, memory)
    _print_plan(memory, model, schedule)
    _warn_if_few_updates(config, layout, plan)
    measure = partial(measure_model, architecture=inputs.architecture, tokenizer=inputs.tokenizer, mode=mode)
    world.on_rank_zero(lambda: check_fit(memory, measure))
    evaluates = inputs.data.eval is not None and config.eval_strategy != "no"
    world.on_rank_zero(lambda: _check_disk_space(config, start, evaluates, inputs.architecture, sizes))
    return memory


def has_only_a_config(config: Config) -> bool:
    """Return whether a dry run plans for other hardware, with a model folder that has no tokenizer files."""
    folder = Path(config.model_name_or_path)
    if not config.plans_for_another_machine or config.tokenizer_name or config.dump_labels:
        return False
    return folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def plan_from_config(config: Config, layout: Layout, world: World) -> None:
    """Print a memory plan from the model's config alone, taking every example to have the maximum length."""
    machine = find_machine(config, world)
    with world.fail_together():
        architecture = read_architecture(config)
        model = trainable_meta_model(config, architecture, None)
        workload = Workload.even(math.ceil(config.global_batch(layout.ranks) / layout.ranks), architecture.max_length)
        mode = _expected_mode(config, architecture, model, workload.longest, machine.device)
        memory = plan_memory(config, layout, sizes_of(model, config, mode), workload, machine)
        data = (
            f"not read, as {config.model_name_or_path} has no tokenizer (see --tokenizer_name); "
            f"every example is taken to have {workload.longest:,} tokens"
        )
        _print_plan(memory, model, {"Data": data, "Path": _expected_path(mode, memory)})
        check_fit(memory, partial(measure_model, architecture=architecture, tokenizer=None, mode=mode))


def _expected_mode(config: Config, architecture: Architecture, model: Any, longest: int, device: str) -> ForwardMode:
    """Predict from the meta-device model which fast paths (packing, chunked loss, kernels) the run will take."""
    if not config.dry_run:  # Matching kernels takes time, and only a dry run shows them.
        config = replace(config, fused_kernels=False)
    base = meta_model(architecture.config, config.trust_remote_code) if config.lora else model
    return expected_forward_mode(base, config, longest, torch.device(device), model)


def _expected_path(mode: ForwardMode, memory: MemoryPlan) -> str:
    """Return the text of a dry run's `Path` line, which names the fast paths that it expects."""
    return f"{replace(mode, replayed=memory.choice.replayed > 0)} (if the start-up checks pass)"


def _check_fp8(config: Config, sizes: ModelSizes, device: torch.device) -> None:
    """Raise if --fp8_base cannot run on this device, or would do nothing. A CPU emulates it."""
    if not config.fp8_base:
        return
    if not sizes.fp8:
        raise UserError("--fp8_base finds no frozen linear layer whose sizes are multiples of 16. Leave the flag out.")
    if device.type == "cuda" and not config.plans_for_another_machine:
        if torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
            name = torch.cuda.get_device_name(device)
            raise UserError(f"--fp8_base needs a GPU with FP8 (Ada, Hopper or later), and the {name} has none.")
        if not config.bf16:
            raise UserError("On a GPU, give --bf16 with --fp8_base.")
    logger.info("--fp8_base rounds %s of the %s frozen parameters.", f"{sizes.fp8:,}", f"{sizes.frozen:,}")


def _print_plan(memory: MemoryPlan, model: Any, data_lines: dict[str, str]) -> None:
    """Log the plan's lines on the model, its memory and its disk space, with `data_lines` among them."""
    sizes = memory.sizes
    lines = {
        "Model": f"{sizes.total:,} parameters, {sizes.trained:,} trained; {memory.config.precision}, {memory.layout}",
        **(describe_targets(model) if memory.config.lora else {}),
        **data_lines,
        "Memory": describe_memory(memory),
        "Disk": f"about {checkpoint_bytes(sizes, memory.config) / GB:.2f} GB per checkpoint",
    }
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))


def _describe_global_batch(config: Config, layout: Layout, plan: Plan, resumed: bool) -> str:
    factors = (config.per_device_train_batch_size, config.gradient_accumulation_steps, layout.ranks)
    asked = "batch x accumulation x ranks = {} x {} x {}".format(*factors)
    if config.global_batch_size:
        asked = "--global_batch_size"
    batch = f"{plan.global_batch:,} {plan.items} an update"
    if plan.global_batch == config.global_batch(layout.ranks):
        return f"{batch} ({asked})"
    reason = "as in the checkpoint" if resumed else "clamped to the data"
    return f"{batch}, {reason} ({asked} = {config.global_batch(layout.ranks):,})"


def _warn_if_few_updates(config: Config, layout: Layout, plan: Plan) -> None:
    if plan.total_steps >= _FEW_UPDATES:
        return
    if config.max_steps > 0:
        advice = "Raise --max_steps."
    else:
        batch = max(min(config.per_device_train_batch_size, 8 // layout.ranks), 1)
        per_epoch = math.ceil(plan.examples / (batch * layout.ranks))
        epochs = max(math.ceil(config.num_train_epochs), math.ceil(2 * _FEW_UPDATES / per_epoch))
        flags = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps 1"
        if config.global_batch_size:
            flags = f"--global_batch_size {batch * layout.ranks}"
        advice = f"For {epochs * per_epoch}, try {flags} --num_train_epochs {epochs}."
    updates = "1 update" if plan.total_steps == 1 else f"{plan.total_steps} updates"
    logger.warning("This run makes only %s, so the model will learn little. %s", updates, advice)


def _check_disk_space(
    config: Config, start: Start, evaluates: bool, architecture: Architecture, sizes: ModelSizes
) -> None:
    per_checkpoint, model_bytes = checkpoint_bytes(sizes, config), export_bytes(config, architecture, sizes)
    if not (config.check_disk_space and config.output_dir) or config.plans_for_another_machine:
        return
    out = Path(config.output_dir).resolve()
    disk = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists()))
    at_peak, at_end = _added_checkpoints(config, start, evaluates)
    needed = max(at_peak * per_checkpoint, at_end * per_checkpoint + model_bytes)
    if disk.total and needed > disk.free:  # Some mounted stores report no size at all.
        fewer = "--save_total_limit, --save_minutes 0"
        if not config.load_best_model_at_end:
            fewer += " or --save_strategy no"
        raise UserError(
            f"The disk of {out} has {disk.free / 1e9:.1f} GB free, and this run needs {needed / 1e9:.1f} GB: up to "
            f"{model_bytes / 1e9:.1f} GB for its model, and up to {at_peak} more checkpoints at a time. Make room, "
            f"keep fewer with {fewer}, or name a 16-bit --export_dtype. If there will be room in time, give "
            "--check_disk_space False."
        )


def _added_checkpoints(config: Config, start: Start, evaluates: bool) -> tuple[int, int]:
    """Return how many checkpoints the run adds to the output folder: at the peak, and at the end."""
    plan, step, kept = start.state.plan, start.state.step, start.kept
    if config.save_strategy == "no" or step >= plan.total_steps:
        return 0, 0

    def multiples(interval: int) -> int:
        """Count the remaining steps that `interval` divides, but for the last, which is saved in any case."""
        return (plan.total_steps - 1) // interval - step // interval

    saving = plan.interval(config.save_strategy, config.save_steps)
    at_end = multiples(saving) + 1
    if config.load_best_model_at_end:  # Each evaluation may be the best so far, and is then saved.
        evaluating = plan.interval(*config.eval_schedule)
        at_end += multiples(evaluating) - multiples(math.lcm(saving, evaluating))
    at_peak = at_end
    if config.save_total_limit:
        limit = max(config.save_total_limit, 2 if evaluates else 1)  # The best stays beside the newest.
        at_end = min(at_end, max(limit - len(kept.own.keys() - kept.timed), 0))
        at_peak = min(at_peak, at_end + 1)  # The oldest goes only when the newest is complete.
    if config.saves_by_time and not kept.timed:
        at_peak += 1
    return at_peak, at_end
