"""Loads the tokenizer and adds the tokens that the flags name."""

from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ..config import Config
from ..errors import UserError
from .internlm2_tokenizer import is_internlm2, load_internlm2_tokenizer

REFLECTION_TOKENS = (
    "[No Retrieval]",
    "[Retrieval]",
    "[Continue to Use Evidence]",
    "[Irrelevant]",
    "[Relevant]",
    "<paragraph>",
    "</paragraph>",
    *(f"[Utility:{score}]" for score in range(1, 6)),
    "[Fully supported]",
    "[Partially supported]",
    "[No support / Contradictory]",
)
_PAD = "<pad>"


def load_tokenizer(config: Config) -> Any:
    if not all(token.strip() for token in config.add_tokens):
        raise UserError("--add_tokens has an empty token.")
    tokenizer = _load(config.tokenizer_name or config.model_name_or_path, config)

    def add(tokens: tuple[str, ...], special: bool) -> None:
        # Adding a token again would reset how it treats the white space around it.
        new = [token for token in dict.fromkeys(tokens) if token not in tokenizer.get_added_vocab()]
        tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token in new], special)

    if config.use_special_tokens:
        add(REFLECTION_TOKENS, special=True)
        if tokenizer.pad_token is None:
            tokenizer.add_special_tokens({"pad_token": _PAD})
    add(config.add_tokens, special=False)
    return tokenizer


def added_token_ids(config: Config, tokenizer: Any) -> list[int]:
    """The ids of the tokens that --use_special_tokens and --add_tokens name, whether or not they are new."""
    reflection = (*REFLECTION_TOKENS, *[_PAD] * (tokenizer.pad_token == _PAD)) if config.use_special_tokens else ()
    return list(dict.fromkeys(tokenizer.convert_tokens_to_ids([*reflection, *config.add_tokens])))


def _load(name: str, config: Config) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    @cache
    def find(file: str) -> Path | None:
        try:
            path = cached_file(name, file, cache_dir=config.cache_dir)
        except OSError:  # A missing file is ordinary, and AutoTokenizer explains a missing model.
            return None
        return Path(path) if path else None

    try:
        if is_internlm2(find):
            tokenizer = load_internlm2_tokenizer(find)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                name, cache_dir=config.cache_dir, trust_remote_code=config.trust_remote_code
            )
    except Exception as error:  # tokenizers and sentencepiece raise plain Exception for a damaged file.
        raise UserError(f"Cannot load a tokenizer from {name}: {' '.join(str(error).split())}") from None
    # From a folder with a model's config and no tokenizer files, transformers builds a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    return tokenizer
