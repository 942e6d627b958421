"""Writes an export's small files before any weights load, so that a run that could not export does not start."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig

from ..config import Config
from ..data.prepare import Prepared
from ..errors import RunError, UserError, with_type
from ..model.architecture import Architecture
from ..model.assets import ModelAssets
from ..model.assets.base_files import Sources
from ..model.build import resized_skeleton
from ..model.loading.tokenizer import check_added_tokens
from .check import tokenizes_as_trained


def try_export(config: Config, architecture: Architecture, tokenizer: Any, data: Prepared) -> None:
    check_added_tokens(config, tokenizer)
    name = config.model_name_or_path
    whole_model = not config.lora or config.merge_lora or architecture.altered
    model = resized_skeleton(config, architecture, tokenizer)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            assets = ModelAssets.of(model, tokenizer, data, Sources.of(config))
            if whole_model:
                assets.write(folder)
                AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
            else:
                assets.write_for_adapter(folder)
            alike = tokenizes_as_trained(folder, assets, config.trust_remote_code)
        except RunError:
            raise
        except Exception as error:  # Whatever fails here would fail after the last step.
            raise UserError(f"A model trained from {name} could not be exported ({with_type(error)}).") from error
    if not alike:
        raise UserError(
            f"The export would split text differently than training does, because AutoTokenizer picks its own rules "
            f"for a {model.config.model_type} model. Train with those rules: put the tokenizer's files in the model's "
            "folder, and leave out --tokenizer_name and --config_name."
        )
