"""Time candidate tiles for each stage of the Triton kernels on a GPU. The winners go into optimized/tiling.py.

python benchmarks/tune.py [PRESET:TOKENS,TOKENS ...]
"""

import contextlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from moecheck.core.alignment import AlignProblem
from moecheck.core.case import Case
from moecheck.inputs.generate import generate
from moecheck.inputs.presets import PRESETS
from moecheck.optimized import AlignOptions, align_both, stages
from moecheck.optimized.tiling import Tile
from moecheck.optimized.triton_experts import TritonExperts
from moecheck.system.stopwatch import time_call

GRID = ["gpt-oss-20b:1,16,128,256,1024,8192", "qwen3-30b-a3b:1,16,128,512,1024,8192"]
RANKS = (64,) * 6
SHAPES = {  # outputs, warps
    "gate_up": ((64, 4), (128, 8), (128, 4)),
    "down": ((64, 4), (128, 4), (128, 8), (256, 8)),
}


def candidates(case: Case) -> Iterator[tuple[str, Tile]]:
    load = case.tokens * case.top_k / case.experts
    for pairs in (16, 32, 64, 128):
        if min(load / 3, 64) < pairs <= max(4 * load, 16):
            yield from matmul_tiles(case, pairs)
    for pairs in (16, 64) if load > 100 else (16,):
        for ranks, depth in ((16, 256), (32, 128), (32, 256), (64, 64), (64, 128), (128, 64)):
            yield "shrink", Tile(pairs, ranks, depth, 4, 4)


def matmul_tiles(case: Case, pairs: int) -> Iterator[tuple[str, Tile]]:
    depth = 128 if case.weight_format == "mxfp4" or pairs <= 32 else 64
    for stage, shapes in SHAPES.items():
        for (outputs, warps), pipeline in itertools.product(shapes, (3, 4) if pairs > 16 else (3, 5)):
            accumulators = outputs * pairs * (2 if stage == "gate_up" else 1) // (32 * warps)
            if accumulators <= 128:
                yield stage, Tile(pairs, outputs, depth, warps, pipeline)


def launcher(case: Case) -> Callable[[str, Tile], Callable[[], object]]:
    """Gives a function that makes one stage's launch with a given tile."""
    p = generate(case, "cuda")
    kernels = TritonExperts(p, p.slots, p.rank, AlignOptions())
    hidden = torch.randn(p.tokens * p.top_k, p.intermediate, dtype=p.x.dtype, device="cuda")
    low = torch.randn(p.tokens * p.top_k, 2 * p.rank, dtype=p.x.dtype, device="cuda")

    def launch(stage: str, tile: Tile) -> Callable[[], object]:
        pairs = AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, p.experts, tile.pairs)
        by_expert, by_slot = align_both(pairs, tile.pairs)
        if stage == "shrink":
            inputs = list(zip((p.x, hidden), (kernels._adapters._input_a, kernels._adapters._down_a), strict=True))
            return lambda: [stages.shrink(v, p.topk_ids.numel(), a, by_slot, tile) for v, a in inputs]
        gate, up, down = kernels._matrices.values()
        v, matrices = (p.x, (gate, up)) if stage == "gate_up" else (hidden, (down, None))
        return partial(stages.project, p, v, matrices, by_expert, low, tile, p.rank)

    return launch


def compile_one(job: tuple[Case, str, Tile]) -> None:
    case, stage, tile = job
    with contextlib.suppress(OutOfResources):
        launcher(case)(stage, tile)()


def main() -> None:
    cells = [argument.split(":") for argument in sys.argv[1:] or GRID]
    cases = [PRESETS[name].case(int(T), ranks=RANKS) for name, tokens in cells for T in tokens.split(",")]
    jobs = {(replace(case, tokens=1, experts=8), *each) for case in cases for each in candidates(case)}
    with multiprocessing.get_context("spawn").Pool(min(16, os.cpu_count())) as pool:
        pool.map(compile_one, jobs, chunksize=1)
    for case in cases:
        launch, times = launcher(case), {}
        for stage, tile in candidates(case):
            try:
                median = time_call(launch(stage, tile), 7).median
            except OutOfResources:
                continue
            times.setdefault((stage, tile.pairs), []).append((round(median), astuple(tile)[1:]))
        print(case)
        for (stage, pairs), results in sorted(times.items()):
            print(f"  {stage} {pairs}:", *(f"{us}µs {tile}".replace(", ", ",") for us, tile in sorted(results)[:4]))


if __name__ == "__main__":
    main()
