"""Flags of transformers, FastChat and Self-RAG that have no field in `Config`: each is harmless, or refused by name."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from ..config import Config
from ..errors import UserError

_HARMLESS = {
    "data is tokenized once and memory-mapped": """lazy_preprocess dataloader_num_workers dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
        dataloader_in_order remove_unused_columns label_names""",
    "examples are packed without padding": "padding_side group_by_length length_column_name",
    "labels need the fast tokenizer's offsets": "use_slow_tokenizer",
    "weights are always loaded a piece at a time": "low_cpu_mem_usage",
    "a rerun resumes, and deletes no checkpoint": "overwrite_output_dir",
    "weights are always saved as safetensors": "save_safetensors",
    "a signal always saves a checkpoint": "enable_jit_checkpoint",
    "the loss always weighs every supervised token equally": "average_tokens_across_devices",
    "the loss is chunked, and --fused_kernels is on by default": "use_liger_kernel liger_kernel_config",
    "training never uses the KV cache": "use_cache",
    "activation checkpointing is always non-reentrant": "gradient_checkpointing_kwargs activation_checkpointing_kwargs",
    "nothing is compiled, but see --fused_kernels": "torch_compile torch_compile_backend torch_compile_mode",
    "the data flags decide what runs": "do_train do_eval",
    "evaluation computes only the loss, in the training precision": """prediction_loss_only eval_accumulation_steps
        eval_do_concat_batches eval_use_gather_object include_for_metrics include_inputs_for_metrics batch_eval_metrics
        bf16_full_eval fp16_full_eval metric_for_best_model greater_is_better""",
    "one rank logs, always in the same detail": """log_level log_level_replica log_on_each_node logging_nan_inf_filter
        include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics""",
    "the engine sets up its own communication and memory": """ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ddp_backend torch_empty_cache_steps half_precision_backend""",
    "there are no callbacks": "restore_callback_states_from_checkpoint",
    "nothing is uploaded": """hub_token hub_model_id hub_private_repo hub_strategy hub_always_push hub_revision project
        trackio_space_id trackio_bucket_id trackio_static_space_id""",
}
_OFF = ("false", "none", "", "0", "0.0")
# For each flag, the values that ask for what happens anyway, and why any other is refused.
_REFUSED: dict[str, tuple[Sequence[str], str]] = {
    "optim": (("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "the optimizer is AdamW"),
    "adafactor": (_OFF, "the optimizer is AdamW"),
    "optim_args": (_OFF, "AdamW takes --adam_beta1, --adam_beta2 and --adam_epsilon"),
    "optim_target_modules": (_OFF, "the optimizer is AdamW"),
    "label_smoothing_factor": (_OFF, "the loss is plain cross-entropy"),
    "neftune_noise_alpha": (_OFF, "no noise is added to embeddings"),
    "auto_find_batch_size": (_OFF, "--dry_run estimates what fits"),
    "dataloader_drop_last": (_OFF, "every example is trained on once an epoch"),
    "train_sampling_strategy": (("random", "group_by_length"), "examples come in a seeded random order"),
    "ignore_data_skip": (_OFF, "a run resumes where it stopped; --init_from_checkpoint starts anew from its weights"),
    "save_only_model": (_OFF, "checkpoints hold what a resume needs; --save_strategy no writes none"),
    "save_on_each_node": (_OFF, "all ranks must share the output folder"),
    "load_best_model_at_end": (_OFF, "`steadytune checkpoint export` writes a model from any checkpoint"),
    "eval_delay": (_OFF, "evaluation follows --eval_strategy from the start"),
    "do_predict": (_OFF, "use --sample_prompts or `steadytune chat`"),
    "push_to_hub": (_OFF, "upload the output folder afterwards"),
    "full_determinism": (_OFF, "order and dropout are always seeded, and GPU kernels are left to torch"),
    "debug": (_OFF, "a loss that is not finite always stops the run and names its rows"),
    "fsdp_config": (_OFF, "use --fsdp, --fsdp_transformer_layer_cls_to_wrap and --gradient_checkpointing"),
    "fsdp_min_num_params": (_OFF, "FSDP2 shards the model's blocks"),
    "accelerator_config": (_OFF, "accelerate serves only as a launcher"),
    "parallelism_config": (_OFF, "training is data-parallel only"),
    "lora_weight_path": (_OFF, "use --init_from_checkpoint"),
}
_REASONS = {name: reason for reason, names in _HARMLESS.items() for name in names.split()}
_FIELDS = {name for spec in fields(Config) for name in (spec.name, *spec.metadata["aliases"])}
NAMES = tuple(name for name in (*_REASONS, *_REFUSED, "local_rank") if name not in _FIELDS)


def truth(text: str) -> bool | None:
    lowered = text.lower()
    return (
        True
        if lowered in ("true", "t", "yes", "y", "1")
        else False
        if lowered in ("false", "f", "no", "n", "0")
        else None
    )


def settle(given: Mapping[str, list[str]]) -> list[str]:
    """One note for each flag that changes nothing. Raises for a flag that asks for something else."""
    notes = []
    for name, values in given.items():
        if name in _REASONS:
            notes.append(f"--{name} has no effect: {_REASONS[name]}.")
        elif name in _REFUSED:  # --local_rank is the launcher's, and repeats LOCAL_RANK.
            accepted, reason = _REFUSED[name]
            value, flag = " ".join(values) if values else "true", " ".join([f"--{name}", *values])
            if ("false" if truth(value) is False else value.lower()) not in accepted:
                raise UserError(f"{flag} is not supported: {reason}.")
            notes.append(f"{flag} has no effect: it asks for the default.")
    return notes
