"""The measure of the gradients' oracle: models of training kernels, right ones and ones with planted faults."""

from moecheck.fuzz.faults.gradients import held_out, planted
from moecheck.fuzz.faults.gradients.correct import CORRECT
from moecheck.fuzz.faults.gradients.trainer import FAULTS

__all__ = ["CORRECT", "FAULTS", "held_out", "planted"]
