"""torch, imported on first use. Cases name weight formats, and the command line and reports need no torch."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


@functools.cache
def _imported() -> Any:
    return importlib.import_module("torch")


class _Torch:
    def __getattr__(self, name: str) -> Any:
        return getattr(_imported(), name)


if TYPE_CHECKING:
    import torch
else:
    torch = _Torch()
