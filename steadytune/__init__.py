"""Supervised fine-tuning whose loss curve depends on data, seed and hyperparameters, and not on the hardware."""

from .config import Config
from .errors import UserError

__version__ = "0.1.0"
__all__ = ["Config", "UserError"]
