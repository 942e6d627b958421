"""Fine-tune on ShareGPT chats with Trainer, in FastChat's manner. Run it again, on any number of GPUs, to resume.

    torchrun --nproc_per_node 4 examples/chat_with_trainer.py --model_name_or_path MODEL \
        --data_path data/identity.json --output_dir out --deepspeed examples/zero3.json --bf16 \
        --per_device_train_batch_size 2 --gradient_accumulation_steps 3 --learning_rate 2e-5 --save_steps 100

It takes all of `TrainingArguments`' flags. The lines marked FIX use the four copied files.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parent / "../steadytune/standalone"))  # Not needed once the files are beside this.

from accumulation import clamp_accumulation
from guard import prepare_for_training
from reshard import prepare_resume
from resize import resize_embeddings

NO_LOSS = -100
SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def encode(turns: list[dict], tokenizer: transformers.PreTrainedTokenizerBase, max_length: int) -> dict:
    """The Vicuna prompt. Labels come from where each answer lies in the text, so no word in a chat can shift them."""
    system = turns[0]["value"] if turns[0]["from"] == "system" else SYSTEM
    text, answers = f"{system} ", []
    for turn in turns:
        if turn["from"] == "human":
            text += f"USER: {turn['value']} "
        elif turn["from"] == "gpt" and text != f"{system} ":  # FastChat skips an answer that comes before any question.
            start = len(text) + len("ASSISTANT: ")
            text += f"ASSISTANT: {turn['value']}{tokenizer.eos_token}"
            answers.append((start, len(text)))
    tokens = tokenizer(text, truncation=True, max_length=max_length, return_offsets_mapping=True)
    labels = [
        token if any(start < token_end <= end for start, end in answers) else NO_LOSS
        for token, (_, token_end) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
    ]
    return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask, "labels": labels}


def start_deepspeed_without_gpu(flags) -> None:
    """Only for trying the script on a CPU, where Trainer does not start DeepSpeed by itself."""
    import accelerate
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would take minutes to compile.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    flags.use_cpu, flags.accelerator_config = True, {"use_configured_state": True}


def main() -> None:
    # DeepSpeed calls collectives that torch 2.13 has renamed, and torch says so for every layer of every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--data_path", type=Path, required=True)
    parser.add_argument("--model_max_length", type=int, default=2048)
    parser.set_defaults(output_dir="out")
    flags = parser.parse_args()  # Plain values for now: `TrainingArguments` hands the accumulation on to DeepSpeed.
    if flags.deepspeed and not torch.cuda.is_available():
        start_deepspeed_without_gpu(flags)

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model_name_or_path, padding_side="right")
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
    chats = json.loads(flags.data_path.read_bytes())
    examples = [encode(chat["conversations"], tokenizer, flags.model_max_length) for chat in chats]

    # FIX: an update is no larger than the data, and a resumed run keeps its global batch on any number of GPUs.
    ranks, batch = int(os.environ.get("WORLD_SIZE", 1)), flags.per_device_train_batch_size
    accumulation = clamp_accumulation(len(examples), batch, flags.gradient_accumulation_steps, ranks)
    resume = prepare_resume(flags.output_dir, batch, accumulation, flags.deepspeed)
    flags.gradient_accumulation_steps = resume.accumulation
    (args,) = parser.parse_dict(vars(flags), allow_extra_keys=True)

    # Trainer fills an epoch's last update by repeating examples, more or fewer with the number of GPUs. Rows that
    # carry no loss fill it the same way on all.
    blank = {"input_ids": [tokenizer.eos_token_id], "attention_mask": [1], "labels": [NO_LOSS]}
    while len(examples) % (ranks * batch * resume.accumulation):
        examples.append(blank)

    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model_name_or_path, dtype=torch.float32)
    resize_embeddings(model, len(tokenizer))  # FIX: right under ZeRO-3, and the same on any number of GPUs.
    prepare_for_training(model)  # FIX: no KV cache while training.

    collator = transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=NO_LOSS)
    trainer = transformers.Trainer(model, args, collator, train_dataset=examples, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=resume.folder)
    model.config.use_cache = True
    trainer.save_state()
    trainer.save_model()
    if not torch.cuda.is_available():
        time.sleep(1)  # gloo's threads free the gathered weights later, and abort the process if Python is exiting.


if __name__ == "__main__":
    main()
