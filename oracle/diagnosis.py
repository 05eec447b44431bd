"""A failure in a sentence."""

from torch import Tensor

from moecheck.core.problem import Problem
from moecheck.oracle.verdict import Verdict, name_indices


def describe(p: Problem, output: Tensor, z: Tensor, verdict: Verdict, subject: str) -> str:
    return f"Tokens {name_indices(verdict.tokens)} are wrong ({verdict.budget_used:.3g}× the rounding budget)."
