"""Fine-tune on Self-RAG's rows in a loop over accelerate. Run it again, on any number of GPUs, to resume.

    accelerate launch --num_processes 4 --mixed_precision bf16 --use_deepspeed \
        --deepspeed_config_file examples/zero3.json examples/selfrag_with_accelerate.py \
        --model_name_or_path MODEL --train_file data/selfrag.jsonl --output_dir out

The lines marked FIX use the four copied files.
"""

import argparse
import json
import os
import random
import re
import sys
import time
import warnings
from pathlib import Path

import accelerate
import torch
import transformers

sys.path.append(str(Path(__file__).parent / "../steadytune/standalone"))  # Not needed once the files are beside this.

from accumulation import clamp_accumulation
from guard import prepare_for_training
from reshard import prepare_resume
from resize import resize_embeddings

NO_LOSS = -100
REFLECTION_TOKENS = [
    *("[No Retrieval]", "[Retrieval]", "[Continue to Use Evidence]", "[Irrelevant]", "[Relevant]"),
    *("<paragraph>", "</paragraph>", "[Utility:1]", "[Utility:2]", "[Utility:3]", "[Utility:4]", "[Utility:5]"),
    *("[Fully supported]", "[Partially supported]", "[No support / Contradictory]"),
]


def encode(row: dict, tokenizer: transformers.PreTrainedTokenizerBase, max_length: int) -> dict:
    """The prompt carries no loss, and nor does the text between each `<paragraph>` and its own `</paragraph>`."""
    given = f"### Input:\n{row['input']}\n\n" if row.get("input") else ""
    prompt = f"### Instruction:\n{row['instruction']}\n\n{given}### Response:\n"
    text = prompt + row["output"] + tokenizer.eos_token
    passages = [found.span(1) for found in re.finditer("<paragraph>(.*?)</paragraph>", text, re.DOTALL)]
    tokens = tokenizer(text, truncation=True, max_length=max_length, return_offsets_mapping=True)
    labels = [
        NO_LOSS if token_end <= len(prompt) or any(start < token_end <= end for start, end in passages) else token
        for token, (_, token_end) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
    ]
    return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask, "labels": labels}


def plan_updates(examples: list[dict], global_batch: int, epochs: int, seed: int) -> list[list[dict]]:
    """The examples of each update, whatever the number of GPUs. Rows that carry no loss fill an epoch's last one."""
    blank = {"input_ids": [0], "attention_mask": [1], "labels": [NO_LOSS]}
    updates = []
    for epoch in range(epochs):
        order = random.Random(seed + epoch).sample(examples, len(examples))
        while len(order) % global_batch:
            order.append(blank)
        updates += [order[start : start + global_batch] for start in range(0, len(order), global_batch)]
    return updates


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--train_file", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--max_seq_length", type=int, default=2048)
    parser.add_argument("--per_device_train_batch_size", type=int, default=1)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=3)
    parser.add_argument("--num_train_epochs", type=int, default=3)
    parser.add_argument("--learning_rate", type=float, default=2e-5)
    parser.add_argument("--warmup_ratio", type=float, default=0.03)
    parser.add_argument("--checkpointing_steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=42)
    return parser.parse_args()


def main() -> None:
    # DeepSpeed calls collectives that torch 2.13 has renamed, and torch says so for every layer of every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    args = parse_flags()
    if not torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        import deepspeed  # Only for trying the script on a CPU, where accelerate does not join the ranks by itself.

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would take minutes to compile.
        accelerate.PartialState(backend="gloo")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path, padding_side="right")
    old_length = len(tokenizer)
    tokenizer.add_tokens(REFLECTION_TOKENS, special_tokens=True)
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
    rows = [json.loads(line) for line in args.train_file.read_bytes().splitlines() if line.strip()]
    examples = [encode(row, tokenizer, args.max_seq_length) for row in rows]

    # FIX: an update is no larger than the data, and a resumed run keeps its global batch on any number of GPUs.
    ranks, batch = int(os.environ.get("WORLD_SIZE", 1)), args.per_device_train_batch_size
    accumulation = clamp_accumulation(len(examples), batch, args.gradient_accumulation_steps, ranks)
    resume = prepare_resume(args.output_dir, batch, accumulation)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=resume.accumulation)
    accelerate.utils.set_seed(args.seed)

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=torch.float32)
    # FIX: right under ZeRO-3 and on a padded vocabulary, and the same on any number of GPUs.
    resize_embeddings(model, len(tokenizer), old_length=old_length)
    prepare_for_training(model)  # FIX: train mode, and no KV cache.

    updates = plan_updates(examples, ranks * batch * resume.accumulation, args.num_train_epochs, args.seed)
    remaining = [example for update in updates[resume.step :] for example in update]
    loader = torch.utils.data.DataLoader(remaining, batch, collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, weight_decay=0.0)
    warmup = round(args.warmup_ratio * len(updates))
    # accelerate steps a scheduler once for each rank.
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, warmup * ranks, len(updates) * ranks)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume.folder:
        accelerator.load_state(resume.folder)

    micro_batches = iter(loader)
    for step, update in enumerate(updates[resume.step :], start=resume.step + 1):
        # Every token of an update weighs the same. A mean of micro-batch means would depend on how the update is split.
        tokens = sum(label != NO_LOSS for example in update for label in example["labels"][1:])
        total = 0.0
        for _ in range(resume.accumulation):
            with accelerator.accumulate(model):
                loss = model(**next(micro_batches), num_items_in_batch=max(tokens, 1)).loss
                accelerator.backward(loss * ranks * resume.accumulation)  # It averages over ranks and micro-batches.
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total += loss.detach()
        accelerator.print(f"step {step} loss {accelerator.reduce(total, 'sum').item():.6f}", flush=True)
        if step % args.checkpointing_steps == 0:
            accelerator.save_state(args.output_dir / f"step_{step}")

    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        trained = accelerator.unwrap_model(model)
        trained.config.use_cache = True
        trained.save_pretrained(args.output_dir, state_dict=weights)
        tokenizer.save_pretrained(args.output_dir)
    accelerator.end_training()
    if not torch.cuda.is_available():
        time.sleep(1)  # gloo's threads free the gathered weights later, and abort the process if Python is exiting.


if __name__ == "__main__":
    main()
