"""Print the dry run's memory estimates for Llama-2-7B, as docs/memory.md has them.

python -m benchmarks.memory_table
"""

from transformers import LlamaConfig

from steadytune import Config
from steadytune.engines.layout import choose_layout
from steadytune.engines.memory import GB, USABLE, estimate, measure
from steadytune.model.architecture import Architecture

from .common import ROOT, ZERO3, print_table

SETUPS = {
    "Full, ZeRO-2": {"deepspeed": ROOT / "ds_configs" / "zero2.json"},
    "Full, ZeRO-3": {"deepspeed": ZERO3},
    "Full, FSDP2": {"fsdp": "full_shard"},
    "Full, ZeRO-3 with offload": {"deepspeed": ROOT / "ds_configs" / "zero3_offload.json"},
    "LoRA": {"use_lora": True},
    "LoRA, ZeRO-3": {"use_lora": True, "deepspeed": ZERO3},
    "QLoRA": {"q_lora": True},
}


def main() -> None:
    rows = []
    for name, flags in SETUPS.items():
        config = Config(
            model_name_or_path="7b", data_path=("-",), dry_run=True, bf16=True, gradient_checkpointing=True, **flags
        )
        sizes = measure(config, Architecture(LlamaConfig(), 2048, False, False), 32000, [])
        rows.append([name])
        for gpus in (1, 4, 8):
            size = sum(estimate(sizes, config, choose_layout(config, gpus), 2048, "cuda").values())
            fitting = [str(assets) for assets in (24, 40, 80) if size <= USABLE * assets * 2**30]
            rows[-1].append(f"{size / GB:.0f} GB: {', '.join(fitting) or 'none'}")
    print_table(["Set-up", "1 GPU", "4 GPUs", "8 GPUs"], rows)


if __name__ == "__main__":
    main()
