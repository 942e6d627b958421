"""Tiny models and batches, and the comparison of a reader with the state that a writer held."""

import hashlib

import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

# No size is even but the attention's, so that ZeRO must pad on 2 ranks and on 3.
SIZES = {"vocab_size": 53, "hidden_size": 14, "intermediate_size": 19, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}


def tiny_config(model_type="llama", **changes):
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **(SIZES | HEADS | tokens | changes))


def save_tiny(folder, model_type="llama", **changes):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **changes)).save_pretrained(folder)
    return folder


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def blank_model(model_dir, lora=None, **changes):
    config = transformers.AutoConfig.from_pretrained(model_dir, **changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        return model if lora is None else with_lora(model, **lora)


def checkpoint_each_layer(model):
    """Activation checkpointing as Lightning and Ray scripts apply it, from outside transformers."""
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ in model._no_split_modules)


def padded_batch():
    ids = torch.arange(3, 19).view(2, 8)
    mask = torch.arange(8) < torch.tensor([[8], [5]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def assert_reads(reader, expected, kinds=("weight", "exp_avg", "exp_avg_sq")):
    """Bit for bit, whole and in thirds, which cut across rows and across the writer's shards."""
    assert dict(reader.shapes) == {name: tuple(tensor.shape) for name, tensor in expected["weight"].items()}
    for kind in kinds:
        assert any(tensor.any() for tensor in expected[kind].values())
        for name, tensor in expected[kind].items():
            size = tensor.numel()
            for start, stop in [(0, size), (size, size), *((size * i // 3, size * (i + 1) // 3) for i in range(3))]:
                assert torch.equal(reader.read(kind, name, start, stop), tensor.flatten()[start:stop]), (kind, name)


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None)
        for path in folder.rglob("*")
    }
