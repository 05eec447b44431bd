"""Reading JSON that a user may have written."""

import json
from dataclasses import MISSING, fields
from typing import Any

from moecheck.core.errors import InputError


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON. Given bytes, a byte-order mark and UTF-16 are fine."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from error


def known_fields(kind: type, data: dict[str, Any], where: str = "") -> dict[str, Any]:
    """`data`, if it has the fields that the dataclass `kind` needs, and no others."""
    names = {f.name: f.default is MISSING for f in fields(kind)}
    if unknown := [name for name in data if name not in names]:
        raise InputError(f"unknown field {unknown[0]!r:.60}{where}; the fields are {', '.join(names)}")
    if missing := [name for name, required in names.items() if required and name not in data]:
        raise InputError(f"missing field {missing[0]!r}{where}")
    return data
