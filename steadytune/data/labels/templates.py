"""The built-in chat templates, and the choice that --template makes."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config import Config
from ...config.declaration import is_jinja
from ...errors import UserError

# Each is a file in built_in/.
_BUILT_IN = ("alpaca", "chatml", "llama2", "llama3", "none", "selfrag", "selfrag_critic", "tulu", "vicuna")
# Tags that must each be one token. Tulu's models were trained on <|user|> and <|assistant|> as ordinary text.
_MARKERS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
}
_WRITE_BOS = ("llama2", "llama3")  # BOS is part of the format, whether or not the tokenizer adds it by itself.


@dataclass(frozen=True)
class Template:
    name: str
    source: str
    day: str | None = None  # The date that a template which asks for today's is given.
    kwargs: str = "{}"  # --chat_template_kwargs, as JSON.

    @property
    def built_in(self) -> bool:
        return self.name in _BUILT_IN

    @property
    def input_separator(self) -> str:
        """Return the text that stands between an instruction and its input."""
        return "\n\n### Input:\n" if self.name in ("alpaca", "selfrag", "selfrag_critic") else "\n\n"


def marker_tokens(name: str) -> tuple[str, ...]:
    """Return the tags that the built-in template `name` needs as single tokens. Other templates need none."""
    return _MARKERS.get(name, ())


def choose_templates(config: Config, tokenizer: Any) -> tuple[Template, Template]:
    """Return the template for chats and the one for instruction rows, as --template and the tokenizer decide."""
    name = "tokenizer" if config.chat_template_path else config.template  # Loading the tokenizer puts it there.
    if name == "auto":
        if not (config.use_special_tokens or tokenizer.chat_template):
            return _load_built_in("vicuna", tokenizer), _load_built_in("selfrag", tokenizer)
        name = "selfrag" if config.use_special_tokens else "tokenizer"
    if name in _BUILT_IN:
        template = _load_built_in(name, tokenizer)
    else:
        template = _from_tokenizer(tokenizer) if name == "tokenizer" else _from_file(name)
    template = replace(template, kwargs=json.dumps(dict(config.chat_template_kwargs or {}), default=str))
    return template, template


def bos_text(tokenizer: Any) -> str:
    """Return the text that makes a prompt start with the ids that `tokenizer(prompt)` gives, as a server's would.

    That is BOS only where the tokenizer adds one, and then a space where SentencePiece would put its word mark
    before the first word but does not after a special token.
    """
    served = tokenizer.encode("A")
    if not served or served[0] != tokenizer.bos_token_id:
        return ""
    spaced = tokenizer.bos_token + " "
    plain = tokenizer.encode(tokenizer.bos_token + "A", add_special_tokens=False)
    if plain[:2] != served[:2] and tokenizer.encode(spaced + "A", add_special_tokens=False)[:2] == served[:2]:
        return spaced
    return tokenizer.bos_token


def _load_built_in(name: str, tokenizer: Any) -> Template:
    """Load the built-in template `name`, and make it begin with BOS if the tokenizer adds one."""
    source = (Path(__file__).parent / "built_in" / f"{name}.jinja").read_text(encoding="utf-8")
    start = bos_text(tokenizer)
    if not start or name in _WRITE_BOS:
        return Template(name, source)
    if start.endswith(" ") and name not in _MARKERS:  # A marker gets no word mark before it.
        return Template(name, "{{- bos_token + ' ' }}\n" + source)
    return Template(name, "{{- bos_token }}\n" + source)


def _from_tokenizer(tokenizer: Any) -> Template:
    """Return the tokenizer's own chat template, with its "default" and "tool_use" variants joined into one."""
    own = tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own}
    if not named.get("default"):
        raise UserError(
            f"The tokenizer has no default chat template. Give --template a file or one of: {', '.join(_BUILT_IN)}."
        )
    if "tool_use" not in named:
        return Template("tokenizer", named["default"])
    # transformers picks between the two by whether there are tools. As one template, both reach the export.
    # Jinja drops a file's last newline, and the newline after a tag.
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return Template("tokenizer", f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}")


def _from_file(name: str) -> Template:
    """Return the template in the Jinja file `name`, or `name` itself if that is Jinja text."""
    if is_jinja(name):
        return Template("given as text", name)
    try:
        return Template(name, Path(name).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"--template {name} is not auto, {', '.join(_BUILT_IN)} or tokenizer, nor a readable Jinja file: {error}"
        ) from None
