"""What the installed transformers makes of model folders. As a script it runs under any release, without steadytune.

python -P stock_reading.py RESULT.pt FOLDER...
"""

import sys
from pathlib import Path

import torch
import transformers

TEXTS = [
    "Hello world",
    " A leading space, and  two in a row.\n\nA new paragraph\twith a tab.",
    "naïve café 你好 🦙 3.14159",
    "[Retrieval]<paragraph>It is so.</paragraph>[Relevant] Yes [Utility:5]",
    "</s>USER: <|im_start|>user\nhi<|im_end|>\n<|end|> <end_of_turn>x",
]
CHAT = [
    {"role": "user", "content": "Who are you?"},
    {"role": "assistant", "content": "I am Steady."},
    {"role": "user", "content": "Are you sure?"},
]
# Longer than the context that the scaled models were made for.
IDS = torch.arange(5, 5 + 7 * 60, 7)[None]


def read_tokenizer(tokenizer):
    chats = [(CHAT, True), (CHAT[:2], False)]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=more, tokenize=False) for chat, more in chats]
    return {
        "ids": [tokenizer(text)["input_ids"] for text in TEXTS],
        "prompts": prompts,
        "prompt_ids": [tokenizer(prompt, add_special_tokens=False)["input_ids"] for prompt in prompts],
    }


def read(folder):
    loader = transformers.AutoModelForCausalLM
    if Path(folder, "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM as loader
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = loader.from_pretrained(str(folder), attn_implementation="eager", torch_dtype="auto")
    with torch.no_grad():
        logits = model(input_ids=IDS, use_cache=False).logits
    return read_tokenizer(tokenizer) | {"logits": logits, "eos": tokenizer.eos_token, "inputs": set(tokenizer("a"))}


if __name__ == "__main__":
    found = {"release": transformers.__version__}
    for folder in sys.argv[2:]:
        try:
            found[folder] = read(folder)
        except Exception as error:  # Reported by the test of that folder alone.
            found[folder] = repr(error)
    torch.save(found, sys.argv[1])
