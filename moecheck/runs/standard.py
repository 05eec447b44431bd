"""The cases of `moecheck check`: small enough for the interpreter, and each there for a reason."""

from dataclasses import replace

from moecheck.core.case import DEFAULTS, FORWARD_ONLY, PROJECTIONS, Case, unused_fields
from moecheck.core.case_parts import Split
from moecheck.core.conditions import fact
from moecheck.core.router import DEFAULT_ROUTERS

# Positional fields: tokens, hidden, intermediate, experts, top_k.
STANDARD_CASES = (
    # The plainest layer, then decoding with one adapter.
    Case(16, 128, 128, 8, 2, relations=True),
    Case(1, 256, 128, 8, 4, ranks=(16,), relations=True),
    # Every slot beside base tokens, with mixed ranks and a disabled slot.
    Case(33, 128, 192, 4, 2, ranks=(8, 16, 1, 32), disabled=(1,), routing="skewed", relations=True),
    # gpt-oss in small: MXFP4 with a K that is no multiple of 128, biases and the clamp.
    Case(19, 160, 288, 6, 4, weight_format="mxfp4", activation="swiglu_oai", bias=True, ranks=(4, 64)),
    Case(17, 96, 64, 4, 2, "float16", "mxfp4", "swiglu_oai", bias=True, ranks=(16, 16), relations=True),
    Case(9, 64, 96, 4, 2, "float32", "mxfp4", bias=True, ranks=(8,)),
    # The finer dtypes show small errors; prime sizes leave a tail in every tile.
    Case(23, 131, 67, 5, 3, "float16", activation="gelu", bias=True, ranks=(3, 17)),
    Case(13, 61, 139, 7, 3, "float32", activation="swiglu_oai", bias=True, ranks=(5, 2, 33)),
    Case(24, 128, 64, 4, 2, "float16", ranks=(32,), assignment="single"),
    # Many blocks an expert, and the tile sizes that large batches get.
    Case(300, 64, 64, 3, 2, ranks=(16, 8), routing="skewed"),
    Case(130, 128, 96, 8, 2, weight_format="mxfp4", ranks=(16,) * 3),
    # Many nearly empty groups; all 32 slots; the largest rank.
    Case(11, 32, 32, 300, 4, ranks=(4, 4)),
    Case(35, 32, 48, 2, 1, ranks=tuple(range(1, 33)), disabled=(7, 30)),
    Case(6, 64, 64, 3, 3, activation="gelu", ranks=(256, 100)),
    # A long sum, and outlier channels.
    Case(5, 2048, 64, 2, 1, ranks=(8,)),
    Case(64, 512, 512, 4, 2, ranks=(16,), assignment="single"),
    Case(20, 256, 64, 12, 8, ranks=(8, 8), values="outliers", routing="skewed"),
    # Parts of a parallel layer: a later rank's experts, scattered ones, none; a slice of I.
    Case(21, 64, 64, 8, 2, bias=True, ranks=(8, 4), local_experts=(4, 5, 6, 7), relations=True),
    Case(14, 64, 32, 9, 3, weight_format="mxfp4", ranks=(16,), local_experts=(7, 1, 4)),
    Case(3, 32, 32, 4, 2, local_experts=()),
    Case(10, 64, 128, 4, 2, bias=True, ranks=(8,), tp_size=2, tp_rank=1),
    # The edges of float16, and float32 where a long sum is all that rounds.
    Case(12, 64, 64, 4, 2, "float16", ranks=(8,), values="faint"),
    Case(8, 1024, 32, 2, 2, "float32", activation="gelu", ranks=(4,)),
    # For targets that opt in: other index layouts, FP8, and an exact probe that visits every input channel.
    Case(15, 64, 32, 6, 3, ranks=(4, 4, 4), indices="int64"),
    Case(15, 64, 32, 6, 3, ranks=(4, 4), indices="strided"),
    Case(9, 300, 260, 3, 2, weight_format="fp8-block", bias=True, ranks=(8,)),
    Case(9, 80, 48, 3, 2, "float16", "fp8-channel", bias=True, ranks=(8,)),
    Case(12, 272, 144, 3, 2, weight_format="fp8-block", ranks=(8,), fp8_activations=True),
    Case(272, 272, 144, 2, 2, weight_format="fp8-block", values="exact", fp8_activations=True),
    Case(80, 80, 48, 4, 3, weight_format="fp8-tensor", values="exact", fp8_activations=True),
    # More opt-ins: the formula's variants, −1 experts behind a map, a strided x, and fully sharded adapters.
    Case(7, 64, 32, 4, 2, ranks=(4,), weight_on_input=True),
    Case(7, 64, 32, 4, 2, activation="relu2_no_mul", ranks=(4,), shared_intermediate=48),
    Case(7, 64, 32, 4, 2, negative_ids=True, strided_x=True, local_experts=(2, 3)),
    Case(4, 32, 64, 2, 1, bias=True, ranks=(2,), split=Split(tp=2, sharded_adapters=True)),
    Case(4, 32, 64, 2, 1, ranks=(8,), split=Split(tp=2, sharded_adapters=True)),
    # All the ranks of a round-robin placement, and their sum; more calls on one layer, as long and longer.
    Case(6, 64, 32, 4, 2, ranks=(4,), split=Split(ep=2, owners=(0, 1, 0, 1))),
    Case(3, 64, 32, 4, 2, ranks=(4,), calls=(3, 9)),
    # Factors that gate and up share, or all experts; a batch for which no adapter is needed.
    Case(7, 64, 32, 4, 2, ranks=(4, 8), shared_a=True, shared_factors=True),
    Case(3, 32, 32, 8, 1, ranks=(4, 4, 4), assignment="base"),
    # No tokens.
    Case(0, 64, 64, 4, 2, ranks=(8,)),
)
# Routing and alignment are cheap, so they also get the batches and expert counts at which kernels change path.
_LARGE_ROUTINGS = (
    Case(1031, 1, 1, 128, 4, ranks=(1,) * 6, disabled=(2,)),
    Case(70, 1, 1, 512, 6, ranks=(1, 1), routing="sparse", assignment="last"),
    Case(257, 1, 1, 64, 8, routing="hot", values="constant"),
)
# Batches that shrink and grow again leave an earlier call's rows in a workspace, where later ones are valid.
_SHRINKING_CALLS = (Case(40, 64, 32, 8, 2, calls=(19, 5, 33)), Case(24, 32, 32, 3, 2, ranks=(4,), calls=(11, 5, 2)))

