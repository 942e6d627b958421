# Shared by the recipes. Source it, set defaults with `recipe`, and call `launch "$@"`.
#
# Callers give the model, the data and the output folder as MODEL, DATA and OUT, as up to three leading arguments, or
# as flags. Any other flag is passed on, and wins over the recipe's. NUM_GPUS, BATCH (per GPU) and TOTAL_BATCH set the
# batch; STEADYTUNE_PYTHON names the interpreter.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=${STEADYTUNE_PYTHON:-}
if [[ -z $PYTHON ]]; then
    PYTHON=$(command -v python || command -v python3)
    # The checkout's own environment, unless another one is active.
    [[ -z ${VIRTUAL_ENV:-} && -x $ROOT/.venv/bin/python ]] && PYTHON=$ROOT/.venv/bin/python
fi
RECIPE=()

# recipe FLAG VALUE...: a flag to use unless the caller gives it. FLAG may list other flags that displace it: a|b|c.
recipe() {
    RECIPE+=("$*")
}

fail() {
    echo "Error: $1" >&2
    exit 2
}

# given PATTERN ARGUMENT...: prints the value of the last flag that matches, and fails if none does.
given() {
    local pattern="^--($1)(=(.*))?$" found=1 value=
    shift
    while (($#)); do
        if [[ $1 =~ $pattern ]]; then
            found=0 value=${BASH_REMATCH[3]:-${2:-}}
        fi
        shift
    done
    echo "$value"
    return $found
}

launch() {
    local name
    for name in MODEL DATA OUT; do
        if (($#)) && [[ $1 != --* ]]; then
            printf -v "$name" %s "$1"
            shift
        fi
    done
    local flags=() entry names values
    given model_name_or_path "$@" >/dev/null || flags+=(--model_name_or_path "$MODEL")
    given 'data_path|train_file|dataset_name' "$@" >/dev/null || flags+=(--data_path "$DATA")
    given output_dir "$@" >/dev/null || flags+=(--output_dir "$OUT")
    [[ -z ${ENGINE:-} ]] || given 'deepspeed|fsdp' "$@" >/dev/null || flags+=(--deepspeed "$ROOT/ds_configs/$ENGINE.json")
    for entry in "${RECIPE[@]}"; do
        read -r names values <<<"$entry"
        # shellcheck disable=SC2206  # A recipe's values are words.
        given "$names" "$@" >/dev/null || flags+=("--${names%%|*}" $values)
    done

    local ranks=${NUM_GPUS:-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')}
    local total=${TOTAL_BATCH:-128} batch
    batch=$(given per_device_train_batch_size "$@") || batch=${BATCH:-1}
    [[ "$ranks $batch $total" =~ ^[1-9][0-9]*\ [1-9][0-9]*\ [1-9][0-9]*$ ]] ||
        fail "NUM_GPUS, BATCH and TOTAL_BATCH must be whole numbers above 0, not $ranks, $batch and $total."
    if ! given gradient_accumulation_steps "$@" >/dev/null; then
        local accumulation=$(((total + ranks * batch / 2) / (ranks * batch)))
        ((accumulation > 0)) || accumulation=1
        ((accumulation * ranks * batch == total)) ||
            echo "$ranks x $batch does not divide $total, so the total batch is $((accumulation * ranks * batch))."
        flags+=(--gradient_accumulation_steps "$accumulation")
    fi

    # One rank needs no launcher, which would hide its exit status.
    local launcher=()
    if ((ranks > 1)); then
        # torchrun kills its ranks 30 s after a signal, which is too soon to finish a step and save a 7B model.
        export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
        launcher=(-m torch.distributed.run --nproc_per_node "$ranks" --rdzv_backend c10d
            --rdzv_endpoint 127.0.0.1:0 --local_addr 127.0.0.1 --signals_to_handle "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    fi
    exec "$PYTHON" "${launcher[@]}" "$ROOT/train_mem.py" "${flags[@]}" --per_device_train_batch_size "$batch" "$@"
}

recipe 'bf16|fp16' True
recipe num_train_epochs 3
recipe 'warmup_ratio|warmup_steps' 0.03
recipe logging_steps 1
recipe save_total_limit 2
recipe report_to tensorboard
