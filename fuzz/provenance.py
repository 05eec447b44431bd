"""Exactly which code a run judged."""

import hashlib
import importlib.metadata
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import moecheck
from moecheck.core.loading import registered_targets

_LIBRARIES = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
_NATIVE = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".ptx")


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("numpy",)}
    found |= {name: str(sys.modules[name].__version__) for name in ("torch", "triton")}
    return {"moecheck": moecheck.__version__, "python": platform.python_version(), **found}


def _installed_from_source() -> set[str]:
    """The top-level names of what pip built from a folder or a repository. An editable install lies outside anyway."""
    names = set()
    for distribution in importlib.metadata.distributions():
        origin = distribution.read_text("direct_url.json") or ""
        if '"dir_info"' in origin or '"vcs_info"' in origin:
            names |= {file.parts[0].split(".")[0] for file in distribution.files or ()}
    return names


class LoadedCode:
    """Made before a target is loaded, it follows the target's package and all that did not come from an index."""

    def __init__(self, target: str) -> None:
        self._place = registered_targets().get(target, target).rpartition(":")[0]
        self._packages = {self._place.split(".")[0], *_installed_from_source()}
        self._seen = set(sys.modules)
        self._hashes: dict[str, str] = {}

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each module's file, and of the C and CUDA files beside it, as first seen."""
        for name in set(sys.modules) - self._seen:
            self._seen.add(name)
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not (path := Path(file).resolve()).is_file():
                continue
            if name.split(".")[0] in self._packages or not any(map(path.is_relative_to, _LIBRARIES)):
                native = (each for each in path.parent.iterdir() if each.suffix in _NATIVE and each.is_file())
                for source in (each for each in (path, *native) if str(each) not in self._hashes):
                    self._hashes[str(source)] = hashlib.sha256(source.read_bytes()).hexdigest()
        return dict(sorted(self._hashes.items()))

    def commit(self, source: str | None = None) -> dict[str, Any]:
        """The commit of the repository that tracks `source` or the target's file, and whether it has changes."""
        module = sys.modules.get(self._place)
        path = Path(source or getattr(module, "__file__", None) or self._place).expanduser().resolve()

        def git(*arguments: str) -> str:
            command = ["git", "-C", str(path.parent), *arguments]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()

        try:
            git("ls-files", "--error-unmatch", "--", path.name)
            return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "-uno"))}
        except (OSError, subprocess.SubprocessError):
            return {"commit": None, "dirty": None}
