"""A run's configuration as a file that --config reads."""

import json
import textwrap
from dataclasses import fields

import yaml

from . import Config
from .secrets import public_settings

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
