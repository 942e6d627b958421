"""A run's whole configuration as a file that --config reads."""

import json
from collections.abc import Mapping
from dataclasses import fields

import yaml

from . import Config

_HEADER = "# Every setting of this run but its secrets. To use them again: steadytune train --config THIS_FILE\n"


def config_as_yaml(config: Config) -> str:
    """One block for each group of flags, in the order of --help."""
    blocks = [_HEADER]
    for spec in fields(config):
        if "group" in spec.metadata:
            blocks.append(f"\n# {spec.metadata['group']}\n")
        if spec.repr:  # A secret is declared with repr=False.
            # By way of JSON, so that tuples become plain lists and a value of any other type becomes text.
            value = json.loads(json.dumps(getattr(config, spec.name), default=_plain))
            if spec.name == "deepspeed" and value:
                value = _without_api_key(value)
            # Unless it may escape it, PyYAML writes U+0085 as a line break, which it reads back as a space.
            readable = "\x85" not in json.dumps(value, ensure_ascii=False)
            blocks.append(yaml.safe_dump({spec.name: value}, allow_unicode=readable, width=120))
    return "".join(blocks)


def _without_api_key(source: str) -> str:
    """--deepspeed may hold the settings themselves, and their comet section has a place for a key."""
    if not source.lstrip().startswith("{"):
        return source
    settings = json.loads(source)
    comet = settings.get("comet")
    if not isinstance(comet, dict) or "api_key" not in comet:
        return source
    del comet["api_key"]
    return json.dumps(settings)


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
