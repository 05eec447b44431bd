"""Judging a backward pass. docs/gradients.md explains the method."""

from moecheck.oracle.gradients.expectation import assert_gradients, expect_gradients, judge_gradients

__all__ = ["assert_gradients", "expect_gradients", "judge_gradients"]
