"""Each planted fault and correct kernel as a target: `--target moecheck.fuzz.faults.targets:clamp-dropped`."""

from moecheck.core.target import Target
from moecheck.fuzz.faults import CORRECT, FAULTS, gradients
from moecheck.fuzz.faults.catalog import as_target
from moecheck.fuzz.faults.full_model import Full, FullStepwise
from moecheck.fuzz.faults.in_triton import TritonLayer
from moecheck.fuzz.faults.quantizers import QUANTIZERS

_RIGHT = CORRECT | QUANTIZERS | {"full": Full, "full-stepwise": FullStepwise, "triton": TritonLayer}
_RIGHT |= gradients.CORRECT
_FAULTS = FAULTS | gradients.FAULTS


def __getattr__(name: str) -> Target:
    if name in _FAULTS:
        return _FAULTS[name].target
    if name in _RIGHT:
        return as_target(_RIGHT[name])
    raise AttributeError(name)
