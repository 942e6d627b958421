"""Print the dry run's memory estimates for Llama-2-7B, as docs/memory.md has them.

python -m benchmarks.memory_table
"""

from transformers import LlamaConfig

from steadytune import Config
from steadytune.engines.choice import usable
from steadytune.engines.layout import choose_layout
from steadytune.engines.memory import GB, estimate, host_bytes, measure
from steadytune.model.architecture import Architecture

from .common import print_table

SETUPS = {
    "Full, ZeRO-2": {"deepspeed": "zero2"},
    "Full, ZeRO-3": {"deepspeed": "zero3"},
    "Full, FSDP2": {"fsdp": "full_shard"},
    "Full, ZeRO-3 with offload": {"deepspeed": "zero3_offload"},
    "LoRA": {"use_lora": True},
    "LoRA, ZeRO-3": {"use_lora": True, "deepspeed": "zero3"},
    "QLoRA": {"q_lora": True},
}
TOKENS = 2048


def main() -> None:
    rows = []
    for name, flags in SETUPS.items():
        config = Config(
            model_name_or_path="7b", data_path=("-",), dry_run=True, bf16=True, gradient_checkpointing=True, **flags
        )
        sizes = measure(config, Architecture(LlamaConfig(), TOKENS, False, False), None)
        row = [name]
        for gpus in (1, 4, 8):
            layout = choose_layout(config, gpus)
            size = sum(estimate(sizes, config, layout, TOKENS, "cuda").values())
            smallest = next((card for card in (24, 40, 80) if size <= usable("cuda", card * 2**30)), "none")
            row.append(f"{size / GB:.0f} ({smallest})")
            if host := gpus * host_bytes(sizes, config, layout):
                row[-1] += f", and {host / GB:.0f} on the host"
        rows.append(row)
    print_table(["Set-up", "1 GPU", "4 GPUs", "8 GPUs"], rows)


if __name__ == "__main__":
    main()
