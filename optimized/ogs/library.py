"""Finding triton_kernels, wherever it lies."""

import functools
import importlib.util
import sys
from pathlib import Path

from moecheck.core.errors import InputError

NAME = "triton_kernels"
_HOW = (
    "Install vLLM, which holds a copy, or "
    "`pip install 'git+https://github.com/triton-lang/triton@v3.6.0#subdirectory=python/triton_kernels'`"
)
_MATMULS = ("matmul_ogs", "matmul")  # the module of Triton 3.5 and 3.6, and that of later ones
_NAMESAKE = "the PyPI package triton-kernels is installed, which is an unrelated project of the same name"


def locate() -> tuple[Path, list[str]]:
    """Its folder, and remarks on what else was found. Nothing is imported."""
    installed, vllm = _folder_of(NAME), _folder_of("vllm")
    remarks: list[str] = []
    for folder in filter(None, (installed, vllm and vllm / "third_party" / NAME)):
        if _matmul_in(folder):
            return folder, remarks
        if folder == installed:
            remarks.append(f"{_NAMESAKE} (`pip uninstall triton-kernels`)")
    raise InputError("; ".join([f"{NAME} was not found", *remarks]) + f". {_HOW}")


@functools.cache
def load() -> tuple[str, ...]:
    """Make `import triton_kernels` give the real library, and say which that is."""
    folder, remarks = locate()
    if _folder_of(NAME) != folder:
        spec = importlib.util.spec_from_file_location(NAME, folder / "__init__.py")
        assert spec is not None
        assert spec.loader is not None
        sys.modules[NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[NAME])
    return f"{NAME} with {matmul_name()} in {folder}", *remarks


@functools.cache
def matmul_name() -> str:
    """Of its matmul, and of the module that has it."""
    return _matmul_in(locate()[0])


def _matmul_in(folder: Path) -> str:
    return next((name for name in _MATMULS if (folder / f"{name}_details").is_dir()), "")


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or ()), None) or str(spec.origin))
