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

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ...data.prepare import Prepared
from ..architecture import context_length
from ..families.other_tools import name_end_of_turn
from ..families.tekken import STOCK_BACKEND
from ..generation import stop_ids
from .base_files import CONFIG, GENERATION, TOKENIZER_CONFIG, BaseFiles, Sources, read_base_files, with_json
from .config_file import config_settings, is_stretched, stop_at
from .tokenizer_files import has_template, tokenizer_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelAssets:
    config: Any
    generation: Any  # Its first stop token is the one that ends an answer.
    tokenizer: Any
    base: BaseFiles

    @classmethod
    def of(cls, model: Any, tokenizer: Any, prepared: Prepared, sources: Sources) -> "ModelAssets":
        """Taken before training changes the model's settings."""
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
        """Those of the checkpoint in `folder`. `base` is needed only if `lacks_base_files(folder)`."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        files = read_base_files(Sources(str(folder)), config.model_type)
        if lacks_base_files(folder):
            files = _recovered(base, config, tokenizer, trust_remote_code) or files.without(GENERATION)
        generation = GenerationConfig.from_pretrained(folder)
        if plain_text:
            _stop_first_at(generation, [tokenizer.eos_token_id])
        return cls(config, generation, tokenizer, files)

    def untied(self) -> "ModelAssets":
        """For a model whose head no longer shares the embedding's weight."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return replace(self, config=config)

    def write(self, folder: Path) -> None:
        _write_files(folder, self._model_files)

    def write_for_adapter(self, folder: Path) -> None:
        """With a config.json, transformers would look for a whole model in the folder."""
        _write_files(folder, self._files(with_config=False))

    @cached_property
    def _model_files(self) -> dict[str, bytes]:
        """Kept, since every checkpoint gets them and a tokenizer takes seconds to serialize."""
        return self._files(with_config=True)

    def _files(self, with_config: bool) -> dict[str, bytes]:
        end_token = self._learned_end_token()
        files = self.base.model | tokenizer_files(self.base, self.tokenizer, end_token, with_config)
        if is_stretched(self.base.json(CONFIG), self.config):
            self._state_stretched_length(files)
        files[GENERATION] = with_json(files.get(GENERATION), self._generation_settings())
        if with_config:
            settings = config_settings(self.base.json(CONFIG), self.config)
            if end_token is not None:
                stop_at(settings, end_token)
            if settings.get("vocab_size") != self.base.json(CONFIG).get("vocab_size"):
                name_end_of_turn(settings, stop_ids(self.generation)[0])
            files[CONFIG] = with_json(files.get(CONFIG), settings)
        else:
            files.pop(CONFIG, None)
        return files

    def _state_stretched_length(self, files: dict[str, bytes]) -> None:
        """config.json has the length before RoPE scaling, and transformers cuts inputs at the tokenizer's length."""
        settings = json.loads(files[TOKENIZER_CONFIG])
        if settings.get("model_max_length") == self.config.get_text_config().max_position_embeddings:
            settings["model_max_length"] = context_length(self.config)
            files[TOKENIZER_CONFIG] = with_json(files[TOKENIZER_CONFIG], settings)

    def _learned_end_token(self) -> int | None:
        """The token that ends an answer, unless the base already had this template and stopped at that token."""
        token = stop_ids(self.generation)[0]
        stopped_at = stop_ids(self.base.json(GENERATION) or self.base.json(CONFIG))
        if token in stopped_at and has_template(self.base, self.tokenizer.chat_template):
            return None
        return token

    def _generation_settings(self) -> dict[str, Any]:
        settings = self.base.json(GENERATION) or self.generation.to_diff_dict()
        settings.pop("_from_model_config", None)
        settings["eos_token_id"] = self.generation.eos_token_id
        if self.generation.pad_token_id is not None:
            settings["pad_token_id"] = self.generation.pad_token_id
        return settings


def lacks_base_files(checkpoint: Path) -> bool:
    """Whether a checkpoint's files came from `save_pretrained`, as in the first release, and not from the base.

    `config_settings` always writes torch_dtype, and transformers 5 never does.
    """
    return "torch_dtype" not in json.loads((checkpoint / CONFIG).read_bytes())


def _recovered(base: Sources, config: Any, tokenizer: Any, trust_remote_code: bool) -> BaseFiles | None:
    """The files of the base, if it is still there and the checkpoint's vocabulary is its own, or an extension."""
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
    stops = list(dict.fromkeys([*tokens, *stop_ids(generation)]))
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
