"""The formats and activations that the kernels have. Any other is refused."""

from moecheck.core.activation import Activation
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem

FORMATS = ("plain", "mxfp4", "fp8", "int8")  # as `Projection.format` names them
CURVES = ("silu", "gelu", "swiglu_oai", "relu2", "gelu_tanh")


def require_activation(activation: Activation) -> None:
    if activation.curve not in CURVES:
        raise Unsupported(f"the kernels have no {activation.name}")


def require_formula(p: Problem) -> None:
    require_activation(p.activation)
    for q in p.projections.values():
        if q.format not in FORMATS:
            raise Unsupported(f"the kernels take no {q.format} weights")
    if any(q.input_quantization for q in p.projections.values()):
        raise Unsupported("the kernels quantize their inputs only as fp8_activations says")
