"""Loading vLLM's LoRA kernels from its files alone, on a machine where vLLM itself cannot start.

With no driver vLLM replaces Triton by a placeholder, and its package needs compiled extensions. So the kernels' own
files are run as they are, and what they import from the rest of vLLM is stood in for.
"""

import logging
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from moecheck.targets.stand_ins import SourceTree, missing
from moecheck.targets.vllm import library

CANNOT_RUN = (
    "without a GPU these paths do not run: TMA descriptors, programmatic dependent launch, vLLM's CUDA alignment, "
    "and fully sharded adapters"
)


class _Platform:
    """No accelerator of any make, but as many compute units as an H100, since they decide how work is cut."""

    def num_compute_units(self, *_: Any) -> int:
        return 132

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("is_", "has_", "supports_")):
            return lambda *_: False
        return missing(f"current_platform.{name}")


def load(*modules: str) -> list[ModuleType]:
    """Those modules of `vllm.lora.ops.triton_ops`. No stand-in is left in `sys.modules`."""
    logger = logging.getLogger("vllm")
    quiet = SimpleNamespace(**dict.fromkeys(("debug", "info", "warning", "info_once", "warning_once"), logger.debug))
    stand_ins: dict[str, dict[str, Any]] = {
        "vllm.distributed": {},
        "vllm.utils.mem_utils": {},
        "vllm.logger": {"init_logger": lambda _: quiet},
        "vllm.platforms": {"current_platform": _Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": tl, "HAS_TRITON": True},
        "vllm.triton_utils.allocation": {},
        "vllm.utils.torch_utils": {
            "direct_register_custom_op": lambda *_, **__: None,
            "async_tensor_h2d": lambda data, dtype, device, **_: torch.tensor(data, dtype=dtype, device=device),
        },
    }
    library.folder()  # if there is none, this says where to get one
    return SourceTree([f"vllm.lora.ops.triton_ops.{name}" for name in modules], stand_ins).modules
