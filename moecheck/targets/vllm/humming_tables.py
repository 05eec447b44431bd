"""Humming has a table of tiles by batch size, and compiles every row of it for each new shape of a layer."""

import functools
import json
from typing import Any

from moecheck.targets.vllm.library import MOE, find


@functools.cache
def compile_only_what_runs() -> None:
    """From now on, a call is given only the row that it would pick. A case then takes seconds, and not twenty."""
    experts = find("HummingExpertsBase", f"{MOE}.experts.fused_humming_moe")
    forward = experts.humming_forward

    def humming_forward(self: Any, *args: Any, tuning_config: str, valid_shape_m: int, **kwargs: Any) -> Any:
        return forward(
            self, *args, tuning_config=_row(tuning_config, valid_shape_m), valid_shape_m=valid_shape_m, **kwargs
        )

    experts.humming_forward = humming_forward


@functools.lru_cache(1024)
def _row(table: str, pairs: int) -> str:
    """It is widened to every size, since the launcher also looks up a batch of one."""
    rows = [[0, 2**30, tiles] for low, high, tiles in json.loads(table) if low < pairs <= high]
    return json.dumps(rows[:1]) if rows else table
