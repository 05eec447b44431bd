"""Running a few files of a package that cannot be imported here, because it needs a GPU or compiled extensions.

Those files run as they are. The `__init__.py` of the packages above them is not run, and what they import from the
rest of the package is stood in for.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from moecheck import interpreter
from moecheck.core.errors import InputError, Unsupported


def missing(name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and that skips the case if it is called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Unsupported(f"this path calls {name}, which cannot run without a GPU")

    return refuse


class SourceTree:
    """Those `modules` of one package, which is installed or unpacked on PYTHONPATH.

    `stand_ins` gives the members of each module that is stood in for; any other member is `missing`. None of this
    shows in `sys.modules` outside `importable()`.
    """

    def __init__(self, modules: Collection[str], stand_ins: Mapping[str, Mapping[str, Any]]) -> None:
        (package,) = {name.partition(".")[0] for name in modules}
        spec = importlib.util.find_spec(package)
        if spec is None or not spec.submodule_search_locations:
            raise InputError(f"{package} was not found: unpack its wheel, and put that folder on PYTHONPATH")
        self.folder = Path(next(iter(spec.submodule_search_locations)))
        self._packages = {name.partition(".")[0] for name in (package, *stand_ins)}

        above = {parent for name in (*modules, *stand_ins) for parent in _parents(name)} - set(modules)
        self._entries = {name: self._empty_module(name) for name in above}
        self._entries |= {name: self._stand_in(name, members) for name, members in stand_ins.items()}

        interpreter.enable()  # their files may ask about the device as they are imported
        try:
            with self.importable():
                self.modules = [importlib.import_module(name) for name in modules]
        except (ImportError, AttributeError, SyntaxError) as error:
            raise InputError(f"the kernels in {self.folder} cannot be loaded from their source: {error}") from error

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Around any call of a function that has an import of its own package inside it."""
        outside, no_cache = self._take_entries(), sys.dont_write_bytecode
        sys.modules.update(self._entries)
        sys.dont_write_bytecode = True  # cached bytecode is matched by size and whole seconds, and would miss an edit
        try:
            yield
        finally:
            sys.dont_write_bytecode = no_cache
            self._entries = self._take_entries()
            # A run records the files of the modules that are loaded, so these stay, under another name.
            files = {name: module for name, module in self._entries.items() if hasattr(module, "__file__")}
            sys.modules.update(outside | {f"moecheck_source_tree.{name}": module for name, module in files.items()})

    def _take_entries(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._packages}

    def _empty_module(self, name: str) -> ModuleType:
        module = ModuleType(name)
        module.__path__ = [str(self.folder.joinpath(*name.split(".")[1:]))]  # the files below it can be imported
        return module

    def _stand_in(self, name: str, members: Mapping[str, Any]) -> ModuleType:
        def fall_back(member: str) -> Any:
            if member.startswith("__"):
                raise AttributeError(member)
            return missing(f"{name}.{member}")

        module = self._empty_module(name)
        vars(module).update(members, __getattr__=fall_back)
        return module


def _parents(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]
