#!/usr/bin/env bash
# Self-RAG's generator: Llama-2-7B under ZeRO-3, with the reflection tokens and masked passages.
# Usage: bash scripts/finetune_selfrag_7b.sh [MODEL [DATA [OUT]]] [flags]. scripts/common.sh lists the settings.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL=${MODEL:-meta-llama/Llama-2-7b-hf}
DATA=${DATA:-$ROOT/data/selfrag.jsonl}
OUT=${OUT:-output/selfrag-7b}
ENGINE=zero3
recipe use_special_tokens True
recipe learning_rate 2e-5
recipe lr_scheduler_type linear
launch "$@"
