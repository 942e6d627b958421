"""Writes the flag reference from the parser's own tables: python -m tests.support.flag_reference > docs/flags.md"""

import re
from collections.abc import Iterable
from dataclasses import fields

from steadytune.cli import other_flags
from steadytune.cli.parser import help_text, shown_default
from steadytune.config import Config

_OPENING = """\
# Flags

Every flag of `train.py`, `train_mem.py`, `steadytune train` and the recipes. The same names work in a
[configuration file](launch.md#keep-the-flags-in-a-file). Up to the sections on other scripts' flags, the first name of
each row is also a field of `steadytune.Config`. The names after it, such as `--max_length`, are aliases, which `Config`
does not take.

A switch stands alone or takes `True` or `False`. Where the default is blank, a switch is off and any other flag is
unset, unless its description says what is used. The defaults are those of `train.py`, and the other entry points
[change a few](launch.md). Axolotl's and LLaMA-Factory's keys have
[a table of their own](launch.md#coming-from-axolotl-or-llama-factory).

This page is made by `python -m tests.support.flag_reference > docs/flags.md`."""
_TRANSLATED = {
    "checkpointing_steps": "--save_steps N, or --save_strategy epoch.",
    "attn_implementation": "--flash_attn, if it names FlashAttention.",
    "dtype": "--bf16 or --fp16, unless something else sets the precision.",
    "torch_dtype": "As --dtype.",
    "packing": "Nothing: examples are always packed. The batch counts examples, not packs.",
    "assistant_only_loss": "--train_on answers; with False, --train_on all.",
    "completion_only_loss": "As --assistant_only_loss. If either is True, answers are trained.",
    "fsdp_config": "Its strategy, offload, layer classes and activation checkpointing become the matching flags. The "
    "log names the keys that a flag overrules, and those that only tune FSDP1, loading or saving. Any other key is "
    "refused, as is XLA.",
}


def flag_reference() -> str:
    lines = [_OPENING]
    for spec in fields(Config):
        if "group" in spec.metadata:
            lines += _heading(spec.metadata["group"], "Flag", "Default", "Meaning")
        default = shown_default(spec.default)
        lines.append(_row(_flags([spec.name, *spec.metadata["aliases"]]), default and f"`{default}`", help_text(spec)))

    lines += _heading("Other scripts' flags that are translated", "Flag", "Meaning here")
    lines += [_row(_flags([name]), _TRANSLATED[name]) for name in other_flags.TRANSLATED]
    lines += _heading("Other scripts' flags that have no effect", "Flags", "Why")
    lines += [_row(_flags(names.split()), reason) for reason, names in other_flags.HARMLESS.items()]
    lines += _heading("Other scripts' flags that are refused", "Flag", "Accepted value", "Why")
    for name, (accepted, reason) in other_flags.REFUSED.items():
        lines.append(_row(_flags([name]), f"`{accepted[0]}`", reason))
    return "\n".join(lines)


def _heading(title: str, *columns: str) -> list[str]:
    return [f"\n## {title}\n", _row(*columns), "|" + "|".join("---" for _ in columns) + "|"]


def _flags(names: Iterable[str]) -> str:
    return ", ".join(f"`--{name}`" for name in names)


def _row(*cells: str) -> str:
    return "| " + " | ".join(_markdown(cell) for cell in cells) + " |"


def _markdown(text: str) -> str:
    """Flags become code, and what is code already stays as it is."""
    text = re.sub(r"`[^`]*`|(--\w+)", lambda match: f"`{match[1]}`" if match[1] else match[0], text)
    return text.replace("|", "\\|")


if __name__ == "__main__":
    print(flag_reference())
