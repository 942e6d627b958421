"""Stock Trainer, TRL and accelerate scripts under ZeRO, whose only addition is the call to a copied `reshard.py`."""

import re
from dataclasses import dataclass, field

import peft
import torch
import transformers

from tests.support.foreign.copies import import_alone
from tests.support.foreign.writers import ON_CPU, random_rows, start_deepspeed, zero_config
from tests.support.tokenizers import byte_level_tokenizer

STEPS, SAVE_STEPS = 6, 3
BATCH, ACCUMULATION = 2, 3  # On two ranks: a global batch of 12, which one rank and three can keep.
LEARNING_RATE, WARMUP = 1e-2, 2


@dataclass(frozen=True)
class Script:
    """`trainer` is "trainer", "trl" or "accelerate"; `options` and `sections` go into the DeepSpeed config."""

    trainer: str
    stage: int
    precision: str = "fp32"
    model: str = "llama"
    lora: dict | None = None
    fp32_adapter: bool = True
    frozen: tuple = ()
    options: dict = field(default_factory=dict)
    sections: dict = field(default_factory=dict)

    def config(self):
        return zero_config(self.stage, self.precision, zero_options=self.options, **self.sections)

    def checkpoint(self, step):
        return f"step_{step}" if self.trainer == "accelerate" else f"checkpoint-{step}"


# Sub-groups this small give 2 ranks and 3 a different number of buffers.
SUB_GROUPS = {"sub_group_size": 300}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
_LORA = {"r": 3, "target_modules": ["q_proj", "v_proj", "down_proj"]}
_LORA_AND_EMBEDDING = _LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}
_FROZEN = ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight")
# The scale doubles every other update, so that a scaler that started over would show.
_FP16 = {"fp16": {"enabled": True, "initial_scale_power": 5, "loss_scale_window": 2}}
_OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
}

QUICK_SCRIPTS = {
    "trainer-zero3": Script("trainer", 3, options=SUB_GROUPS),
    "trainer-zero2-bf16": Script("trainer", 2, "bf16", model="tied"),
    "trl-zero3-lora": Script("trl", 3, model="tied", lora=_LORA),
    "accelerate-zero2-frozen": Script("accelerate", 2, frozen=_FROZEN),
}
SCRIPTS = QUICK_SCRIPTS | {
    **{f"{trainer}-zero2": Script(trainer, 2) for trainer in ("trainer", "trl", "accelerate")},
    **{f"{trainer}-zero3": Script(trainer, 3, options=SUB_GROUPS) for trainer in ("trl", "accelerate")},
    **{
        f"{trainer}-zero3-bf16": Script(trainer, 3, "bf16", model="tied")
        for trainer in ("trainer", "trl", "accelerate")
    },
    "trainer-zero1-frozen": Script("trainer", 1, frozen=_FROZEN),
    "trainer-zero1-fp32-gradients": Script("trainer", 1, "bf16", sections={"data_types": {"grad_accum_dtype": "fp32"}}),
    "trainer-zero2-lora": Script("trainer", 2, model="tied", lora=_LORA),
    "trainer-zero3-lora-bf16": Script("trainer", 3, "bf16", lora=_LORA),
    # Under ZeRO-3 the first has an adapter in fp32 and tables in bf16, in one parameter group.
    "trainer-zero3-mixed-dtypes": Script("trainer", 3, "bf16", lora=_LORA_AND_EMBEDDING),
    "trainer-zero2-lora-and-embedding": Script("trainer", 2, "bf16", lora=_LORA_AND_EMBEDDING, fp32_adapter=False),
    "accelerate-zero3-lora": Script("accelerate", 3, model="tied", lora=_LORA),
    "trainer-zero2-fp16": Script("trainer", 2, "fp16", sections=_FP16),
    "trainer-zero2-round-robin": Script("trainer", 2, options={"round_robin_gradients": True}),
    "trainer-zero2-aligned": Script("trainer", 2, "bf16", options={"parameter_alignment": True}),
    "trainer-zero2-offload": Script("trainer", 2, options=OFFLOAD),
    "trainer-zero3-offload": Script("trainer", 3, options=OFFLOAD | {"offload_param": {"device": "cpu"}}),
    "trainer-zero3-own-optimizer": Script("trainer", 3, sections=_OWN_OPTIMIZER),
}


def run_script(script, model_dir, out, copied_to):
    """Train or resume on this rank. Returns the loss of each update that this run made, and the engine's layout."""
    start_deepspeed()
    if script.precision == "fp16":
        _allow_fp16()
    resume = import_alone("reshard", copied_to).prepare_resume(out, BATCH, ACCUMULATION, script.config())
    loop = _with_accelerate if script.trainer == "accelerate" else _with_trainer
    losses, engine = loop(script, model_dir, out, resume)
    return {"losses": losses, "layout": (engine.dp_world_size, engine.zero_optimization_stage())}


