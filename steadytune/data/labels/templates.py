"""The built-in chat templates, and the choice that --template makes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import UserError

VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

_VICUNA = """\
{%- set has_system = messages[0].role == 'system' %}
{{- (messages[0].content if has_system else "SYSTEM") + ' ' }}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role == 'user' %}
        {{- 'USER: ' + message.content + ' ' }}
    {%- elif message.role != 'assistant' %}
        {{- raise_exception('it has no place for a tool result or for a system turn after the first message') }}
    {%- elif not loop.first %}
        {{- 'ASSISTANT: ' + message.content + eos_token }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'ASSISTANT:' }}
{%- endif %}
""".replace("SYSTEM", VICUNA_SYSTEM)

_INSTRUCTION = r"""{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content + '\n\n' }}
    {%- elif message.role == 'user' %}
        {{- '### Instruction:\n' + message.content + '\n\n' }}
    {%- elif message.role == 'assistant' %}
        {{- 'HEADER' + message.content + eos_token }}
    {%- else %}
        {{- raise_exception('it has no place for a tool result') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'HEADER' }}
{%- endif %}
"""

_BUILT_IN = {
    "vicuna": _VICUNA,
    "selfrag": _INSTRUCTION.replace("HEADER", r"### Response:\n"),
    "selfrag_critic": _INSTRUCTION.replace("HEADER", "### Response:"),
}


@dataclass(frozen=True)
class Template:
    name: str
    source: str
    day: str | None = None  # The date that a template which asks for today's is given.

    @property
    def built_in(self) -> bool:
        return self.name in _BUILT_IN

    @property
    def input_separator(self) -> str:
        """What stands between an instruction and its input."""
        return "\n\n### Input:\n" if self.built_in and self.name != "vicuna" else "\n\n"


def choose_templates(config: Config, tokenizer: Any) -> tuple[Template, Template]:
    """The template for chats and the one for instruction rows."""
    name = config.template
    if name == "auto":
        if not (config.use_special_tokens or tokenizer.chat_template):
            return _built_in("vicuna", tokenizer), _built_in("selfrag", tokenizer)
        name = "selfrag" if config.use_special_tokens else "tokenizer"
    if name in _BUILT_IN:
        template = _built_in(name, tokenizer)
    else:
        template = _from_tokenizer(tokenizer) if name == "tokenizer" else _from_file(name)
    return template, template


def opening(tokenizer: Any) -> str:
    """The text that makes a prompt start with the ids that `tokenizer(prompt)` gives, as a server would send them.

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


def _built_in(name: str, tokenizer: Any) -> Template:
    start = opening(tokenizer)
    bos = "{{- bos_token + ' ' }}\n" if start.endswith(" ") else "{{- bos_token }}\n" if start else ""
    return Template(name, bos + _BUILT_IN[name])


def _from_tokenizer(tokenizer: Any) -> Template:
    own = tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own}
    if not named.get("default"):
        raise UserError("The tokenizer has no default chat template. Give --template vicuna, selfrag or a Jinja file.")
    if "tool_use" not in named:
        return Template("tokenizer", named["default"])
    # transformers picks between the two by whether there are tools. As one template, both reach the export.
    # Jinja drops a file's last newline, and the newline after a tag.
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return Template("tokenizer", f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}")


def _from_file(name: str) -> Template:
    try:
        return Template(name, Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"--template {name} is not auto, {', '.join(_BUILT_IN)} or tokenizer, nor a readable Jinja file: {error}"
        ) from None
