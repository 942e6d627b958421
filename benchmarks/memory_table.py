"""What can I train on my card? Print the dry run's answers, as the manual has them.

python -m benchmarks.memory_table
"""

from bisect import bisect_left

from transformers import LlamaConfig, Qwen3MoeConfig

from benchmarks.common import print_table
from steadytune import Config
from steadytune.engines.layout import choose_layout
from steadytune.memory.estimate import GB
from steadytune.memory.plan import GIB, Machine, MemoryPlan, Workload, plan_memory
from steadytune.memory.sizes import ModelSizes, measure_model
from steadytune.model.architecture import Architecture

LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8}
MODELS = {
    "Llama-2-7B": LlamaConfig(),
    "Llama-3.1-8B": LlamaConfig(intermediate_size=14336, **LLAMA_3),
    "Qwen3-30B-A3B": Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
    "Llama-3.1-70B": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **LLAMA_3
    ),
}
METHODS = {
    "Full": {},
    "Full, `--optim adamw_8bit`": {"optim": "adamw_8bit"},
    "Full, `--deepspeed zero3_offload`": {"deepspeed": "zero3_offload"},
    "`--use_lora`": {"use_lora": True},
    "`--q_lora`": {"q_lora": True},
}
CARDS = [(1, 24), (1, 48), (1, 80), (4, 24), (8, 40), (8, 80)]
LENGTHS = [1024 << power for power in range(8)]


def plan_for(config: Config, sizes: ModelSizes, gpus: int, card: int, length: int) -> MemoryPlan:
    machine = Machine(device="cuda", name="planned", capacity=card * GIB)
    return plan_memory(config, choose_layout(config, gpus), sizes, Workload.even(1, length), machine)


def cell(config: Config, sizes: ModelSizes, gpus: int, card: int) -> str:
    """The longest rows that fit, and in brackets the GB of host memory that they need."""
    fitting = bisect_left(LENGTHS, True, key=lambda length: not plan_for(config, sizes, gpus, card, length).fits)
    if not fitting:
        return "no"
    plan = plan_for(config, sizes, gpus, card, LENGTHS[fitting - 1])
    host = f" ({plan.host_need / GB:,.0f})" if plan.host_need >= GB else ""
    return f"{plan.workload.longest // 1024}k{host}"


def main() -> None:
    rows = []
    for name, model in MODELS.items():
        for method, flags in METHODS.items():
            config = Config(model_name_or_path=name, data_path=("-",), dry_run=True, bf16=True, auto_fit=True, **flags)
            sizes = measure_model(config, Architecture(model, LENGTHS[0], False), None)
            rows.append([name, method, *(cell(config, sizes, *card) for card in CARDS)])
    print_table(["Model", "Method", *(f"{gpus} x {card} GB" for gpus, card in CARDS)], rows)


if __name__ == "__main__":
    main()
