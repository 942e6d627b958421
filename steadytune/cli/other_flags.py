"""Other scripts' flags that mean nothing here: each is harmless, or refused by name."""

from collections.abc import Sequence

from ..errors import UserError
from .values import bool_or_none

# For each reason, the flags that it makes harmless.
HARMLESS = {
    "data is tokenized once and memory-mapped": """lazy_preprocess dataloader_num_workers dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
        dataloader_in_order remove_unused_columns label_names""",
    "examples are packed without padding": """padding_side group_by_length length_column_name padding_free
        eval_packing pad_to_multiple_of pad_token""",
    "examples always come in a seeded random order": "shuffle_dataset",
    "rows are recognised by their fields, tokenized ones too": "dataset_kwargs",
    "labels need the fast tokenizer's offsets": "use_slow_tokenizer use_fast_tokenizer",
    "text is trained on as the file has it": "keep_linebreaks",
    "--q_lora always holds NF4 in bytes, with its scales quantized too": "use_bnb_nested_quant bnb_4bit_quant_storage",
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
        bf16_full_eval fp16_full_eval""",
    "one rank logs, always in the same detail": """log_level log_level_replica log_on_each_node logging_nan_inf_filter
        include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics""",
    "the engine sets up its own communication and memory": """ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ddp_backend torch_empty_cache_steps half_precision_backend ignore_bias_buffers""",
    "checkpoints hold no callback's state": "restore_callback_states_from_checkpoint",
    "only the final model is uploaded": "hub_strategy hub_always_push",
    "Trackio is not among the trackers": "project trackio_space_id trackio_bucket_id trackio_static_space_id",
}
_OFF = ("false", "none", "", "0", "0.0")
# For each flag, the values that ask for what happens anyway, and why any other is refused.
REFUSED: dict[str, tuple[Sequence[str], str]] = {
    "adafactor": (_OFF, "the optimizer is AdamW"),
    "optim_args": (_OFF, "AdamW takes --adam_beta1, --adam_beta2 and --adam_epsilon"),
    "optim_target_modules": (_OFF, "the optimizer is AdamW"),
    "label_smoothing_factor": (_OFF, "the loss is plain cross-entropy"),
    "dataloader_drop_last": (_OFF, "an epoch's last, smaller batch is trained on too"),
    "train_sampling_strategy": (("random", "group_by_length"), "examples come in a seeded random order"),
    "ignore_data_skip": (_OFF, "a run resumes where it stopped; --init_from_checkpoint starts anew from its weights"),
    "save_only_model": (_OFF, "checkpoints hold what a resume needs; --save_strategy no writes none"),
    "save_on_each_node": (_OFF, "all ranks must share the output folder"),
    "eval_delay": (_OFF, "evaluation follows --eval_strategy from the start"),
    "do_predict": (_OFF, "use --sample_prompts or `steadytune chat`"),
    "full_determinism": (_OFF, "order and dropout are always seeded, and GPU kernels are left to torch"),
    "debug": (_OFF, "a loss that is not finite always stops the run and names its rows"),
    "fsdp_min_num_params": (_OFF, "FSDP2 shards the model's blocks"),
    "accelerator_config": (_OFF, "accelerate serves only as a launcher"),
    "parallelism_config": (_OFF, "training is data-parallel only"),
    "datasets": (_OFF, "name one data set with --dataset_name, or mix files with --data_path and --data_weights"),
    "test_split_size": (_OFF, "use --eval_fraction"),
    "streaming": (_OFF, "the data is read whole and tokenized before training"),
    "dataset_streaming": (_OFF, "the data is read whole and tokenized before training"),
    "truncation_mode": (("keep_start",), "an example that is too long keeps its start"),
    "packing_strategy": (("bfd",), "packing cuts no example; --block_size cuts long documents into pieces"),
    "loss_type": (("nll", "chunked_nll"), "the loss is plain cross-entropy"),
    "router_aux_loss_coef": (("none",), "it is set in the model's config.json"),
    "model_init_kwargs": ((*_OFF, "{}"), "use --model_revision, --trust_remote_code, --config_name and --bf16"),
    "model_type": (_OFF, "training starts from a saved model"),
    "config_overrides": (_OFF, "--config_name takes an edited config.json"),
    "load_in_8bit": (_OFF, "--load_in_4bit holds the frozen base in 4 bits"),
    "bnb_4bit_quant_type": (("nf4",), "--q_lora uses NF4"),
    "lora_task_type": (("causal_lm",), "only causal language models are trained"),
    "token": (_OFF, "set HF_TOKEN, or run `hf auth login`"),
    "use_auth_token": ((*_OFF, "true"), "set HF_TOKEN, or run `hf auth login`"),
}
_SECRET = ("token", "use_auth_token")  # Their values are not repeated in a message.
_WHY_HARMLESS = {name: reason for reason, names in HARMLESS.items() for name in names.split()}
NAMES = (*_WHY_HARMLESS, *REFUSED, "local_rank")
# The keys of the table that TABLE_POINTER names, which a test keeps equal to these.
_TABLE_KEYS = """base_model datasets dataset dataset_dir test_datasets eval_dataset val_set_size val_size sequence_len
    cutoff_len train_on_inputs train_on_prompt mask_history eot_tokens adapter finetuning_type quantization_bit
    lora_target lora_target_linear additional_target lora_model_dir adapter_name_or_path micro_batch_size
    eval_batch_size num_epochs optimizer lr_scheduler evals_per_epoch saves_per_epoch flash_attention wandb_project
    wandb_name stage sample_packing pad_to_sequence_len neat_packing dataset_prepared_path tokenized_path plot_loss"""
TABLE_KEYS = frozenset(_TABLE_KEYS.split())
TABLE_POINTER = 'Keys have other names here. See "Coming from Axolotl or LLaMA-Factory" in docs/launch.md.'


def note_or_refuse(name: str, words: Sequence[str]) -> str:
    """Return the note that the flag `name` has no effect, or raise if its value asks for something unsupported."""
    if name in _WHY_HARMLESS:
        return f"--{name} has no effect: {_WHY_HARMLESS[name]}."
    accepted, reason = REFUSED[name]
    flag = f"--{name}" if name in _SECRET else " ".join([f"--{name}", *words])
    value = " ".join(words).lower() if words else "true"
    if bool_or_none(value) is False:
        value = "false"
    if value not in accepted:
        raise UserError(f"{flag} is not supported: {reason}.")
    return f"{flag} has no effect: it asks for the default."
