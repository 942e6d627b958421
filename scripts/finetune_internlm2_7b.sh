#!/usr/bin/env bash
# LoRA on InternLM2.5-7B-chat, loaded as a Llama with no remote code, with samples as it trains.
# Usage: bash scripts/finetune_internlm2_7b.sh [MODEL [DATA [OUT]]] [flags]. scripts/common.sh lists the settings.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL=${MODEL:-internlm/internlm2_5-7b-chat}
DATA=${DATA:-$ROOT/data/identity.json}
OUT=${OUT:-output/internlm2-7b}
ENGINE=
recipe use_lora True
recipe learning_rate 2e-4
recipe lr_scheduler_type cosine
recipe sample_prompts "Who are you?"
launch "$@"
