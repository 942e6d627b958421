"""train.py with FlashAttention preferred, and activation checkpointing and --auto_fit on."""

import sys

from steadytune.cli import train_command

if __name__ == "__main__":
    sys.exit(train_command(sys.argv[1:], flash_attn=True, gradient_checkpointing=True, auto_fit=True))
