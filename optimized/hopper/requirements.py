"""What the CUDA experts need of a problem."""

import torch

from moecheck.core.activation import Activation
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.problem import Problem, Projection
from moecheck.optimized import nvrtc
from moecheck.optimized.hopper import fragments
from moecheck.optimized.hopper.planning import MAX_BINS
from moecheck.optimized.limits import has_quantized_inputs

# Chosen without being asked for. INT4 rounds its weights here, which the layer's contract does not allow.
USUAL_FORMATS = ("plain", "mxfp4", "nvfp4", "fp8")
CURVES = ("silu", "gelu", "swiglu_oai", "relu2", "gelu_tanh")  # those of kernels/numbers.cuh
SCALINGS = ("float", "ceil")  # of FP8 inputs
ACTIVATIONS = "SiLU, GELU, its tanh form, ReLU², or swiglu_oai with a beta of 1"


def row_multiple(weight_format: str) -> int:
    """Tokens are copied 16 bytes at a time."""
    return 16 if weight_format == "fp8" else 8


def has_activation(f: Activation) -> bool:
    """Alpha and the limit are arguments of the kernel. Beta is not."""
    return f.curve in CURVES and (f.curve != "swiglu_oai" or f.beta == 1)


def refusal(p: Problem, slots: int) -> str | None:
    """Why these kernels cannot run `p`, if they cannot."""
    layouts = {fragments.layout_of(q) for q in p.projections.values()}
    multiple = row_multiple(p.up.format)
    needs = {
        "a Hopper GPU and the cuda-bindings package": _runs_on(p.x.device),
        ACTIVATIONS: has_activation(p.activation),
        f"inputs in FP8 by groups of {FP8_BLOCK} with FP8 weights in blocks, and else unquantized": (
            _has_fp8_groups(p) if "fp8" in layouts else not has_quantized_inputs(p)
        ),
        "16-bit activations": p.x.element_size() == 2,
        "weights that are all plain, FP8, MXFP4, NVFP4 or INT4": len(layouts) == 1
        and layouts <= {*fragments.STRIP_BYTES},
        f"INT4 scales in the dtype of x, for whole rows or multiples of {fragments.HALF}": all(
            _has_whole_halves(q, p.x.dtype) for q in p.projections.values() if q.format == "int4"
        ),
        "plain weights in the dtype of x": all(
            q.format != "plain" or q.weight.dtype == p.x.dtype for q in p.projections.values()
        ),
        f"H and I that are multiples of {multiple}": not (p.hidden % multiple or p.intermediate % multiple),
        "adapters that are not fully sharded": p.tp_group is None,
        f"at most {MAX_BINS} local experts times one more than the slots": p.local_experts * (slots + 1) <= MAX_BINS,
    }
    return next((f"the CUDA experts need {need}" for need, met in needs.items() if not met), None)


def _has_fp8_groups(p: Problem) -> bool:
    """Whether a step of 128 inputs has one scale for each token, and one for each side of a strip."""

    def suits(q: Projection) -> bool:
        rule, (_, N, K) = q.fp8_inputs if p.fp8_activations else q.input_quantization, q.shape
        if rule is None or q.scales is None or q.scales.shape[1] == N:
            return False
        has_groups = min(rule.group or K, K) == min(FP8_BLOCK, K)
        return has_groups and rule.codes == "fp8" and rule.scaling in SCALINGS

    return not (p.weight_on_input and has_quantized_inputs(p)) and all(map(suits, p.projections.values()))


def _has_whole_halves(q: Projection, dtype: torch.dtype) -> bool:
    assert q.scales is not None
    groups = q.scales.shape[2]
    return q.scales.dtype == dtype and (groups == 1 or q.shape[2] // groups % fragments.HALF == 0)


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and nvrtc.available() and torch.cuda.get_device_capability(device) == (9, 0)
