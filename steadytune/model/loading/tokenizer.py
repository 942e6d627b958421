"""Loads the tokenizer and adds the tokens that the flags name."""

import logging
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ...config import Config
from ...data.labels.chat_format import ChatFormat
from ...data.labels.templates import choose_templates, marker_tokens
from ...errors import UserError, first_few
from ..families import conversions
from .fetch import explain_load_error, find_file

logger = logging.getLogger(__name__)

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
# Attributes of the tokenizer, which saving it leaves out.
_TEMPLATE_TOKENS = "tokens_added_for_the_template"
_PUBLISHED_LENGTH = "length_before_tokens_were_added"


def load_tokenizer(config: Config) -> Any:
    """Load the run's tokenizer, and add the tokens, chat template and EOS that the flags ask for."""
    if not all(token.strip() for token in config.add_tokens):
        raise UserError("--add_tokens has an empty token.")
    tokenizer = _read_tokenizer_with_flags(config.tokenizer_name or config.model_name_or_path, config)
    setattr(tokenizer, _PUBLISHED_LENGTH, len(tokenizer))
    if config.use_special_tokens:
        _add_missing_tokens(tokenizer, REFLECTION_TOKENS, special=True)
        if tokenizer.pad_token is None:
            tokenizer.add_special_tokens({"pad_token": _PAD})
    _add_missing_tokens(tokenizer, config.add_tokens, special=False)
    if config.chat_template_path:
        added = _load_chat_template(tokenizer, config.chat_template_path, config)
    else:
        added = _add_missing_tokens(tokenizer, marker_tokens(config.template), special=True)
    if config.eos_token:
        if config.eos_token not in tokenizer.get_vocab():
            raise UserError(f"--eos_token {config.eos_token} is not in the vocabulary. Add it with --add_tokens.")
        _set_eos(tokenizer, config.eos_token)
    added += _add_missing_tokens(tokenizer, _template_end_tags(config, tokenizer), special=True)
    setattr(tokenizer, _TEMPLATE_TOKENS, added)
    if added:
        logger.info("Added the template's tokens that the tokenizer lacks: %s.", first_few(added))
    return tokenizer


def added_token_ids(config: Config, tokenizer: Any) -> list[int]:
    """Return the ids that --use_special_tokens and --add_tokens name, new or not, and those added for the template."""
    tokens: list[str] = []
    if config.use_special_tokens:
        tokens += REFLECTION_TOKENS
        if tokenizer.pad_token == _PAD:
            tokens.append(_PAD)
    tokens += [*config.add_tokens, *getattr(tokenizer, _TEMPLATE_TOKENS, ())]
    return list(dict.fromkeys(tokenizer.convert_tokens_to_ids(tokens)))


def published_length(tokenizer: Any) -> int:
    """Return the tokenizer's length before `load_tokenizer` added to it."""
    return getattr(tokenizer, _PUBLISHED_LENGTH, len(tokenizer))


def saved_length(folder: Path, config: Config) -> int | None:
    """Return the length of the tokenizer in a checkpoint, or None, as another trainer's may have none."""
    try:
        return len(_read_tokenizer_with_flags(str(folder), config))
    except UserError:
        return None


def check_added_tokens(config: Config, tokenizer: Any) -> None:
    """Refuse to add a token that would be decoded as other text than it stands for.

    A byte-level decoder takes each character of a token for the name of a byte, in added tokens too, so the è of crème
    becomes the lone byte 0xE8. The export cannot bring another decoder: many tokenizer classes build their own.
    """
    for index in added_token_ids(config, tokenizer):
        token = tokenizer.convert_ids_to_tokens(index)
        decoded = tokenizer.backend_tokenizer.decode([index], skip_special_tokens=False)
        # SentencePiece writes a space as ▁, and drops one at the start.
        if decoded.strip() not in (token.strip(), token.replace("▁", " ").strip()):
            if token in config.add_tokens:
                advice = "Leave it out of --add_tokens: the model learns such a word from the pieces that it has."
            else:
                advice = "Give the template as a Jinja file in which its tags are spelled in ASCII."
            raise UserError(
                f"The added token {token} would be decoded as {decoded!r}, because this tokenizer reads the characters "
                f"of a token as bytes. {advice}"
            )


def _template_end_tags(config: Config, tokenizer: Any) -> list[str]:
    """Return the tags that end an answer in the chat template. Generation stops only at one that is a single token."""
    try:
        return list(ChatFormat(choose_templates(config, tokenizer)[0], tokenizer).end_tags)
    except UserError:  # Preparing the data reports what is wrong with the template, after simpler faults.
        return []


def _add_missing_tokens(tokenizer: Any, tokens: Iterable[str], special: bool) -> list[str]:
    """Add those `tokens` that are not added yet, and return them. Adding one again resets its white space rules."""
    present = tokenizer.get_added_vocab()
    new = [token for token in dict.fromkeys(tokens) if token not in present]
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token in new], special)
    return new


def _set_eos(tokenizer: Any, token: str) -> None:
    # An ordinary piece keeps its id, and is now found wherever it stands.
    _add_missing_tokens(tokenizer, [token], special=True)
    tokenizer.eos_token = token


def _load_chat_template(tokenizer: Any, name: str, config: Config) -> list[str]:
    """Set the template from a file, or as TRL does from a model with its added tokens and EOS. Returns new tokens."""
    path = Path(name)
    if path.is_file() or path.suffix in (".jinja", ".j2"):
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read --chat_template_path {name}: {error}") from None
        return []
    source = _read_tokenizer_with_flags(str(path) if path.is_dir() else name, config)
    if not source.chat_template:
        raise UserError(f"--chat_template_path {name} has no chat template.")
    vocabulary = tokenizer.get_vocab()
    new = [token for token in source.added_tokens_decoder.values() if token.content not in vocabulary]
    tokenizer.add_tokens(new)
    tokenizer.chat_template = source.chat_template
    if source.eos_token:
        _set_eos(tokenizer, source.eos_token)
    return [token.content for token in new]


def _read_tokenizer_with_flags(name: str, config: Config) -> Any:
    revision = config.model_revision if name == config.model_name_or_path else None
    return read_tokenizer(name, config.trust_remote_code, config.cache_dir, revision)


def read_tokenizer(
    name: str, trust_remote_code: bool, cache_dir: str | None = None, revision: str | None = None
) -> Any:
    """Load the tokenizer of a folder or of a model on the Hub, with nothing added."""
    from transformers import AutoTokenizer

    find = cache(partial(find_file, name, cache_dir=cache_dir, revision=revision))
    try:
        tokenizer = conversions.converted_tokenizer(find)
        if tokenizer is None:
            options = {"cache_dir": cache_dir, "revision": revision, **conversions.STOCK_BACKEND}
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # tokenizers and sentencepiece raise plain Exception for a damaged file.
        raise UserError(f"Cannot load a tokenizer from {name}: {explain_load_error(name, error)}") from None
    # From a folder with a model's config and no tokenizer files, transformers builds a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    return tokenizer
