"""Verdicts on a layer's output, an alignment or a routing. Nobody types a tolerance."""

from moecheck.oracle.aligning import judge_alignment
from moecheck.oracle.layer import Expectation, assert_correct, expect, judge
from moecheck.oracle.routing import judge_routing
from moecheck.oracle.verdict import Verdict

__all__ = ["Expectation", "Verdict", "assert_correct", "expect", "judge", "judge_alignment", "judge_routing"]
