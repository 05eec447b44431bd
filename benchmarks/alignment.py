"""Time the base and LoRA alignments together, as one launch and on two streams, in a CUDA graph.

python benchmarks/alignment.py
"""

from functools import partial

import torch

from moecheck import AlignProblem, Case, build, judge_alignment
from moecheck.core.graphs import capture
from moecheck.optimized import AlignOptions, align_both
from moecheck.runs.timing import time_call

WAYS = {
    "one launch": AlignOptions(),
    "two streams": AlignOptions(two_streams=True),
    "global bins": AlignOptions("global"),
}


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; k = 4, 6 slots, block 16; microseconds, median of 51")
    for experts in (32, 1024):
        for tokens in (16, 1024, 8192):
            p = build(Case(tokens, 1, 1, experts, 4, ranks=(1,) * 6), "cuda")
            pairs = AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, experts, 16)
            times = []
            for name, options in WAYS.items():
                call = partial(align_both, pairs, 16, options)
                assert judge_alignment(pairs, call()[1])
                times.append(f"{name} {time_call(capture(call).replay, 51).median:6.1f}")
            print(f"E={experts:<5}T={tokens:<5}", *times, sep="  ")


if __name__ == "__main__":
    main()
