"""Real checkpoints from stock Trainer and accelerate, for any small causal model.

Each writer returns the checkpoint's folder and `{kind: {name: tensor}}`: the whole fp32 weights and Adam moments that
the live optimizer held when it saved, gathered by the libraries' own functions.
"""

import os
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers

from tests.support.foreign.stock_models import with_lora

MOMENTS = ("exp_avg", "exp_avg_sq")
BATCH = 2
ACCUMULATION = 2
LEARNING_RATE = 1e-3
ON_CPU = {
    "optim": "adamw_torch",
    "use_cpu": True,
    "ddp_backend": "gloo",
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
}


def in_turn(jobs):
    """Run each `(function, *args)` of a dict on this rank, as if in a new process, and return the results by key."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    results = {}
    for key, (function, *args) in jobs.items():
        # Trainer and accelerate keep their settings in the environment and in singletons.
        with mock.patch.dict(os.environ), warnings.catch_warnings(action="ignore", category=FutureWarning):
            try:
                results[key] = function(*args)
            except Exception as error:
                error.add_note(f"in the job {key!r}")
                raise
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    return results


def start_deepspeed():
    """Join the ranks over gloo, as stock DeepSpeed and accelerate do not by themselves on CPU."""
    import deepspeed
    from accelerate import PartialState

    # Otherwise DeepSpeed spends minutes compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")


def zero_config(stage, precision="fp32", *, zero_options=None, **sections):
    return {
        "zero_optimization": {
            "stage": stage,
            # The default buckets take gigabytes.
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            **(zero_options or {}),
        },
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 7},
        "zero_force_ds_cpu_optimizer": False,  # That one must be compiled.
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        **sections,
    }


def load_partitioned(model_dir):
    """The model as `from_pretrained` gives it under ZeRO-3. Its `zero` attribute holds the DeepSpeed config."""
    start_deepspeed()
    config = zero_config(3, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1)
    del config["train_batch_size"]
    zero = transformers.integrations.HfDeepSpeedConfig(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    model.zero = zero  # transformers holds it weakly.
    return model


def random_rows(vocabulary, count=64, length=8):
    ids = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def live_state(model, optimizer):
    """The whole weights and moments. Under ZeRO and FSDP every rank must call it."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    zero = getattr(optimizer, "optimizer", None)
    if hasattr(zero, "_hp_optimizer_states_linked"):
        # ZeRO-1 and -2 link the moments to the parameters once, when only the first group has been stepped.
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()
    state = {kind: {} for kind in ("weight", *MOMENTS)}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
            values = {kind: safe_get_full_optimizer_state(parameter, kind) for kind in MOMENTS}
            values["weight"] = safe_get_full_fp32_param(parameter)
        else:
            values = {**optimizer.state.get(parameter, {}), "weight": parameter}
        for kind in state.keys() & values.keys():
            value = values[kind].full_tensor() if hasattr(values[kind], "full_tensor") else values[kind]
            state[kind][name] = value.detach().float().clone()
    return state


def run_trainer(
    model_dir, output_dir, *, zero=None, precision="fp32", steps=3, max_steps=6, lora=None, frozen=(), **arguments
):
    """Train on this rank. `zero` is a stage or a whole DeepSpeed config, `lora` holds arguments of `LoraConfig`,
    `frozen` names parameters, and the rest goes to `TrainingArguments`."""
    if zero is not None:
        start_deepspeed()
        arguments["deepspeed"] = zero if isinstance(zero, dict) else zero_config(zero, precision)
        arguments["accelerator_config"] = {"use_configured_state": True}
    defaults = {
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": LEARNING_RATE,
        "weight_decay": 0.1,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        **ON_CPU,
    }
    args = transformers.TrainingArguments(
        str(output_dir), max_steps=max_steps, save_steps=steps, **(defaults | arguments)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    model.config.use_cache = False
    rows = random_rows(model.config.vocab_size)
    if lora is not None:
        model = with_lora(model, **lora)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    expected = {}

    class StopAfterSaving(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            expected.update(live_state(model, kwargs["optimizer"]))
            control.should_training_stop = True

    transformers.Trainer(model=model, args=args, train_dataset=rows, callbacks=[StopAfterSaving()]).train()
    return Path(output_dir, f"checkpoint-{steps}"), expected


def run_accelerate(model_dir, output_dir, *, zero=None, precision="fp32", steps=3, lora=None, **saving):
    """Train on this rank in a loop like Self-RAG's. The other options go to `Accelerator.save_state`."""
    from accelerate import Accelerator, DeepSpeedPlugin

    plugin = None
    if zero is not None:
        start_deepspeed()
        plugin = DeepSpeedPlugin(hf_ds_config=zero_config(zero, precision))
    accelerator = Accelerator(
        cpu=zero is None,
        deepspeed_plugin=plugin,
        gradient_accumulation_steps=ACCUMULATION,
        mixed_precision="no" if precision == "fp32" else precision,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32).train()
    if lora is not None:
        model = with_lora(model, **lora)
    groups = [{"params": [], "weight_decay": 0.1}, {"params": [], "weight_decay": 0.0}]
    for key, parameter in model.named_parameters():
        groups["bias" in key or "layer_norm.weight" in key]["params"].append(parameter)
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], lr=LEARNING_RATE)
    schedule = transformers.get_constant_schedule(optimizer)
    rows = random_rows(model.config.vocab_size, count=steps * BATCH * ACCUMULATION * accelerator.num_processes)
    loader = torch.utils.data.DataLoader(rows, batch_size=BATCH)
    wrapped, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for batch in loader:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch, use_cache=False).loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    folder = Path(output_dir, f"step_{steps}")
    accelerator.save_state(str(folder), **saving)
    accelerator.wait_for_everyone()
    return folder, live_state(model, optimizer)


def run_fsdp(model_dir, output_dir, *, steps=3, max_steps=6, state_dict_type="FULL_STATE_DICT"):
    """Train on this rank. On CPU, Trainer runs DDP when asked for FSDP, so this shards the model itself and then
    calls the two functions that Trainer saves with."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
    from torch.distributed.fsdp import fully_shard

    accelerator = Accelerator(cpu=True)
    mesh = torch.distributed.init_device_mesh("cpu", (accelerator.num_processes,))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32).train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for row in random_rows(model.config.vocab_size)[accelerator.process_index :: accelerator.num_processes][:steps]:
        model(**{key: value[None] for key, value in row.items()}, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = Path(output_dir, f"checkpoint-{steps}")
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=state_dict_type)
    save_fsdp_model(plugin, accelerator, model, folder)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    if accelerator.is_main_process:
        model.config.save_pretrained(folder)
        transformers.TrainerState(global_step=steps, max_steps=max_steps).save_to_json(folder / "trainer_state.json")
    return folder, live_state(model, optimizer)
