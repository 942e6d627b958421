"""Read checkpoints that transformers' Trainer, accelerate and DeepSpeed wrote, without changing them."""

from .detect import foreign_step
from .reader import Foreign, open_foreign

__all__ = ["Foreign", "foreign_step", "open_foreign"]
