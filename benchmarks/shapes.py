"""Time candidate shapes of the CUDA experts on a Hopper GPU. The winners go into optimized/hopper/.

python benchmarks/shapes.py [TOKENS,TOKENS,… [PART OF A ROW'S NAME]]

The layers are the rows of `moecheck bench --grid`. Outputs are not judged here.
"""

import functools
import sys
from dataclasses import replace

from moecheck import build
from moecheck.optimized import MoELayer
from moecheck.optimized.hopper.compiling import NARROW, Shape, choose_shape
from moecheck.optimized.hopper.small_batch import THREADS, SmallBatch
from moecheck.runs.bench_grid import ROWS, Adapters
from moecheck.system.stopwatch import time_layer


def candidates(pairs: int, weights: str) -> dict[str, Shape | SmallBatch]:
    if pairs <= THREADS:
        small = SmallBatch()
        return {
            "narrow": NARROW,
            "small batch": small,
            "fewer warps a row": replace(small, least_steps=4),
            "two blocks": replace(small, blocks_per_sm=2),
        }
    wide = choose_shape(pairs, weights)
    return {"narrow": NARROW, "wide": wide, "no band": replace(wide, band=1), "80 pairs": replace(wide, widest=80)}


def main(tokens: str = "1,4,16,128,1024,8192", name: str = "") -> None:
    print("µs with no adapter / with six of rank 16")
    counts = list(map(int, tokens.split(",")))
    for row in (row for row in ROWS if name in str(row)):
        whole = build(row.case(max(counts), Adapters(6, 16)), "cuda")
        layer = MoELayer(whole, kernels="cuda")
        for count in counts:
            p = whole.select(slice(count))
            print(f"{row} T={count}", end="")
            for label, shape in candidates(p.topk_ids.numel(), p.up.format).items():
                call = functools.partial(layer, tiling=shape)
                base, adapted = (time_layer(call, each, p.x.device)[0] for each in (p.without_adapters(), p))
                print(f"  {label} {base.median:.1f}/{adapted.median:.1f}", end="")
            print()


if __name__ == "__main__":
    main(*sys.argv[1:])
