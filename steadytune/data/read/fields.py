"""Reads single fields of a row, whatever their letter case and type."""

from decimal import Decimal
from math import isnan
from typing import Any

from .records import BadRow, parse_json


class _Conflict:
    """Stands for keys that differ only in case and disagree, which matters only if the field is used."""


def fold_keys(value: Any, what: str) -> dict[str, Any]:
    """An object's fields under lower-case keys. Nulls are left out, and NaN, which is how pandas writes them."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {kind_of(value)}, not an object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is None or (isinstance(item, float) and isnan(item)):
            continue
        key = key.strip().lower()
        fields[key] = _Conflict() if key in fields and fields[key] != item else item
    return fields


def kind_of(value: Any) -> str:
    if isinstance(value, _Conflict):
        return "given twice, in different letter cases"
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", int | float: "a number"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), f"of type {type(value).__name__}")


def as_text(value: Any, what: str) -> str:
    """Text as it is, a number as it was written, or a list of text parts joined."""
    if isinstance(value, str):
        return value
    if value is None:
        raise BadRow(f"{what} is missing or null")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_text_part(fold_keys(part, what), what) for part in value)
    raise BadRow(f"{what} is {kind_of(value)}, not text")


def _text_part(part: dict[str, Any], what: str) -> str:
    kind = str(part.get("type", "text")).lower()
    if kind not in ("text", "input_text", "output_text"):
        raise BadRow(f'{what} has a part of type "{kind}", and only text can be trained on')
    return as_text(part.get("text"), f"a text part of {what}")


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{what} is {kind_of(value)}, not a list")
    return value or []


def as_object(value: Any, what: str) -> dict[str, Any]:
    """An object's folded fields. `datasets` stores objects whose fields vary from row to row as JSON text."""
    return fold_keys(parse_json(value, what) if isinstance(value, str) and value.startswith("{") else value, what)


def pick(fields: dict[str, Any], *names: str) -> Any:
    """The value under whichever of these synonyms is filled."""
    found = [name for name in names if name in fields]
    filled = [name for name in found if fields[name] != ""]
    if any(fields[name] != fields[filled[0]] for name in filled[1:]):
        raise BadRow(f'"{filled[0]}" and "{filled[1]}" are both filled, and differ; remove one')
    return fields[(filled or found)[0]] if found else None
