"""On an H100, vLLM and SGLang get their tuned tiles for the H200, which is the same chip, where they ship none."""

import functools
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from moecheck.interpreter.patching import wrap

# The module that names an engine's tables, and the variable by which a user gives others.
_ENGINES = {
    "vllm.model_executor.layers.fused_moe.fused_moe": "VLLM_TUNED_CONFIG_FOLDER",
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config": "SGLANG_MOE_CONFIG_DIR",
}
_H100, _H200 = "NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"


def borrow_tables() -> bool:
    """For the engines that are loaded, from now on. Says whether there is one."""
    for name, variable in _ENGINES.items():
        if module := sys.modules.get(name):
            folders = (os.path.join(os.path.dirname(str(module.__file__)), "configs"), os.environ.get(variable))
            tables = {table.name for folder in filter(None, folders) for table in Path(folder).rglob("*.json")}
            wrap(module, "get_config_file_name", functools.partial(table_name, tables))
            module.get_moe_configs.cache_clear()
    return any(name in sys.modules for name in _ENGINES)


def table_name(shipped: Collection[str], name_of: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Down's table comes from the same card as that of gate and up, since the two must agree."""
    own = name_of(*args, **kwargs)
    return own if own.replace("_down.json", ".json") in shipped else own.replace(_H100, _H200)
