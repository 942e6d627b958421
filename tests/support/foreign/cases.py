"""The runs whose checkpoints are read."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from tests.support.foreign.writers import run_accelerate, run_fsdp, run_trainer, zero_config

MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    # Biases and LayerNorm, and a head that transformers renames as it loads.
    "neox": {"model_type": "gpt_neox"},
    # Each expert is saved on its own, and they are one parameter in memory. Eleven, so that "10" sorts before "2".
    "mixtral": {"model_type": "mixtral", "num_local_experts": 11, "hidden_size": 16, "intermediate_size": 20},
}
LORA = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
FROZEN = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Case:
    writer: Callable
    options: dict = field(default_factory=dict)
    model: str = "llama"
    ranks: int = 2
    full: bool = False


def _zero(stage, precision="fp32", sections=None, **zero_options):
    return {
        "zero": zero_config(stage, precision, zero_options=zero_options, **(sections or {})),
        "precision": precision,
    }


_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# As in Alpaca's file, where DeepSpeed makes the optimizer, with one group.
_OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}

CASES = {
    "ddp": Case(run_trainer),
    "ddp-tied": Case(run_trainer, model="tied"),
    "ddp-neox": Case(run_trainer, model="neox"),
    "ddp-mixtral": Case(run_trainer, {"ddp_find_unused_parameters": True}, model="mixtral", full=True),
    "ddp-lora": Case(run_trainer, {"lora": LORA}),
    "ddp-lora-and-head": Case(run_trainer, {"lora": LORA | {"modules_to_save": ["lm_head"]}}),
    "ddp-frozen": Case(run_trainer, {"frozen": [FROZEN]}),
    "adafactor": Case(run_trainer, {"optim": "adafactor"}),
    "model-only": Case(run_trainer, {"save_only_model": True}),
    "fsdp": Case(run_fsdp),
    "fsdp-sharded": Case(run_fsdp, {"state_dict_type": "SHARDED_STATE_DICT"}),
    "accelerate": Case(run_accelerate, model="neox"),
    "accelerate-bin": Case(run_accelerate, {"safe_serialization": False}, model="tied", full=True),
    "accelerate-lora": Case(run_accelerate, {"lora": LORA}),
    "zero1": Case(run_trainer, _zero(1)),
    "zero2": Case(run_trainer, _zero(2)),
    "zero2-bf16-offload": Case(run_trainer, _zero(2, "bf16", **_OFFLOAD), model="tied", full=True),
    "zero2-shuffled": Case(run_trainer, _zero(2, round_robin_gradients=True), full=True),
    "zero2-lora": Case(run_trainer, _zero(2) | {"lora": LORA}),
    "zero3": Case(run_trainer, _zero(3)),
    "zero3-bf16-subgroups": Case(run_trainer, _zero(3, "bf16", sub_group_size=500), model="tied"),
    "zero3-lora": Case(run_trainer, _zero(3) | {"lora": LORA}),
    "zero3-frozen": Case(run_trainer, _zero(3) | {"frozen": [FROZEN]}),
    "accelerate-zero2": Case(run_accelerate, {"zero": 2}, model="neox"),
    "accelerate-zero3": Case(run_accelerate, {"zero": 3, "precision": "bf16"}),
    "single": Case(run_trainer, ranks=1),
    **{
        name: Case(run_trainer, options, ranks=3, full=True)
        for name, options in {
            "zero1-bf16-x3": _zero(1, "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
            "zero2-aligned-x3": _zero(2, "bf16", parameter_alignment=True),
            "zero2-elastic-x3": _zero(2, elastic_checkpoint=True),
            "zero2-own-optimizer-x3": _zero(2, sections=_OWN_OPTIMIZER),
            "zero3-gathered-x3": _zero(3, "bf16", stage3_gather_16bit_weights_on_model_save=True),
            "zero3-offload-x3": _zero(3, offload_param={"device": "cpu"}, **_OFFLOAD),
        }.items()
    },
}
WITHOUT_MOMENTS = ("adafactor", "model-only", "fsdp-sharded", "ddp-frozen", "zero3-frozen")
# With `round_robin_gradients`, DeepSpeed's `safe_get_full_*` return other parameters' values, so DDP is the oracle.
WITHOUT_LIVE_STATE = ("zero2-shuffled",)
WITH_MOMENTS = [
    pytest.param(name, marks=[pytest.mark.full] if case.full else [])
    for name, case in CASES.items()
    if name not in WITHOUT_MOMENTS + WITHOUT_LIVE_STATE
]
