"""A short name for the bits of a target's outputs, so that two runs can be compared without keeping them."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from moecheck.core.tensors import named_tensors

_PIECE_ELEMENTS = 2**24


def digest(outputs: Any, earlier: str | None = None) -> str | None:
    """Of every tensor in `outputs`, after those that gave `earlier`. None if it holds no dense tensor."""
    tensors = [tensor for _, tensor in named_tensors(outputs) if tensor.layout == torch.strided]
    state = hashlib.sha256((earlier or "").encode())
    for tensor in tensors:
        state.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        for piece in tensor.reshape(-1).split(_PIECE_ELEMENTS) if tensor.numel() else ():
            state.update(torch.empty(len(piece), dtype=piece.dtype).copy_(piece).view(torch.uint8).numpy().data)
    return state.hexdigest()[:16] if tensors else None


def joined(digests: Iterable[str | None]) -> str:
    return hashlib.sha256(" ".join(each or "" for each in digests).encode()).hexdigest()[:16]
