"""Time candidate shapes of the CUDA experts on a Hopper GPU. The winners go into optimized/hopper/compiling.py.

python benchmarks/shapes.py [PRESET:TOKENS,TOKENS ...]
"""

import functools
import sys
from dataclasses import replace

import torch

from moecheck.inputs.generate import generate
from moecheck.inputs.presets import PRESETS
from moecheck.optimized import MoELayer
from moecheck.optimized.hopper.compiling import NARROW, WIDE
from moecheck.system.stopwatch import time_layer

GRID = [f"{name}:1,16,128,512,1024,8192" for name in ("gpt-oss-20b", "gpt-oss-120b", "qwen3-30b-a3b")]
CANDIDATES = {
    "narrow": NARROW,
    "three blocks": replace(NARROW, blocks_per_sm=3, team_registers=104),
    "64 pairs": replace(NARROW, widest=64),
    "wide": WIDE,
}


def main() -> None:
    print("µs with no adapter / with six of rank 64")
    for name, tokens in (argument.split(":") for argument in sys.argv[1:] or GRID):
        counts = list(map(int, tokens.split(",")))
        whole = generate(PRESETS[name].case(max(counts), ranks=(64,) * 6), "cuda")
        layer = MoELayer(whole, kernels="cuda")
        for count in counts:
            p = whole.select(slice(count))
            print(f"{name} T={count}", end="")
            for label, shape in CANDIDATES.items():
                call = functools.partial(layer, tiling=shape)
                base, adapted = (time_layer(call, each, p.x.device) for each in (p.without_adapters(), p))
                note = "" if torch.equal(adapted[2], layer(p)) else " OTHER BITS"
                print(f"  {label} {base[0].median:.0f}/{adapted[0].median:.0f}{note}", end="")
            print()


if __name__ == "__main__":
    main()
