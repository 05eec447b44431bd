"""Time each launch of a training step with candidate tiles, on a GPU. The winners go into optimized/tiling.py.

python benchmarks/tune_training.py
"""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from moecheck.core.backward import BackwardProblem
from moecheck.inputs.building import build
from moecheck.inputs.generate import backward_problem
from moecheck.optimized.tiling import Tile, Tiling
from moecheck.optimized.training import layer, stages
from moecheck.runs.bench_grid import GRIDS
from moecheck.system.stopwatch import time_call

# Gate and up, down, and the way back through either. They share one alignment, and so their blocks of pairs.
MATMULS = [
    (Tile(64, 64, 64, 4, 4), Tile(64, 128, 64), Tile(64, 128, 64)),
    (Tile(64, 128, 64, 4, 3), Tile(64, 256, 64, 8, 4), Tile(64, 256, 64, 4, 4)),
    (Tile(128, 128, 64, 8, 4), Tile(128, 128, 64), Tile(128, 256, 64, 8)),
    (Tile(128, 64, 64, 4, 3), Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 4)),
    (Tile(128, 128, 32, 8, 5), Tile(128, 128, 64, 8), Tile(128, 128, 64)),
    (Tile(128, 64, 32, 4, 5), Tile(128, 128, 32, 4, 5), Tile(128, 128, 64, 8)),
    (Tile(256, 64, 64, 8, 4), Tile(256, 128, 64, 8, 4), Tile(256, 128, 64, 8, 4)),
]
# The rank stands in for each 0.
SHRINKS = [
    Tile(64, 0, 64, 4, 4),
    Tile(64, 0, 128, 4, 4),
    Tile(128, 0, 64, 4, 4),
    Tile(64, 0, 256),
    Tile(16, 0, 128, 4, 4),
]
FACTORS = [Tile(64, 128, 0), Tile(32, 256, 0), Tile(64, 256, 0), Tile(128, 128, 0, 4, 2), Tile(64, 128, 0, 4, 5)]


def candidates(rank: int) -> Iterator[dict[str, list[Tile]]]:
    """The tile of each launch in a step, by its launcher."""
    for (gate_up, down, back), shrink, factor in zip(MATMULS, itertools.cycle(SHRINKS), itertools.cycle(FACTORS)):
        shrinks = [replace(shrink, outputs=rank)] * 2
        of_factors = {"factor_gradient": [replace(factor, depth=rank)] * 5}
        yield {
            "shrink": shrinks,
            "project": [gate_up, down],
            "shrink_back": shrinks,
            "project_back": [back] * 2,
        } | of_factors


def timed_step(b: BackwardProblem, tiles: dict[str, list[Tile]], times: dict[str, dict[Tile, float]]) -> None:
    launches: Counter[str] = Counter()

    def timed(name: str, launcher: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        launch, number = functools.partial(launcher, *args, **kwargs), launches[name]
        launches[name] += 1
        times[f"{name} {number}"][tiles[name][number]] = time_call(launch, 3).median
        return launch()

    tiling = Tiling(*tiles["project"], tiles["shrink"][0], b.layer.rank)
    launchers = {name: functools.partial(timed, name, getattr(layer, name)) for name in tiles}
    with (
        mock.patch.multiple(layer, choose_tiling=lambda *_: tiling, **launchers),
        mock.patch.object(layer, "backward_tile", return_value=tiles["project_back"][0]),
        mock.patch.object(stages, "factor_tile", return_value=tiles["factor_gradient"][0]),
        contextlib.suppress(OutOfResources),
    ):
        p = b.with_leaves(lambda leaf: leaf.detach().requires_grad_()).layer
        p = replace(p, gate=replace(p.gate, lora_a=p.up.lora_a))  # as under PEFT
        layer.TrainableLayer(p)(p).backward(b.grad_output)


def main() -> None:
    rows, adapters, sizes = GRIDS["backward"]
    for row, each in itertools.product(rows, adapters):
        whole = build(row.case(max(sizes), each, backward=True), torch.device("cuda"))
        for tokens in sizes:
            case, times = row.case(tokens, each, backward=True), defaultdict(dict)
            b = backward_problem(case, whole.select(slice(tokens)))
            for tiles in candidates(whole.rank):
                timed_step(b, tiles, times)
            print(case)
            for launch, by_tile in times.items():
                ranked = sorted(by_tile.items(), key=lambda pair: pair[1])
                print(
                    f"  {launch}:",
                    *(f"{us:.0f}µs {astuple(tile)}".replace(", ", ",") for tile, us in ranked),
                    flush=True,
                )


if __name__ == "__main__":
    main()
