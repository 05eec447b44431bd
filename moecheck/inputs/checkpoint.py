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

from moecheck.core.errors import InputError, import_extra
from moecheck.core.parsing import parse_json
from moecheck.inputs.presets import PRESETS

_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")
_MOST_JSON_BYTES = 2**27  # the index of the largest models is a tenth of that
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_LFS = b"version https://git-lfs"


class Checkpoint:
    """A folder, a file in such a folder, or a hub id. From the hub only the shards that are read get downloaded."""

    CONFIG, WEIGHTS = "config.json", "model.safetensors"
    OTHER_NAMES = f" or preset ({', '.join(PRESETS)})"

    def __init__(self, model: str) -> None:
        self.model = model
        path = Path(model).expanduser()
        if path.suffix in _PICKLES and not path.is_dir():
            raise InputError(f"{model} is a pickle, which is never opened: save the weights as safetensors")
        self.folder = (path.parent if path.is_file() else path) if path.exists() else None
        if self.folder is None and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
            raise InputError(f"{model!r} is no folder, hub id (owner/name){self.OTHER_NAMES}")
        self._named = path.name if path.is_file() and path.suffix == ".safetensors" else None
        self._fetched: dict[str, Path | None] = {}
        self.config = self._json(self.CONFIG)

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file of each tensor. A file that was named stands for the whole, unless it is no shard of it.

        As in transformers, a single file counts before an index, which an earlier save may have left behind.
        """
        index, single = f"{self.WEIGHTS}.index.json", self._named or self.WEIGHTS
        if (self._named or not self._find(single)) and self._find(index):
            files = self._json(index).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
                raise InputError(f"{index} of {self.model} has no weight_map from tensors to files")
            if self._named is None or self._named in files.values():
                return files
        if not self._find(single):
            raise InputError(
                f"{self.model} has neither {single} nor {index}. Pickled weights (.bin, .pt) are never opened"
            )
        with self._open(single) as file:
            return dict.fromkeys(file.keys(), single)

    @property
    def lack(self) -> str:
        """Why some tensors cannot be seen; empty if all can."""
        if not self._named or set(self.files.values()) != {self._named} or not _ONE_OF_SEVERAL.search(self._named):
            return ""
        return f"{self.model} is one shard of several, and no {self.WEIGHTS}.index.json names the others"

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

    def optional_json(self, name: str) -> dict[str, Any]:
        return self._json(name) if self._find(name) else {}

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
                if raw.read(len(_LFS)) == _LFS:
                    raise InputError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`") from error
            raise InputError(f"{path} is cut short, or is not the safetensors file expected: {error}") from error

    def _json(self, name: str) -> dict[str, Any]:
        with self._require(name).open("rb") as file:
            content = file.read(_MOST_JSON_BYTES + 1)
        if content.startswith(_LFS):
            raise InputError(f"{name} of {self.model} is a Git LFS pointer: run `git lfs pull`")
        if len(content) > _MOST_JSON_BYTES:
            raise InputError(f"{name} of {self.model} is over {_MOST_JSON_BYTES >> 20} MiB")
        data = parse_json(content, f"{name} of {self.model}")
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
        if name not in self._fetched:  # each look-up asks the hub
            self._fetched[name] = self._download(name)
        return self._fetched[name]

    def _download(self, name: str) -> Path | None:
        hub = import_extra("huggingface_hub", "models")
        try:
            return Path(hub.hf_hub_download(self.model, name))
        except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
            if isinstance(error, hub.errors.EntryNotFoundError) and name != self.CONFIG:
                return None
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            raise InputError(
                f"{self.model} is no folder here, and the hub did not give its {name} ({cause})"
            ) from error
