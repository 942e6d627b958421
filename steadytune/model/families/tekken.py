"""Loads the tokenizer of a Mistral model that has a tekken.json as one of the tokenizers library.

Where mistral_common is installed, AutoTokenizer wraps that library instead. The wrapper has no token offsets, no Jinja
template and no way to add tokens. An export has no tekken.json, so it loads as it was trained on any machine.
"""

from typing import Any

from .internlm2 import FindFile

STOCK_BACKEND = {"mistral_format": False}  # For `AutoTokenizer.from_pretrained`.
_FILE = "tekken.json"


def is_only_tokenizer(find: FindFile) -> bool:
    """Return whether the model has only a tekken.json, from which AutoTokenizer gets no BOS, EOS or template."""
    return not find("tokenizer_config.json") and find(_FILE) is not None


def load_tokenizer(find: FindFile) -> Any:
    """Convert the model's tekken.json into a transformers tokenizer that adds BOS."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(find(_FILE)))
    tokenizer.add_bos_token = True  # mistral_common begins every text with it, and the conversion does not.
    return tokenizer
