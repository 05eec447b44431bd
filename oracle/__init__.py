"""Verdicts on a layer's output or a single stage's. Nobody types a tolerance."""

from moecheck.oracle.aligning import judge_alignment
from moecheck.oracle.block import judge_block
from moecheck.oracle.expectation import Expectation, assert_correct, expect, judge
from moecheck.oracle.gradients import judge_gradients
from moecheck.oracle.masked import judge_masked
from moecheck.oracle.routing import judge_routing
from moecheck.oracle.stages import judge_activation, judge_combination, judge_lora, judge_projection
from moecheck.oracle.verdict import Verdict

__all__ = [
    "Expectation",
    "Verdict",
    "assert_correct",
    "expect",
    "judge",
    "judge_activation",
    "judge_alignment",
    "judge_block",
    "judge_combination",
    "judge_gradients",
    "judge_lora",
    "judge_masked",
    "judge_projection",
    "judge_routing",
]
