"""The files that go with a model's weights: its configuration, generation settings, tokenizer and processor.

They are the base's own files with what training changed written into them. `save_pretrained` would write them in
today's spelling, which older releases of transformers and other tools misread or reject.
"""

import copy
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ...data.prepare import Prepared
from ..architecture import context_length
from ..families.conversions import STOCK_BACKEND
from ..families.other_tools import add_old_rope_names, set_eot_token_for_llama_cpp
from ..generation import stop_ids
from .base_files import CONFIG, GENERATION, TOKENIZER_CONFIG, BaseFiles, Sources, read_base_files, with_json
from .tokenizer_files import has_template, tokenizer_files

logger = logging.getLogger(__name__)

_NOT_SETTINGS = ("transformers_version", "auto_map")  # They describe the file or the process, and not the model.


@dataclass(frozen=True)
class ModelAssets:
    config: Any
    generation: Any  # Its first stop token is the one that ends an answer.
    tokenizer: Any
    base: BaseFiles

    @classmethod
    def of(cls, model: Any, tokenizer: Any, prepared: Prepared, sources: Sources) -> "ModelAssets":
        """Copy the model's settings and tokenizer, with the run's template and stop tokens, before training starts."""
        config, tokenizer = copy.deepcopy(model.config), copy.copy(tokenizer)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        if prepared.template_name != "tokenizer":  # Its own may be several, one of them for tools.
            tokenizer.chat_template = prepared.chat_template
        generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
        _stop_first_at(generation, prepared.stop_token_ids)
        if not prepared.summary.templated:  # Plain text ends with EOS, whatever the template ends answers with.
            _stop_first_at(generation, [tokenizer.eos_token_id])
        generation._from_model_config = False  # Or transformers may rebuild it from config.json.
        if tokenizer.pad_token_id is not None:
            generation.pad_token_id = tokenizer.pad_token_id
        return cls(config, generation, tokenizer, read_base_files(sources, config.model_type))

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool, base: Sources, plain_text: bool) -> "ModelAssets":
        """Read the assets of the checkpoint in `folder`. `base` is needed only if `lacks_base_files(folder)`."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        files = read_base_files(Sources(str(folder)), config.model_type)
        if lacks_base_files(folder):
            files.model.pop(GENERATION, None)
            files = _recovered(base, config, tokenizer, trust_remote_code) or files
        generation = GenerationConfig.from_pretrained(folder)
        if plain_text:
            _stop_first_at(generation, [tokenizer.eos_token_id])
        return cls(config, generation, tokenizer, files)

    def untied(self) -> "ModelAssets":
        """Return a copy for a model whose head no longer shares the embedding's weight."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return replace(self, config=config)

    def with_dtype(self, dtype: torch.dtype) -> "ModelAssets":
        if dtype == self.config.dtype:
            return self
        config = copy.deepcopy(self.config)
        for part in (config, *(getattr(config, name) for name in config.sub_configs)):
            if part is not None:  # transformers gives each part of a wrapper the dtype that the part states.
                part.dtype = dtype
        return replace(self, config=config)

    def write(self, folder: Path) -> None:
        """Write the files that go with a whole model's weights."""
        for name, content in self._model_files.items():
            (folder / name).write_bytes(content)

    def write_for_adapter(self, folder: Path) -> None:
        """Write the files without config.json, which would have transformers look for a whole model in the folder."""
        for name, content in self._build_files(with_config=False).items():
            (folder / name).write_bytes(content)

    @cached_property
    def _model_files(self) -> dict[str, bytes]:
        """Return a whole model's files. Cached: every checkpoint gets them, and a tokenizer takes seconds to write."""
        return self._build_files(with_config=True)

    def _build_files(self, with_config: bool) -> dict[str, bytes]:
        """Return each file's content by its name: the base's, with what training changed."""
        end_token, published = self._learned_end_token(), self.base.json(CONFIG)
        files = self.base.model | tokenizer_files(self.base, self.tokenizer, end_token, with_config)
        if _adds_rope_scaling(published, self.config):
            # config.json has the length before scaling, and transformers cuts inputs at the tokenizer's length.
            settings = json.loads(files[TOKENIZER_CONFIG])
            if settings.get("model_max_length") == self.config.get_text_config().max_position_embeddings:
                settings["model_max_length"] = context_length(self.config)
                files[TOKENIZER_CONFIG] = with_json(files[TOKENIZER_CONFIG], settings)

        generation = self.base.json(GENERATION) or self.generation.to_diff_dict()
        generation.pop("_from_model_config", None)
        generation["eos_token_id"] = self.generation.eos_token_id
        if self.generation.pad_token_id is not None:
            generation["pad_token_id"] = self.generation.pad_token_id
        files[GENERATION] = with_json(files.get(GENERATION), generation)

        if with_config:
            settings = config_settings(published, self.config)
            if end_token is not None:
                _add_eos_token(settings, end_token)
            if settings.get("vocab_size") != published.get("vocab_size"):
                set_eot_token_for_llama_cpp(settings, stop_ids(self.generation)[0])
            files[CONFIG] = with_json(files.get(CONFIG), settings)
        else:
            files.pop(CONFIG, None)
        return files

    def _learned_end_token(self) -> int | None:
        """Return the token that ends an answer, or None if the base had this template and stopped at that token."""
        token = stop_ids(self.generation)[0]
        stopped_at = stop_ids(self.base.json(GENERATION) or self.base.json(CONFIG))
        if token in stopped_at and has_template(self.base, self.tokenizer.chat_template):
            return None
        return token


