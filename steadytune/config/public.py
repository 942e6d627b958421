"""Keeps secrets out of files, logs and trackers. A setting is secret if its name ends as a credential's does.

A run's configuration as a file that --config reads.
"""

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import yaml

from . import Config

_SECRET_NAME = r"[\w-]*(?:key|token|secret|password|credentials?)"
# A member of an object, as JSON or Python writes it, or with the quotes that a shell took away.
_SECRET_MEMBER = re.compile(
    rf"""([{{,]\s*["']?{_SECRET_NAME}["']?\s*:\s*)("(?:\\.|[^"\\])*"|'[^']*'|[^\s,}}]+)""", re.IGNORECASE
)
MASK = "***"


def public_settings(config: Config) -> dict[str, Any]:
    """The flags as plain JSON values, without a flag that is declared with repr=False, or DeepSpeed's secrets."""
    settings = {spec.name: getattr(config, spec.name) for spec in fields(config) if spec.repr}
    if config.deepspeed and _SECRET_MEMBER.search(config.deepspeed):
        settings["deepspeed"] = json.dumps(json.loads(config.deepspeed, object_hook=_without_secrets))
    return json.loads(json.dumps(settings, default=_plain))


def mask_secrets(text: str) -> str:
    """For a message that may quote settings, as a library's does when it refuses them."""
    return _SECRET_MEMBER.sub(rf"\1{MASK}", text)


def _without_secrets(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if not re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)}


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


_HEADER = (
    "# The settings that this run was given, without its secrets. The others are comments, with their defaults.\n"
    "# To use them again: steadytune train --config THIS_FILE\n"
)


def config_as_yaml(config: Config) -> str:
    """One block for each group of flags, in the order of --help."""
    blocks, settings, given = [_HEADER], public_settings(config), config.given
    for spec in fields(config):
        if "group" in spec.metadata:
            blocks.append(f"\n# {spec.metadata['group']}\n")
        if spec.name in settings:
            value = settings[spec.name]
            # Unless it may escape it, PyYAML writes U+0085 as a line break, which it reads back as a space.
            readable = "\x85" not in json.dumps(value, ensure_ascii=False)
            lines = yaml.safe_dump({spec.name: value}, allow_unicode=readable, width=120)
            blocks.append(lines if spec.name in given else textwrap.indent(lines, "# "))
    return "".join(blocks)
