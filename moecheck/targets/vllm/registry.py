"""Each value of vLLM's `--moe-backend` with each kind of checkpoint, as the target `vllm/SCHEME/BACKEND`.

What it takes is asked of the class that vLLM picks, so a new class needs no code here.
"""

import functools
import sys
import typing
from dataclasses import replace
from typing import Any

from moecheck.core.activation import Activation
from moecheck.core.case import Case
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.formats.fp8 import UE8M0_FORMAT
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.input_quantization import UNQUANTIZED
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget
from moecheck.harness.memory_estimate import usual_need
from moecheck.inputs.building import build
from moecheck.system.device import pick_device
from moecheck.targets.vllm import library
from moecheck.targets.vllm.activations import in_halves
from moecheck.targets.vllm.experts import EVERYWHERE, MAX_EXPERTS
from moecheck.targets.vllm.humming_tables import compile_only_what_runs
from moecheck.targets.vllm.marlin_weights import ONE_GLOBAL_SCALE
from moecheck.targets.vllm.schemes import SCHEMES, Scheme
from moecheck.targets.vllm.served import PRECISION, ServedLayer, bare_call, kernel_of, rules_of

_HIDDEN_MULTIPLE, _INTERMEDIATE_MULTIPLE = 128, 32  # as in served models, whose I tensor parallelism cuts


def back_ends() -> list[str]:
    _start()
    from vllm.config.kernel import InTreeMoEBackend

    return [name for name in typing.get_args(InTreeMoEBackend) if name != "auto"]


def target(scheme_name: str, back_end: str) -> PreparedTarget:
    """Raises `Unsupported`, with vLLM's own reason, if it will not build such a layer here."""
    if scheme_name not in SCHEMES or back_end not in back_ends():
        known = f"one of {', '.join(SCHEMES)}; and one of {', '.join(back_ends())}"
        raise InputError(f"the target is vllm/SCHEME/BACKEND, with {known}")
    if back_end == "humming":
        compile_only_what_runs()
    scheme = SCHEMES[scheme_name]
    layer = _probe(scheme, back_end).served.experts
    kind, rules = type(kernel_of(layer)), rules_of(layer)
    rule = rules[0].name if rules else UNQUANTIZED
    supports = Supports(
        dtypes=("bfloat16",) if scheme.container else ("bfloat16", "float16"),
        # With such inputs vLLM rounds the weights' scales to powers of two as well, which is no fault of a kernel.
        weight_formats=(UE8M0_FORMAT if rule == "fp8-group-ue8m0" else scheme.weight_format,),
        group_sizes=scheme.group_sizes,
        zero_points=scheme.zero_points,
        input_quantizations=(rule,),
        activations=tuple(name for name in ALL_ACTIVATIONS if _takes(kind, Activation(name))),
        activation_parameters=True,
        bias=False,
        expert_map=False,
        weight_on_input=True,
        hidden_multiple=_HIDDEN_MULTIPLE,
        intermediate_multiple=128 if scheme.weight_format == "fp8-block" else _INTERMEDIATE_MULTIPLE,
        max_experts=MAX_EXPERTS,
        max_slots=None if kind.supports_lora() else 0,
        excludes={**EVERYWHERE, **ONE_GLOBAL_SCALE},
    )
    return PreparedTarget(
        functools.partial(ServedLayer, scheme, back_end),
        supports,
        PRECISION,
        memory=functools.partial(usual_need, copies=5),
        notes=(kind.__name__, *library.notes()),
        devices=(pick_device().type,),
        source=library.source(),
        bare_call=functools.partial(bare_call, scheme, back_end),
    )


def _start() -> None:
    if "vllm.config" not in sys.modules:  # whoever has imported it has also set it up
        library.start()


def _probe(scheme: Scheme, back_end: str) -> ServedLayer:
    case = Case(1, 256, 256, 8, 2, weight_format=scheme.weight_format)
    if case.storage.has_groups:
        case = replace(case, group_size=scheme.group_sizes[-1])
    if scheme.container == "int-quantized":
        case = replace(case, input_quantization="int8-token")
    return ServedLayer(scheme, back_end, build(case, pick_device()))


def _takes(kind: Any, activation: Activation) -> bool:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    theirs = {each.value: each for each in MoEActivation}.get(in_halves(activation)[0])
    return bool(theirs and kind._supports_activation(theirs) and (activation.gated or kind._supports_no_act_and_mul()))


def __getattr__(name: str) -> PreparedTarget:
    scheme, slash, back_end = name.partition("/")
    if not slash:
        raise AttributeError(name)
    try:
        return _cached(scheme, back_end)
    except Unsupported as reason:
        raise InputError(f"vLLM cannot run {scheme} weights on {back_end} here: {reason}") from None


_cached = functools.cache(target)
