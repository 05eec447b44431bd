"""SGLang's Triton experts without adapters, and what its paths for adapters share with them."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from moecheck.core.bare_call import BareCall
from moecheck.core.errors import Unsupported
from moecheck.core.formats.base import WHOLE_ROW
from moecheck.core.problem import Problem
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget
from moecheck.targets.sglang import calls, library
from moecheck.targets.sglang.arguments import arguments

_INTEGERS = ("int4", "int8")
# Each rule for the inputs, with the weights that it goes with. Its kernel for groups of INT8 truncates.
_WEIGHTS = {
    "none": ("plain", *_INTEGERS),
    "fp8-token": ("fp8-channel",),
    "fp8-static": ("fp8-channel",),
    "fp8-group": ("fp8-block",),
    "int8-token": ("int8",),
    "int8-group-truncated": ("int8",),
}
_FORMATS = tuple(dict.fromkeys(name for names in _WEIGHTS.values() for name in names))
_WEIGHT_ONLY = {"weight_format": _INTEGERS, "input_quantization": "none"}
ON_ANY_PATH: dict[str, dict[str, Any]] = {"SGLang gives every rank an expert": {"empty_rank": True}}
_EXCLUDES: dict[str, dict[str, Any]] = {
    **ON_ANY_PATH,
    **{
        f"input_quantization {rule} goes with {' or '.join(formats)} weights": {
            "input_quantization": rule,
            "weight_format": tuple(each for each in _FORMATS if each not in formats),
        }
        for rule, formats in _WEIGHTS.items()
    },
    "INT8 inputs by token go with weights by row": {"input_quantization": "int8-token", "group_size": {"min": 1}},
    "INT8 inputs in groups go with weights in groups of 128": {
        "input_quantization": "int8-group-truncated",
        "group_size": {"max": 127},
    },
    "INT8 inputs go with no zero points": {
        "input_quantization": ("int8-token", "int8-group-truncated"),
        "zero_points": True,
    },
    "integer weights with 16-bit inputs need groups": _WEIGHT_ONLY | {"group_size": WHOLE_ROW},
    "integer weights with 16-bit inputs take no biases": _WEIGHT_ONLY | {"bias": True},
    "interleaved rows share no block of scales": {
        "weight_format": "fp8-block",
        "activation": "swiglu_oai",
        "bias": True,
    },
    "SGLang weights the first matmul's result in place of its input, which differs with a bias": {
        "weight_on_input": True,
        "bias": True,
    },
    "SGLang weights the first matmul's result in place of its input, which differs with a static scale": {
        "weight_on_input": True,
        "input_quantization": "fp8-static",
    },
}
_UNGATED = ("silu_no_mul", "gelu_no_mul", "relu2_no_mul")
SUPPORTS = Supports(
    dtypes=("bfloat16", "float16"),
    weight_formats=_FORMATS,
    zero_points=True,
    input_quantizations=tuple(_WEIGHTS),
    activations=("silu", "gelu", "gelu_tanh", "swiglu_oai", "swiglu_step", "situ", *_UNGATED),
    weight_on_input=True,
    repeated_ids=True,
    max_slots=0,
    excludes=_EXCLUDES,
)


Path = Callable[[dict[str, Tensor], dict[str, Any]], Callable[[], Tensor]]  # one of `calls`


def _bare_call(path: Path, p: Problem, **settings: bool) -> BareCall:
    if p.slots and path is calls.fused_experts:
        raise Unsupported("this path takes no adapters")
    tensors, usual = arguments(p)
    return BareCall(
        function=calls.call_once,
        tensors=tensors,
        settings=usual | settings | {"path": path.__name__},
        helpers=(calls.runner_arguments, path),
        start=calls.start,
        stand_ins=library.importable,
    )


class _Layer:
    """It holds nothing: each call brings its weights and adapters."""

    binds_its_workspace = True  # so that a benchmark does not add up those of its batch sizes

    def __init__(self, path: Path, _: Problem, **settings: bool) -> None:
        self._path, self._settings = path, settings

    def set_adapters(self, p: Problem) -> None:
        pass

    def __call__(self, p: Problem) -> Tensor:
        with library.importable(), library.on_its_triton():
            return _bare_call(self._path, p, **self._settings)()

    def bound(self, p: Problem) -> tuple[Tensor, Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """For timing, with the weights joined and the batch prepared beforehand."""
        call = _bare_call(self._path, p, **self._settings, for_graph=p.x.is_cuda)
        with library.importable():
            timed = self._path(call.tensors, call.settings)
        return call.tensors["x"], library.importable()(library.on_its_triton()(timed)), lambda output: output


def target(path: Path, supports: Supports, *modules: str, **settings: Any) -> PreparedTarget:
    """`path` imports those `modules`."""
    declared = library.declared("srt.layers.moe.moe_runner.triton", *modules)
    declared["bare_call"] = functools.partial(_bare_call, path, **settings)
    return PreparedTarget(functools.partial(_Layer, path, **settings), supports, **declared)


TARGET = target(calls.fused_experts, SUPPORTS)
