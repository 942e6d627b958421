"""The room that an export takes on the disk."""

import torch

from ..config import Config
from ..memory.sizes import ModelSizes
from ..model.architecture import Architecture
from ..model.loading.load import stored_dtype
from ..model.parameters import DTYPES
from .loader import stock_libraries_can_load
from .rounding import adapter_dtype, export_dtype, rounds


def export_bytes(config: Config, architecture: Architecture, sizes: ModelSizes) -> int:
    """Return the most that the export can take. Only the trained weights tell whether it must be kept in fp32."""
    base_dtype = stored_dtype(config.model_name_or_path, config.cache_dir, config.model_revision) or torch.float32
    asked = export_dtype(config.export_dtype)
    trained_in = torch.float32 if config.lora else DTYPES[config.precision]
    whole = asked or (torch.float32 if rounds(base_dtype, trained_in) else base_dtype)
    if not config.lora:
        return sizes.total * whole.itemsize
    needed = sizes.trained * adapter_dtype(asked, config.merge_lora).itemsize
    base_size = sizes.total - sizes.trained
    if config.merge_lora:
        needed += base_size * whole.itemsize
    if brings_its_base(config, architecture):
        needed += base_size * base_dtype.itemsize
    return needed


def brings_its_base(config: Config, architecture: Architecture) -> bool:
    """Whether the run exports an adapter with a base of its own, in OUT/base."""
    base = (config.model_name_or_path, config.cache_dir, config.model_revision)
    return config.lora and (architecture.altered or not stock_libraries_can_load(*base, bool(config.q_lora)))
