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
_NAMESAKE = "the PyPI package triton-kernels is installed, which is an unrelated project of the same name"


def locate() -> tuple[Path, list[str]]:
    """Its folder, and remarks on what else was found. Nothing is imported."""
    installed, vllm = _folder_of(NAME), _folder_of("vllm")
    remarks: list[str] = []
    for folder in filter(None, (installed, vllm and vllm / "third_party" / NAME)):
        if (folder / "matmul_ogs.py").is_file():
            return folder, remarks
        if (folder / "matmul_details").is_dir():
            remarks.append(f"{folder} is from Triton 3.7 or later, whose `matmul` is not supported")
        elif folder == installed:
            remarks.append(f"{_NAMESAKE} (`pip uninstall triton-kernels`)")
    raise InputError("; ".join([f"{NAME} with matmul_ogs was not found", *remarks]) + f". {_HOW}")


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
    return f"{NAME} in {folder}", *remarks


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or ()), None) or str(spec.origin))
