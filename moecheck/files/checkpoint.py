"""A Hugging Face checkpoint as named tensors that are read only when asked for. Only safetensors are opened."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moecheck.core.case import parse_json
from moecheck.core.errors import InputError, import_extra
from moecheck.core.presets import PRESETS

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """A folder, a file in such a folder, or a hub id. From the hub only the shards that are read get downloaded."""

    def __init__(self, model: str) -> None:
        self.model = model
        path = Path(model).expanduser()
        self.folder = (path.parent if path.is_file() else path) if path.exists() else None
        if self.folder is None and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
            raise InputError(f"{model!r} is no folder, hub id (owner/name) or preset ({', '.join(PRESETS)})")
        self.config = self._json("config.json")

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file of each tensor."""
        if self._find(_INDEX):
            files = self._json(_INDEX).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
                raise InputError(f"{_INDEX} of {self.model} has no weight_map from tensors to files")
            return files
        if not self._find(_SINGLE):
            raise InputError(
                f"{self.model} has neither {_SINGLE} nor {_INDEX}. Pickled weights (.bin, .pt) are never opened"
            )
        with self._open(_SINGLE) as file:
            return dict.fromkeys(file.keys(), _SINGLE)

    def shape(self, name: str) -> tuple[int, ...]:
        with self._open(self._file_of(name)) as file:
            return tuple(file.get_slice(name).get_shape())

    def read(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        """The tensor, or only those indices of its first dimension."""
        with self._open(self._file_of(name)) as file:
            if rows is None:
                return file.get_tensor(name).clone()
            stored = file.get_slice(name)
            return torch.stack([stored[row] for row in rows]) if rows else stored[:1][:0]

    def _file_of(self, name: str) -> str:
        if name not in self.files:
            raise InputError(f"{self.model} has no tensor {name}")
        return self.files[name]

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        path = self._require(name)
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            with path.open("rb") as raw:
                if raw.read(23) == b"version https://git-lfs":
                    raise InputError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`") from error
            raise InputError(f"{path} is cut short, or is not the safetensors file expected: {error}") from error

    def _json(self, name: str) -> dict[str, Any]:
        data = parse_json(self._require(name).read_bytes(), f"{name} of {self.model}")
        if not isinstance(data, dict):
            raise InputError(f"{name} of {self.model} must be a JSON object")
        return data

    def _require(self, name: str) -> Path:
        if path := self._find(name):
            return path
        raise InputError(f"{self.model} has no {name}")

    def _find(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        hub = import_extra("huggingface_hub", "models")
        try:
            return Path(hub.hf_hub_download(self.model, name))
        except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
            if isinstance(error, hub.errors.EntryNotFoundError) and name != "config.json":
                return None
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            raise InputError(
                f"{self.model} is no folder here, and the hub did not give its {name} ({cause})"
            ) from error
