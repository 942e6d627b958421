"""The path that each family of the tests takes. As a script, it prints that as the manual's table.

python -m tests.support.family_table
"""

import tempfile

from steadytune import Config
from steadytune.distributed.world import World
from steadytune.model.checks.forward import check_packing, choose_forward_mode
from steadytune.report.console import quiet_libraries
from tests.support.families import FAMILIES, stock_model, write_family

LONGEST = 140
FLAGS = Config(model_name_or_path="model", data_path="rows.jsonl", output_dir="out")
# The tests' name of each family, and the name that its users know.
NAMES = {
    "llama2": "Llama 2",
    "llama3": "Llama 3",
    "mistral": "Mistral",
    "qwen2": "Qwen2 and 2.5",
    "qwen3": "Qwen3",
    "gemma2": "Gemma 2",
    "phi3": "Phi-3",
    "gpt_neox": "GPT-NeoX and Pythia",
    "opt": "OPT",
    "gpt2": "GPT-2",
    "mixtral": "Mixtral",
    "mixtral_aux": "Mixtral with its balancing loss",
    "gpt_oss": "gpt-oss",
    "cohere": "Command R",
    "granite": "Granite 3",
    "qwen3_moe": "Qwen3 MoE",
    "glm4_moe": "GLM-4.5",
    "olmo3": "OLMo 3",
    "smollm3": "SmolLM3",
    "ministral3": "Ministral 3",
    "qwen3_next": "Qwen3-Next",
    "olmo_hybrid": "OLMo Hybrid",
    "lfm2": "LFM2",
    "falcon_h1": "Falcon-H1",
    "nemotron_h": "Nemotron-H",
    "granite4_h": "Granite 4 H",
    "recurrent": "Mamba",
    "alibi": "BLOOM",
    "dynamic_rope": "Llama with dynamic RoPE scaling",
    "gemma3": "Gemma 3",
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 MoE",
    "gemma4": "Gemma 4",
    "mistral3": "Mistral Small 3.1",
}


def checked_mode(model):
    return choose_forward_mode(model, FLAGS, check_packing(model, FLAGS, LONGEST, World()), World())


def main():
    families = {}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder, quiet_libraries():
            mode = checked_mode(stock_model(write_family(folder, family), family))
        cells = ["yes" if on else "no" for on in (mode.packed, mode.share, mode.chunked)]
        families.setdefault((*cells, ", ".join(sorted(mode.fused, key=str.lower)) or "none"), []).append(NAMES[family])
    print("| Families | Packed | Shared prefixes | Chunked loss | Fused |\n|---|---|---|---|---|")
    for cells, names in families.items():
        print("|", " | ".join([", ".join(sorted(names, key=str.lower)), *cells]), "|")


if __name__ == "__main__":
    main()