def _allow_fp16():
    """DeepSpeed refuses fp16 on a CPU without the instructions, but its code runs there."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    CPU_Accelerator.is_fp16_supported = lambda self: True


def _load(script, model_dir):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32).train()
    model.config.use_cache = False
    for name in script.frozen:
        model.get_parameter(name).requires_grad_(False)
    if script.lora is None:
        return model
    config = peft.LoraConfig(task_type="CAUSAL_LM", **script.lora)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=script.fp32_adapter)


def _with_trainer(script, model_dir, out, resume):
    arguments = {
        "output_dir": str(out),
        "deepspeed": script.config(),
        "accelerator_config": {"use_configured_state": True},
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": resume.accumulation,
        "max_steps": STEPS,
        "save_steps": SAVE_STEPS,
        "learning_rate": LEARNING_RATE,
        "warmup_steps": WARMUP,
        "weight_decay": 0.1,
        "bf16": script.precision == "bf16",
        "fp16": script.precision == "fp16",
        **ON_CPU,
    }
    losses = {}

    class RecordLosses(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                losses[state.global_step] = logs["loss"]

    rows = random_rows(vocabulary=50, count=48)  # Four updates an epoch, so a resumed run crosses into the second.
    if script.trainer == "trl":
        import datasets
        import trl

        trainer_class, args = trl.SFTTrainer, trl.SFTConfig(**arguments)
        data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in rows]})
        inputs = {"train_dataset": data, "processing_class": byte_level_tokenizer()}
    else:
        trainer_class, args = transformers.Trainer, transformers.TrainingArguments(**arguments)
        inputs = {"train_dataset": rows}
    trainer = trainer_class(model=_load(script, model_dir), args=args, callbacks=[RecordLosses()], **inputs)
    trainer.train(resume_from_checkpoint=resume.folder)
    return losses, trainer.model_wrapped


def _with_accelerate(script, model_dir, out, resume):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=script.config()),
        gradient_accumulation_steps=resume.accumulation,
        mixed_precision="no" if script.precision == "fp32" else script.precision,
    )
    model, ranks = _load(script, model_dir), accelerator.num_processes
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP * ranks, STEPS * ranks)
    loader = torch.utils.data.DataLoader(random_rows(vocabulary=50, count=12 * STEPS), batch_size=BATCH)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume.folder:
        accelerator.load_state(resume.folder)
    losses, micro_losses, step = {}, [], resume.step
    for batch in accelerator.skip_first_batches(loader, step * resume.accumulation):
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        micro_losses.append(loss.detach())
        if accelerator.sync_gradients:
            step += 1
            losses[step] = accelerator.gather(torch.stack(micro_losses)).mean().item()
            micro_losses.clear()
            if step % SAVE_STEPS == 0:
                accelerator.save_state(out / f"step_{step}")
    return losses, model


# Entries that are no state, and that DeepSpeed itself saves or not with the stage and the rank: the list of tied names,
# an empty list of frozen parameters, and a frozen tied head that it overlooks when it leaves out the base model.
_NO_STATE = [r"/shared_params\b", r"/frozen_param_\w+$", r"/module/base_model.model.lm_head.weight$"]


def read_files(folder, ignored=()):
    """Every value in DeepSpeed's files under `folder`, by its path, as DeepSpeed itself would load it."""
    values = {}

    def add(path, value):
        if isinstance(value, dict) and value:
            for key, item in value.items():
                add(f"{path}/{key}", item)
            if "/param_shapes/" in path:
                values[path] = list(value)  # The order is that of the buffer.
        elif isinstance(value, list) and value:
            for index, item in enumerate(value):
                add(f"{path}/{index}", item)
        elif type(value).__module__.startswith("deepspeed") and not isinstance(value, int):
            add(f"{path}/{type(value).__module__}.{type(value).__name__}", vars(value))
        else:
            values[path] = value

    for file in sorted(folder.glob("*/*_states.pt")):
        add(f"{file.parent.name}/{file.name}", torch.load(file, weights_only=False))
    left_out = re.compile("|".join([*_NO_STATE, *ignored]))
    return {path: value for path, value in values.items() if not left_out.search(path)}


def assert_same_values(found, expected, tolerance=0.0):
    """Tensors may differ by `tolerance` times their norm."""
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert (found[path].shape, found[path].dtype) == (value.shape, value.dtype), path
            assert (found[path].double() - value.double()).norm() <= tolerance * value.double().norm(), path
        else:
            assert found[path] == value, path