def lacks_base_files(checkpoint: Path) -> bool:
    """Return whether a checkpoint's files came from `save_pretrained`, as in the first release, and not from the base.

    `config_settings` always writes torch_dtype, and transformers 5 never does.
    """
    return "torch_dtype" not in json.loads((checkpoint / CONFIG).read_bytes())


def _recovered(base: Sources, config: Any, tokenizer: Any, trust_remote_code: bool) -> BaseFiles | None:
    """Return the base's own files, or None with a warning if it is gone or its vocabulary is not the checkpoint's."""
    # tokenizers raises a plain Exception for a damaged file.
    with suppress(Exception):
        options = {"cache_dir": base.cache_dir, "revision": base.revision, "trust_remote_code": trust_remote_code}
        own = AutoTokenizer.from_pretrained(base.model, **options, **STOCK_BACKEND)
        if own.vocab_size == tokenizer.vocab_size and own.get_vocab().items() <= tokenizer.get_vocab().items():
            return read_base_files(base, config.model_type)
    logger.warning(
        "This checkpoint lacks its base's own files, such as the tokenizer.model that llama.cpp needs, and %s does "
        "not have them. The export goes without. If the base has moved, name it with --base.",
        base.model,
    )
    return None


def _stop_first_at(generation: Any, tokens: list[int]) -> None:
    """Put `tokens` first among the generation config's EOS tokens."""
    stops = list(dict.fromkeys([*tokens, *stop_ids(generation)]))
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]


def config_settings(published: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return the base's config.json, `published`, updated to `config`, as transformers 4 and 5 both read it."""
    current = json.loads(config.to_json_string(use_diff=False))
    if published:
        settings = copy.deepcopy(published)
        base_config = type(config).from_dict(json.loads(json.dumps(published), object_hook=_decode_float))
        _apply_changes(settings, json.loads(base_config.to_json_string(use_diff=False)), current)
    else:
        settings = json.loads(config.to_json_string())
    # transformers renamed this in 4.56. Older releases and servers read the old name, and newer ones read both.
    settings["torch_dtype"] = current["dtype"]
    add_old_rope_names(settings, config.model_type)
    settings.pop("quantization_config", None)  # The weights were dequantized as they loaded.
    if "text_config" in settings:
        settings["text_config"].pop("quantization_config", None)
        add_old_rope_names(settings["text_config"], config.get_text_config().model_type)
    return settings


def _decode_float(value: dict[str, Any]) -> Any:
    """Decode {"__float__": "Infinity"}, which transformers writes for infinity and `from_dict` does not read back."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _adds_rope_scaling(published: dict[str, Any], config: Any) -> bool:
    """Return whether `config` has a RoPE scaling that the base's config.json lacks."""
    text = published.get("text_config") or published
    before = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return "factor" not in before and "factor" in (getattr(config.get_text_config(), "rope_parameters", None) or {})


def _add_eos_token(settings: dict[str, Any], token: int) -> None:
    """Make `token` an EOS of the model, and of the language model inside it."""
    for part in (settings, settings.get("text_config") or {}):
        before = part.get("eos_token_id")
        if isinstance(before, list):
            part["eos_token_id"] = before if token in before else [token, *before]
        else:
            part["eos_token_id"] = token


def _apply_changes(settings: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Write into `settings`, which transformers reads as `before`, the values that differ in `after`."""
    for name, value in after.items():
        if name.startswith("_") or name in _NOT_SETTINGS or value == before.get(name):
            continue
        if isinstance(value, dict) and "model_type" in value and isinstance(settings.get(name), dict):
            _apply_changes(settings[name], before[name], value)
        else:
            settings[name] = value
