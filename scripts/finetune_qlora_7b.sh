#!/usr/bin/env bash
# QLoRA on Llama-2-7B, with the frozen base in 4 bits. Needs bitsandbytes.
# Usage: bash scripts/finetune_qlora_7b.sh [MODEL [DATA [OUT]]] [flags]. scripts/common.sh lists the settings.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL=${MODEL:-meta-llama/Llama-2-7b-hf}
DATA=${DATA:-$ROOT/data/identity.json}
OUT=${OUT:-output/qlora-7b}
ENGINE=
recipe q_lora True
recipe learning_rate 2e-4
recipe lr_scheduler_type cosine
launch "$@"
