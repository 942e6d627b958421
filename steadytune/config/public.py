"""The settings as others may see them, in run_config.yaml, logs and trackers: without their secrets."""

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import yaml

from . import Config

# A setting is secret if its name ends as a credential's does.
_SECRET_NAME = r"[\w-]*(?:key|token|secret|password|credentials?)"
# A member of an object, as JSON or Python writes it, or with the quotes that a shell took away.
_SECRET_MEMBER = re.compile(
    rf"""([{{,]\s*["']?{_SECRET_NAME}["']?\s*:\s*)("(?:\\.|[^"\\])*"|'[^']*'|[^\s,}}]+)""", re.IGNORECASE
)
MASK = "***"
_HEADER = (
    "# The settings that this run was given, without its secrets. The others are comments, with their defaults.\n"
    "# To use them again: steadytune train --config THIS_FILE\n"
)


def public_settings(config: Config) -> dict[str, Any]:
    """Return the flags as plain JSON values, without the secret flags and the secrets in DeepSpeed settings."""
    settings = {spec.name: getattr(config, spec.name) for spec in fields(config) if spec.repr}
    if config.deepspeed and _SECRET_MEMBER.search(config.deepspeed):
        settings["deepspeed"] = json.dumps(json.loads(config.deepspeed, object_hook=_without_secrets))
    return json.loads(json.dumps(settings, default=_json_fallback))


def mask_secrets(text: str) -> str:
    """Replace the values of keys such as api_key in `text` with ***. A library's error may quote settings."""
    return _SECRET_MEMBER.sub(rf"\1{MASK}", text)


def _without_secrets(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if not re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)}


def _json_fallback(value: object) -> object:
    """Convert what `json.dumps` cannot write: a mapping to a dict, and anything else to text."""
    return dict(value) if isinstance(value, Mapping) else str(value)


def config_as_yaml(config: Config) -> str:
    """Return the text of run_config.yaml: the given settings, and the others as comments, grouped as in --help."""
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
