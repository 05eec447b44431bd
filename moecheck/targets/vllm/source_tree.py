"""Loading vLLM's LoRA kernels from its files alone, on a machine where vLLM itself cannot start.

With no driver vLLM replaces Triton by a placeholder, and its package needs compiled extensions. So the kernels' own
files are run as they are, and what they import from the rest of vLLM is stood in for.
"""

import importlib
import logging
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from moecheck.core.errors import InputError, Unsupported
from moecheck.targets.vllm import library

CANNOT_RUN = (
    "without a GPU these paths do not run: TMA descriptors, programmatic dependent launch, vLLM's CUDA alignment, "
    "and fully sharded adapters"
)
_PACKAGES = ("vllm", "vllm.lora", "vllm.lora.ops", "vllm.lora.ops.triton_ops", "vllm.utils", "vllm.triton_utils")


class _Platform:
    """No accelerator of any make, but as many compute units as an H100, since they decide how work is cut."""

    def num_compute_units(self, *_: Any) -> int:
        return 132

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("is_", "has_", "supports_")):
            return lambda *_: False
        return _missing(f"current_platform.{name}")


def _missing(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported(f"this path calls {name}, which cannot run without a GPU")

    return refuse


def _stand_in(name: str, **members: Any) -> ModuleType:
    def fall_back(member: str) -> Any:
        if member.startswith("__") or name in _PACKAGES[:-1]:
            raise AttributeError(member)
        return _missing(f"{name}.{member}")

    module = ModuleType(name)
    vars(module).update(members, __getattr__=fall_back)
    if name in _PACKAGES:  # its files can be imported, but its __init__.py is never run
        module.__path__ = [str(library.folder().joinpath(*name.split(".")[1:]))]
    return module


def load(*modules: str) -> list[ModuleType]:
    """Those modules of `vllm.lora.ops.triton_ops`. No stand-in is left in `sys.modules`."""
    logger = logging.getLogger("vllm")
    quiet = SimpleNamespace(**dict.fromkeys(("debug", "info", "warning", "info_once", "warning_once"), logger.debug))
    members: dict[str, dict[str, Any]] = {name: {} for name in (*_PACKAGES, "vllm.distributed", "vllm.utils.mem_utils")}
    members |= {
        "vllm.logger": {"init_logger": lambda _: quiet},
        "vllm.platforms": {"current_platform": _Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": tl, "HAS_TRITON": True},
        "vllm.triton_utils.allocation": {},
        "vllm.utils.torch_utils": {
            "direct_register_custom_op": lambda *_, **__: None,
            "async_tensor_h2d": lambda data, dtype, device, **_: torch.tensor(data, dtype=dtype, device=device),
        },
    }
    stand_ins, where = {name: _stand_in(name, **each) for name, each in members.items()}, library.folder()
    before, no_cache = _remove_vllm(), sys.dont_write_bytecode
    sys.modules.update(stand_ins)
    sys.dont_write_bytecode = True  # cached bytecode is matched by size and whole seconds, and would miss a quick edit
    try:
        loaded = [importlib.import_module(f"vllm.lora.ops.triton_ops.{name}") for name in modules]
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"the LoRA kernels in {where} cannot be loaded without a GPU: {error}") from error
    finally:
        real = {name: module for name, module in _remove_vllm().items() if name not in stand_ins}
        sys.modules.update(before | {f"moecheck_source_tree.{name}": module for name, module in real.items()})
        sys.dont_write_bytecode = no_cache
    return loaded


def _remove_vllm() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "vllm"}
