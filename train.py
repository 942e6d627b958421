"""Fine-tune a causal language model. `python train.py --help` lists the flags."""

import sys

from steadytune.cli import train_command

if __name__ == "__main__":
    sys.exit(train_command(sys.argv[1:]))
