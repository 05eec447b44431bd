"""Where vLLM or SGLang ships no tiles for the H100, it is also timed with those for the H200: the same chip."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from moecheck.core.target import Target

# The module that names an engine's tables, and the variable by which a user gives others.
_ENGINES = {
    "vllm.model_executor.layers.fused_moe.fused_moe": "VLLM_TUNED_CONFIG_FOLDER",
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config": "SGLANG_MOE_CONFIG_DIR",
}
_H100, _H200 = "NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"
_READERS = ("vllm-triton", "sglang-experts", "sglang-lora")  # how their names start
_BORROWING = " (may borrow tiles)"


def twins(targets: Mapping[str, Target], card: str) -> dict[str, Target]:
    """Those that read the engines' tables, under other names. Neither choice of tiles is always the faster."""
    if card.replace(" ", "_") != _H100:
        return {}
    return {f"{name}{_BORROWING}": target for name, target in targets.items() if name.startswith(_READERS)}


@contextlib.contextmanager
def tables_for(name: str) -> Iterator[None]:
    """While that target is timed."""
    with contextlib.ExitStack() as stack:
        for engine, variable in _ENGINES.items():
            if name.endswith(_BORROWING) and (module := sys.modules.get(engine)):
                folders = (os.path.join(os.path.dirname(str(module.__file__)), "configs"), os.environ.get(variable))
                tables = {table.name for folder in filter(None, folders) for table in Path(folder).rglob("*.json")}
                borrowing = functools.partial(table_name, tables, module.get_config_file_name)
                stack.enter_context(mock.patch.object(module, "get_config_file_name", borrowing))
                stack.callback(module.get_moe_configs.cache_clear)
                module.get_moe_configs.cache_clear()
        yield


def table_name(shipped: Collection[str], name_of: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Down's table comes from the same card as that of gate and up, since the two must agree."""
    own = name_of(*args, **kwargs)
    return own if own.replace("_down.json", ".json") in shipped else own.replace(_H100, _H200)
