"""The measure of the oracle: kernels with planted faults, correct ones that round differently, and rival rules."""

from moecheck.fuzz.faults import held_out, in_formats, in_full_model, in_loader, in_model, in_triton, unseen
from moecheck.fuzz.faults.catalog import FAULTS, Fault
from moecheck.fuzz.faults.correct import CORRECT

__all__ = [
    "CORRECT",
    "FAULTS",
    "Fault",
    "held_out",
    "in_formats",
    "in_full_model",
    "in_loader",
    "in_model",
    "in_triton",
    "unseen",
]