_BACKWARD_CASES = (
    # Square weights, in which a transposed one has the right shape: gate and up together, and then each.
    Case(20, 64, 32, 4, 2, ranks=(32,)),
    Case(20, 48, 48, 4, 2, "float16", ranks=(48, 8)),
    # A weight's gradient sums over an expert's tokens: many tiles of them beside experts with none.
    Case(271, 32, 32, 6, 2, "float16", ranks=(8,), assignment="single", routing="sparse"),
    # The gradient that a transpose sends back is not contiguous.
    Case(9, 64, 32, 4, 2, ranks=(4,), backward=True, strided_gradient=True),
    # A second call of the same size before the first one's backward pass, and further passes; tensor parallelism.
    Case(9, 64, 32, 4, 2, ranks=(4,), calls=(9,)),
    Case(9, 32, 64, 4, 2, bias=True, ranks=(4,), split=Split(tp=2)),
)


def standard_cases(stage: str, backward: bool = False) -> tuple[Case, ...]:
    """Cases of the whole layer, from which `at_stage` makes those of a stage."""
    if backward:
        forward_only = {name: DEFAULTS[name] for name in FORWARD_ONLY}
        kept = (case for case in STANDARD_CASES if case.values != "exact" and not fact(case, "sharded_adapters"))
        return (*(replace(case, **forward_only) for case in kept), *_BACKWARD_CASES)
    if stage in ("block", "masked"):
        return STANDARD_CASES + _SHRINKING_CALLS
    return STANDARD_CASES + _LARGE_ROUTINGS * (stage in ("route", "align"))


def at_stage(case: Case, stage: str) -> list[Case]:
    """What a case of the whole layer becomes. A stage's own settings go round with the number of tokens."""
    if stage == "layer":
        return [case]
    if case.values == "exact" or (stage == "lora" and not case.ranks):
        return []
    router = DEFAULT_ROUTERS[case.tokens % len(DEFAULT_ROUTERS)]
    block_size = (16, 64, 32, 128, 8)[case.tokens % 5]
    projections = PROJECTIONS if "projection" not in unused_fields(stage) else PROJECTIONS[:1]
    return [case.at_stage(stage, router=router, block_size=block_size, projection=name) for name in projections]
