"""Judging a backward pass. docs/gradients.md explains the method."""

from moecheck.oracle.gradients.expectation import expect_gradients, judge_gradients

__all__ = ["expect_gradients", "judge_gradients"]
