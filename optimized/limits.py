"""The formats and activations that the kernels have. Any other is refused."""

from moecheck.core.activation import Activation
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem

FORMATS = ("plain", "mxfp4", "fp8", "int8", "int4", "nvfp4", "mxfp8", "nf4", "fnuz")  # as `Projection.format` has them
# Going back, a tile is scaled before it is multiplied. With FP8's float scales that would be an unusual rounding.
TRAINED_FORMATS = tuple(name for name in FORMATS if name not in ("fp8", "fnuz"))
CURVES = ("silu", "gelu", "swiglu_oai", "relu2", "gelu_tanh", "swiglu_clamped", "swiglu_step", "situ")


def require_activation(activation: Activation) -> None:
    if activation.curve not in CURVES:
        raise Unsupported(f"the kernels have no {activation.name}")


def require_formula(p: Problem) -> None:
    require_activation(p.activation)
    for q in p.projections.values():
        if q.format not in FORMATS:
            raise Unsupported(f"the kernels take no {q.format} weights")


def has_quantized_inputs(p: Problem) -> bool:
    """By a rule, that is. `fp8_activations` names none."""
    return p.up.input_quantization is not None or p.down.input_quantization is not None
