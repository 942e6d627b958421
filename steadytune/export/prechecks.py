"""What is known of the export before any weights load: whether its small files can be written, and its size."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig

from ..config import Config
from ..data.prepare import Prepared
from ..errors import RunError, UserError, type_and_message
from ..memory.sizes import ModelSizes
from ..model.architecture import Architecture
from ..model.assets import ModelAssets
from ..model.assets.base_files import Sources
from ..model.build import resized_meta_model
from ..model.loading.load import stored_dtype
from ..model.loading.quantized import stock_libraries_can_load
from ..model.loading.tokenizer import check_added_tokens
from ..model.parameters import DTYPES
from .check import tokenizes_as_trained
from .weights import adapter_dtype, export_dtype, loses_precision


def precheck_export(config: Config, architecture: Architecture, tokenizer: Any, data: Prepared) -> None:
    """Write the export's config and tokenizer to a temporary folder, and raise if they do not load as trained."""
    check_added_tokens(config, tokenizer)
    name = config.model_name_or_path
    whole_model = not config.lora or config.merge_lora or architecture.altered
    model = resized_meta_model(config, architecture, tokenizer)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            assets = ModelAssets.of(model, tokenizer, data, Sources.of(config))
            if whole_model:
                assets.write(folder)
                AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
            else:
                assets.write_for_adapter(folder)
            same_ids = tokenizes_as_trained(folder, assets, config.trust_remote_code)
        except RunError:
            raise
        except Exception as error:  # Whatever fails here would fail after the last step.
            raise UserError(
                f"A model trained from {name} could not be exported ({type_and_message(error)})."
            ) from error
    if not same_ids:
        raise UserError(
            f"The export would split text differently than training does, because AutoTokenizer picks its own rules "
            f"for a {model.config.model_type} model. Train with those rules: put the tokenizer's files in the model's "
            "folder, and leave out --tokenizer_name and --config_name."
        )


def export_bytes(config: Config, architecture: Architecture, sizes: ModelSizes) -> int:
    """Return the most disk space that the export can take. Only the trained weights tell whether it needs fp32."""
    base_dtype = stored_dtype(config.model_name_or_path, config.cache_dir, config.model_revision) or torch.float32
    asked = export_dtype(config.export_dtype)
    trained_in = torch.float32 if config.lora else DTYPES[config.precision]
    model_dtype = asked or (torch.float32 if loses_precision(base_dtype, trained_in) else base_dtype)
    if not config.lora:
        return sizes.total * model_dtype.itemsize
    needed = sizes.trained * adapter_dtype(asked, config.merge_lora).itemsize
    base_size = sizes.total - sizes.trained
    if config.merge_lora:
        needed += base_size * model_dtype.itemsize
    if exports_own_base(config, architecture):
        needed += base_size * base_dtype.itemsize
    return needed


def exports_own_base(config: Config, architecture: Architecture) -> bool:
    """Return whether the run exports an adapter with a base of its own, in OUT/base."""
    base = (config.model_name_or_path, config.cache_dir, config.model_revision)
    return config.lora and (architecture.altered or not stock_libraries_can_load(*base, bool(config.q_lora)))
