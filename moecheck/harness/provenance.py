"""Exactly which code a run judged."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import moecheck
from moecheck.harness.loading import registered_targets
from moecheck.records.code_hashes import code_hash, installed_files

_PACKAGES = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib"))
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_SOURCES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp")
_NATIVE = (*_SOURCES, ".ptx")
_SHARED_LIBRARY = re.compile(r" (/.*\.so[.\d]*)(?: \(deleted\))?$", re.MULTILINE)  # a line of /proc/self/maps
# The driver belongs to the device. What Triton and torch.compile generate follows from code that has a hash.
_IGNORED = re.compile(r"/(libcuda\.so|libnvidia-|__triton_launcher\.|(cuda|hip)_utils\.cpython|torchinductor_)")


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


def _shared_libraries() -> set[str]:
    """Those that this process has mapped, whoever loaded them."""
    return set(_SHARED_LIBRARY.findall(os.fsdecode(Path("/proc/self/maps").read_bytes())))


class LoadedCode:
    """Made before a target is loaded, it follows all code that the process loads from then on, and torch and Triton.

    The target's package, and all that did not come from an index, has a hash for each file. Any other installed
    distribution has one hash, under the path of its `.dist-info` folder.

    `announce` gets the hashes whenever Python is about to run a new file, which may crash before anyone asks for them.
    """

    def __init__(self, target: str, announce: Callable[[dict[str, str]], None] = lambda _: None) -> None:
        self._place = registered_targets().get(target, target).rpartition(":")[0]
        self._packages = {self._place.split(".")[0], *_installed_from_source()}
        self._announce, self._pid = announce, os.getpid()
        self._installed = installed_files()
        self._modules = set(sys.modules) - {"torch", "triton"}
        self._files = _shared_libraries()
        self._hashes: dict[str, str] = {}
        sys.addaudithook(self._on_event)

    def hashes(self) -> dict[str, str]:
        """Of modules, shared libraries, and C and CUDA files that were read or lie beside a module, as first seen."""
        for name in set(sys.modules) - self._modules:
            self._modules.add(name)
            if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
                self._add(file, is_module=True)
        for file in _shared_libraries():
            self._add(file, is_module=False)
        return dict(sorted(self._hashes.items()))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this very often, and whatever it raises is raised in the target."""
        if event == "exec":
            file = getattr(arguments[0], "co_filename", None)
        elif event == "import":
            file = arguments[1]  # None but for an extension module
        elif event == "ctypes.dlopen":  # which torch.ops.load_library calls too
            file = arguments[0]
        elif event == "open" and arguments[1] == "r":  # a source that is read is about to be compiled
            file = arguments[0] if str(arguments[0]).endswith(_SOURCES) else None
        else:
            return
        if isinstance(file, str | bytes | os.PathLike) and os.getpid() == self._pid:
            known = len(self._hashes)
            self._add(os.fsdecode(file), is_module=event in ("exec", "import"))
            if len(self._hashes) > known:
                self._announce(dict(self._hashes))

    def _add(self, file: str, is_module: bool) -> None:
        if file in self._files or _IGNORED.search(file) or not os.path.isfile(file):
            return
        self._files.add(file)
        path = Path(os.path.realpath(file))
        package = next((path.relative_to(each).parts[0] for each in _PACKAGES if path.is_relative_to(each)), None)
        if package is None and path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts:
            return
        if is_module and (package is None or package.split(".")[0] in self._packages):
            followed = [path, *(each for each in path.parent.glob("*") if each.suffix in _NATIVE and each.is_file())]
        else:
            followed = [self._installed.get(str(path), path)]
        for each in followed:
            if str(each) not in self._hashes:
                self._hashes[str(each)] = code_hash(each)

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
