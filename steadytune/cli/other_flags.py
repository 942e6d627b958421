"""Other scripts' flags that are no `Config` field or alias: each is translated, harmless, or refused by name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.declaration import checked_path, converted, json_object
from ..config.hardware import FSDP_STRATEGIES
from ..config.model import is_adapter_setting
from ..errors import UserError, shortened

Words = Mapping[str, str]  # The text after each flag.
Values = dict[str, Any]  # `Config` fields.
Notes = dict[str, str]  # What to tell the user, by flag, so that each is spoken of once.

_LOSS_SWITCHES = ("assistant_only_loss", "completion_only_loss")
_DTYPE_FLAGS = ("dtype", "torch_dtype")
TRANSLATED = ("checkpointing_steps", "attn_implementation", *_DTYPE_FLAGS, "packing", *_LOSS_SWITCHES, "fsdp_config")
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": None, "auto": None}
# A command with one of these was written for TRL.
_TRL_ONLY = ("use_peft", "packing", "dataset_text_field", *_LOSS_SWITCHES)
_DPO_ONLY = ("precompute_ref_log_probs", "f_divergence_type", "disable_dropout", "label_smoothing", "sync_ref_model")
# Keys of --fsdp_config that tune FSDP1, or how Trainer loads and saves. None of them can change a result.
_HARMLESS_FSDP_KEYS = """version auto_wrap_policy min_num_params backward_prefetch backward_prefetch_policy
    forward_prefetch limit_all_gathers use_orig_params sync_module_states cpu_ram_efficient_loading state_dict_type
    xla_fsdp_settings"""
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
    "the reference's log-probabilities are always taken once, before step 1": """precompute_ref_log_probs
        precompute_ref_batch_size""",
    "it tunes a kind of DPO that is not offered": """f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha
        ref_model_sync_steps""",
    "checkpoints hold no callback's state": "restore_callback_states_from_checkpoint",
    "only the final model is uploaded": "hub_strategy hub_always_push",
    "Trackio is not among the trackers": "project trackio_space_id trackio_bucket_id trackio_static_space_id",
}
_OFF = ("false", "none", "", "0", "0.0")
_PLAIN_DPO = "the only preference loss is DPO's plain sigmoid loss"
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
    "loss_type": (("nll", "chunked_nll", "sigmoid"), "the loss is cross-entropy, or sigmoid under --objective dpo"),
    "loss_weights": (("none", "1", "1.0"), _PLAIN_DPO),
    "label_smoothing": (_OFF, _PLAIN_DPO),
    "ld_alpha": (("none", "1", "1.0"), _PLAIN_DPO),
    "rpo_alpha": (_OFF, _PLAIN_DPO),
    "use_weighting": (_OFF, _PLAIN_DPO),
    "f_divergence_type": (("reverse_kl",), _PLAIN_DPO),
    "sync_ref_model": (_OFF, "the reference is the model as the run began"),
    "disable_dropout": (("true",), "DPO always trains without dropout"),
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
NAMES = (*TRANSLATED, *_WHY_HARMLESS, *REFUSED, "local_rank")
# The keys of the table that TABLE_POINTER names, which a test keeps equal to these.
_TABLE_KEYS = """base_model datasets dataset dataset_dir test_datasets eval_dataset val_set_size val_size sequence_len
    cutoff_len train_on_inputs train_on_prompt mask_history eot_tokens adapter finetuning_type quantization_bit
    lora_target lora_target_linear additional_target lora_model_dir adapter_name_or_path micro_batch_size
    eval_batch_size num_epochs optimizer lr_scheduler evals_per_epoch saves_per_epoch flash_attention wandb_project
    wandb_name stage sample_packing pad_to_sequence_len neat_packing dataset_prepared_path tokenized_path plot_loss
    rl rl_beta pref_beta"""
TABLE_KEYS = frozenset(_TABLE_KEYS.split())
TABLE_POINTER = 'Keys have other names here. See "Coming from Axolotl or LLaMA-Factory" in docs/launch.md.'


def bool_or_none(text: str) -> bool | None:
    """Parse `text` as a bool, and return None if it is not one."""
    with suppress(UserError):
        return converted("", bool, text)
    return None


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


def translate(name: str, words: Words, values: Values, notes: Notes) -> None:
    """Set the fields in `values` that the flag `name` stands for, and add any note for the user to `notes`.

    --dtype and --fsdp_config depend on the other sources of settings, and wait for their own functions below.
    """
    if name == "checkpointing_steps":
        every = words[name]
        if every != "epoch" and not every.isdecimal():
            raise UserError(f"--checkpointing_steps takes a number or epoch, not {every!r}.")
        _set_or_raise(values, "save_strategy", "epoch" if every == "epoch" else "steps", f"--{name} {every}")
        if every != "epoch":
            _set_or_raise(values, "save_steps", converted(name, int, every), f"--{name} {every}")
    elif name == "attn_implementation":
        kernel = words[name]
        is_flash = "flash" in kernel  # flash_attention_2, or a kernel on the Hub such as kernels-community/flash-attn2.
        if not is_flash and kernel not in ("sdpa", "eager", "flex_attention"):
            raise UserError(f"--{name} {kernel} is not supported. Choose from: sdpa, flash_attention_2.")
        values.setdefault("flash_attn", is_flash)
        notes[name] = f"--{name} {kernel} runs as --flash_attn {is_flash}."
    elif name == "packing":
        notes[name] = "--packing has no effect: examples are always packed, and never attend to each other."
    elif name in _LOSS_SWITCHES:
        # Either of TRL's two switches narrows the loss to the answers. Without one, TRL trains on every token.
        if not any(converted(switch, bool, words[switch]) for switch in _LOSS_SWITCHES if switch in words):
            _set_or_raise(values, "train_on", "all", f"--{name} False")
            notes[name] = f"--{name} False runs as --train_on all, so prompts are trained on too."
        elif values.setdefault("train_on", "answers") == "all":
            raise UserError(f"--{name} contradicts --train_on all.")


def _set_or_raise(values: Values, name: str, value: Any, flag: str) -> None:
    """Set the field `name` on behalf of `flag`, and raise if it has another value already."""
    if values.setdefault(name, value) != value:
        raise UserError(f"{flag} contradicts --{name} {values[name]}.")


def apply_use_peft(words: Words, values: Values, notes: Notes) -> None:
    """Remove the LoRA settings from `values` under `--use_peft False`, since in TRL that flag alone decides."""
    if "use_peft" in words and not values["use_lora"] and not values.get("q_lora"):
        unused = [name for name in values if is_adapter_setting(name)]
        for name in unused:
            del values[name]
        if unused:
            notes["use_peft"] = f"--use_peft is False, so these have no effect: --{', --'.join(unused)}."


def apply_fsdp_config(words: Words, values: Values, notes: Notes) -> None:
    """Set the fields that --fsdp_config stands for, note its keys that have no effect, and refuse others."""
    if "fsdp_config" not in words:
        return
    source = words["fsdp_config"]
    options = values.get("fsdp", "").lower().replace(",", " ").split()
    if not options or source.lower() in ("", "none", "false"):
        notes["fsdp_config"] = f"--fsdp_config has no effect{': it is empty' if options else ' without --fsdp'}."
        return
    strategy = next((option for option in options if option in FSDP_STRATEGIES), None)
    reshards, unused = True, []
    for key, value in _read_fsdp_config(source).items():
        name, is_on = key.removeprefix("fsdp_"), bool_or_none(str(value))
        followed = True  # Where a flag says otherwise, the flag wins.
        if value is None or name in _HARMLESS_FSDP_KEYS.split() or (name.startswith("xla") and is_on is False):
            followed = False
        elif name == "transformer_layer_cls_to_wrap":
            classes = tuple(value if isinstance(value, list) else str(value).split(","))
            followed = values.setdefault("fsdp_transformer_layer_cls_to_wrap", classes) == classes
        elif name == "activation_checkpointing" and is_on is not None:
            if is_on:  # Trainer advises --gradient_checkpointing False beside this setting, which does the same work.
                values["gradient_checkpointing"] = True
        elif name in ("cpu_offload", "offload_params") and is_on is not None:
            options += ["offload"] if is_on else []
            followed = is_on == ("offload" in options)
        elif name == "reshard_after_forward" and isinstance(value, bool | str) and is_on is not None:
            reshards = is_on
            followed = not reshards or strategy in (None, "full_shard", "hybrid_shard")
        elif name in ("sharding_strategy", "reshard_after_forward") and fsdp_strategy(str(value)) in FSDP_STRATEGIES:
            strategy = strategy or fsdp_strategy(str(value))
            followed = strategy == fsdp_strategy(str(value))
        else:
            raise UserError(shortened(f"--fsdp_config sets {key} {value}, which steadytune does not support."))
        if not followed:
            unused.append(key)
    options = [option for option in dict.fromkeys([strategy or "full_shard", *options]) if option != "true"]
    renamed = {} if reshards else {"full_shard": "shard_grad_op", "hybrid_shard": "hybrid_shard_zero2"}
    values["fsdp"] = " ".join(renamed.get(option, option) for option in options)
    if unused:
        notes["fsdp_config"] = f"In --fsdp_config, these have no effect: {', '.join(unused)}."


def _read_fsdp_config(source: str) -> dict[str, Any]:
    """Parse `source`, which is a JSON object or the path of one."""
    try:
        text = source if source.lstrip().startswith("{") else Path(checked_path("--fsdp_config", source)).read_bytes()
    except OSError as error:
        raise UserError(shortened(f"Cannot read --fsdp_config {source}: {error.strerror}.")) from None
    return json_object("--fsdp_config", text)


def fsdp_strategy(text: str) -> str:
    """Return the --fsdp name of a sharding strategy, which accelerate writes in capitals or as its number in torch."""
    numbered = {str(number): name for number, name in enumerate(FSDP_STRATEGIES, start=1)}
    return numbered.get(text, text.lower())


def apply_dtype(words: Words, values: Values, notes: Notes) -> None:
    """Turn on bf16 or fp16 in `values` as --dtype asks, unless something else has set the precision."""
    for name in sorted(words.keys() & _DTYPE_FLAGS):
        dtype = words[name]
        if dtype not in _PRECISIONS:
            raise UserError(f"--{name} {dtype:.40} is not supported. Choose from: {', '.join(_PRECISIONS)}.")
        precision, effect = _PRECISIONS[dtype], "has no effect: --bf16 or --fp16 sets the precision"
        if precision and precision not in values and not (values.get("bf16") or values.get("fp16")):
            values[precision] = True
            effect = f"runs as --{precision}"
        notes[name] = f"--{name} {dtype} {effect}. Trained weights are kept in fp32."


def check_objective(words: Words, config: Config) -> None:
    """Raise if the flags of one of TRL's trainers come with the other's objective. Its script would have said which."""
    loss_type = words.get("loss_type", "").lower()
    if config.objective == "dpo" and loss_type not in ("", "sigmoid"):
        raise UserError(f"--loss_type {loss_type} is not supported under --objective dpo: {_PLAIN_DPO}.")
    of_dpo = [f"--{name}" for name in _DPO_ONLY if name in words] + ["--loss_type sigmoid"] * (loss_type == "sigmoid")
    if of_dpo and config.objective != "dpo":
        raise UserError(f"Give --objective dpo with {of_dpo[0]}.")


def note_differences_from_trl(words: Words, config: Config, notes: Notes) -> None:
    """Add notes on where a command that was written for TRL trains differently here: packing and the defaults."""
    if converted("packing", bool, words.get("packing", False)):
        batch, accumulation = config.per_device_train_batch_size, config.gradient_accumulation_steps
        notes["packing"] += (
            f" TRL's batch counts packs, but here it counts examples: {batch} x {accumulation} = "
            f"{batch * accumulation} on each rank for an update. For as many tokens as in TRL, multiply "
            "--gradient_accumulation_steps by the number of examples that fit the max length."
        )
    if not any(name in words for name in _TRL_ONLY):
        return
    trl_defaults = {"train_on": "--train_on all (for chats)", "model_max_length": "--max_length 1024"}
    if config.precision == "fp32":
        trl_defaults["bf16"] = "--bf16"
    trl_defaults["learning_rate"] = "--learning_rate 2e-5"
    if config.lora:
        trl_defaults["lora_dropout"] = "--lora_dropout 0.05"
        trl_defaults["lora_target_modules"] = "--lora_target_modules q_proj v_proj (for most models)"
    if config.objective == "dpo":
        trl_defaults["learning_rate"] = "--learning_rate 1e-6"
        trl_defaults = {name: flag for name, flag in trl_defaults.items() if name not in ("train_on", "lora_dropout")}
    if missing := [flag for name, flag in trl_defaults.items() if name not in config.given]:
        notes["trl"] = f"The defaults here are not TRL's. For those, add: {', '.join(missing)}."
