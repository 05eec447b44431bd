"""The exceptions that moecheck raises on purpose."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause."""


class Unsupported(Exception):
    """Raised by a target for a problem outside its limits. The case counts as skipped, never as passed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module} ({error}). Install it with `pip install {module}`, "
            f"or with `pip install '.[{extra}]'` in moecheck's checkout"
        ) from error
