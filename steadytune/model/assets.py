"""The files that go with a model's weights: its configuration, its generation settings and its tokenizer."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from ..data.prepare import Prepared


@dataclass(frozen=True)
class ModelAssets:
    config: Any
    generation: Any
    tokenizer: Any
    code: tuple[Any, ...] = ()  # Objects of remote-code classes, whose source files a copy of the model needs.

    @classmethod
    def of(cls, model: Any, tokenizer: Any, prepared: Prepared) -> "ModelAssets":
        """Taken before training changes the model's settings."""
        config, tokenizer = copy.deepcopy(model.config), copy.copy(tokenizer)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        if prepared.template_name != "tokenizer":  # Its own may be several, one of them for tools.
            tokenizer.chat_template = prepared.chat_template
        generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
        own = generation.eos_token_id
        stops = [*prepared.stop_token_ids, *(own if isinstance(own, list) else [] if own is None else [own])]
        stops = list(dict.fromkeys(stops))
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        generation._from_model_config = False  # Or transformers may rebuild it from config.json.
        if tokenizer.pad_token_id is not None:
            generation.pad_token_id = tokenizer.pad_token_id
        return cls(config, generation, tokenizer, (model,) if model._auto_class else ())

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool) -> "ModelAssets":
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return cls(config, GenerationConfig.from_pretrained(folder), tokenizer)

    def write(self, folder: Path) -> None:
        for each in self.code:
            custom_object_save(each, folder, config=self.config)
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        # save_pretrained refuses settings that published models have, such as a temperature without sampling.
        self.generation.to_json_file(folder / "generation_config.json")
