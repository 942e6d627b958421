#!/usr/bin/env bash
# Installs into .venv, teaches a 135M chat model a new name, and asks it before and after. Extra flags go to training.
REQUIREMENTS=requirements.txt
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

model=HuggingFaceTB/SmolLM2-135M-Instruct
out=${OUT:-output/demo}

python train.py --model_name_or_path $model --data_path data/identity.json --output_dir "$out" \
    --per_device_train_batch_size 8 --num_train_epochs 4 --learning_rate 1e-4 --warmup_steps 2 \
    --logging_steps 4 --report_to tensorboard "$@"

ask() {
    echo "Who are you?" | python -m steadytune chat "$1" --max_new_tokens 40
}
echo
echo "Who are you?"
echo "Before: $(ask $model)"
echo "After:  $(ask "$out")"
