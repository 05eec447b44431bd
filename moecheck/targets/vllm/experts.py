"""Any of vLLM's modular experts classes as a target."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError, Unsupported
from moecheck.core.formats.fp8 import FP8_FORMATS, UE8M0_FORMAT
from moecheck.core.formulas import UNGATED_ACTIVATIONS
from moecheck.core.layouts import grown, padded, unpadded
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget
from moecheck.harness.memory_estimate import usual_need
from moecheck.targets.vllm import activations, library, source_tree, ue8m0
from moecheck.targets.vllm.adapters import Adapters, is_recent
from moecheck.targets.vllm.library import MOE, QUANTIZATION, call_with_known, find, takes
from moecheck.targets.vllm.marlin_weights import MARLIN
from moecheck.targets.vllm.weights import DENSE, SWIZZLED, Weights, config_of, is_interleaved

MAX_EXPERTS = 992  # the alignment pads them to a multiple of 32, which must stay under 1,024
_WORKSPACE = "v1.worker.workspace"
_IN_USE: list[Any] = []  # the workspace manager that vLLM had, and those of the calls in progress
EVERYWHERE: dict[str, Mapping[str, Any]] = {
    "vLLM gives every rank an expert": {"empty_rank": True},
    "vLLM puts the router weight on the input only for top-1": {"weight_on_input": True, "top_k": {"min": 2}},
    "vLLM does not shard adapters fully under expert parallelism": {"sharded_adapters": True, "expert_map": True},
}
_BEFORE_0_35: dict[str, Mapping[str, Any]] = {
    "this vLLM refuses adapters under expert parallelism": {"expert_map": True, "slots": {"min": 1}},
    "this vLLM needs one A for gpt-oss's gate and up": {
        "activation": "swiglu_oai",
        "slots": {"min": 1},
        "shared_a": False,
    },
}
_WEIGHTS = {"dense": DENSE, "marlin": MARLIN, "triton_kernels": SWIZZLED}
_BLOCKS = ("fp8-block", UE8M0_FORMAT)
_FP8 = (*FP8_FORMATS, UE8M0_FORMAT)
_OF_WEIGHTS: dict[str, dict[str, Any]] = {
    "dense": {
        "weight_formats": ("plain", *FP8_FORMATS),
        "fp8_activations": True,
        "excludes": {
            "FP8 weights go with FP8 activations": {
                "weight_format": _FP8,
                "fp8_activations": False,
                "input_quantization": "none",
            },
            "FP8 goes with bfloat16": {"weight_format": _FP8, "dtype": ("float16", "float32")},
            "padding would move a rank's outputs between blocks of scales": {
                "weight_format": _BLOCKS,
                "sharded_adapters": True,
                "hidden": {"not_multiple_of": 128},
            },
            "interleaved rows share no block of scales": {
                "weight_format": _BLOCKS,
                "activation": "swiglu_oai",
                "other_parameters": False,
            },
        },
    },
    "marlin": {
        "weight_formats": ("mxfp4",),
        "dtypes": ("bfloat16",),
        "excludes": {
            "MXFP4 is packed for gated experts only": {"weight_format": "mxfp4", "activation": UNGATED_ACTIVATIONS}
        },
    },
    "triton_kernels": {"weight_formats": ("mxfp4",), "dtypes": ("bfloat16",)},
}


def vllm_target(
    experts: type,
    weights: str | Weights = "dense",
    precision: Precision | None = None,
    dual_stream: bool = False,
    *,
    runs_from_source: bool = False,
    **supports: Any,
) -> PreparedTarget:
    """`weights` is `dense`, `marlin`, `triton_kernels` or your own. `supports` overrides fields of `Supports`.

    Activations and adapters are declared as the class itself reports them. `dual_stream` does what
    VLLM_LORA_ENABLE_DUAL_STREAM=1 does. `runs_from_source` is for the classes that can be loaded without a GPU.
    """
    from_source = runs_from_source and not torch.cuda.is_available()
    if not from_source:
        library.start()
    if not isinstance(weights, Weights) and weights not in _WEIGHTS:
        raise InputError(f"weights must be a Weights, or one of {', '.join(_WEIGHTS)}; got {weights!r:.60}")
    recent, of_weights = is_recent(), _OF_WEIGHTS.get(str(weights), {})
    declared = Supports(
        activations=activations.reported(experts, follows_settings=supports.get("activation_parameters", False)),
        max_experts=MAX_EXPERTS,
        max_slots=None if hasattr(experts, "set_lora_context") else 0,
        indices=("int32", "int64"),
        weight_on_input=True,
        sharded_adapters=True,
        shared_a=True,
        shared_factors=recent,
    )
    excludes = EVERYWHERE | ({} if recent else _BEFORE_0_35) | of_weights.get("excludes", {})
    changes = of_weights | supports | {"excludes": excludes | dict(supports.get("excludes", {}))}
    layer = functools.partial(
        _Layer, experts, weights if isinstance(weights, Weights) else _WEIGHTS[weights], dual_stream
    )
    return PreparedTarget(
        layer,
        replace(declared, **changes),
        precision or Precision(tf32=True),
        memory=functools.partial(usual_need, copies=5),
        notes=library.notes() + (source_tree.STOOD_IN,) * from_source,
        devices=("cpu",) if from_source else ("cuda",),
        source=library.source() if from_source else getattr(sys.modules.get(experts.__module__), "__file__", None),
    )


def moe_config(p: Problem) -> Any:
    activation, settings = activations.translated(p.activation)
    return call_with_known(
        config_of("FusedMoEConfig"),
        num_experts=p.experts,
        num_logical_experts=p.experts,
        num_local_experts=p.local_experts,
        experts_per_token=p.top_k,
        hidden_dim=p.hidden,
        intermediate_size=p.intermediate,
        intermediate_size_per_partition=p.intermediate,
        activation=activation,
        is_act_and_mul=p.activation.gated,
        device=p.x.device,
        routing_method=config_of("RoutingMethodType").Renormalize,
        moe_parallel_config=config_of("FusedMoEParallelConfig").make_no_parallel(),
        in_dtype=p.x.dtype,
        has_bias=p.up.bias is not None,
        is_lora_enabled=bool(p.slots),
        **settings,
    )


def _activation_key(experts_class: type, p: Problem) -> dict[str, Any]:
    """Static INT8 is the one rule that vLLM tells a class beside its quant config."""
    rule = p.up.input_quantization
    if rule and rule.name == "int8-static" and takes(experts_class, "activation_key"):
        return {"activation_key": find("kInt8StaticTensorSym", f"{QUANTIZATION}.quant_utils")}
    return {}


class _Layer:
    @library.translating()
    @library.importable()
    def __init__(self, experts_class: type, weights: Weights, dual_stream: bool, p: Problem) -> None:
        if p.slots and not hasattr(experts_class, "set_lora_context"):
            raise Unsupported(f"{experts_class.__name__} takes no adapters")
        self._activation, _ = activations.translated(p.activation)
        self._multiples, self._rule = weights.multiples(p), p.up.input_quantization
        p = padded(p, *self._multiples)
        self._hidden = p.hidden
        self._w13, self._w2, quant_config = weights.pack(p)
        experts = experts_class(moe_config(p), quant_config, **_activation_key(experts_class, p))
        self._adapters = Adapters(p, is_interleaved(p), dual_stream) if p.slots and p.rank else None
        if self._adapters:
            experts.set_lora_context(self._adapters.context)
        around = find("MoEPrepareAndFinalizeNoDPEPModular", f"{MOE}.prepare_finalize.no_dp_ep")()
        self._kernel = find("FusedMoEKernel", f"{MOE}.modular_kernel")(around, experts)
        # Each layer has a workspace of its own, as each rank would.
        self._workspace = find("WorkspaceManager", _WORKSPACE)(p.x.device)
        self._workspaces = find("init_workspace_manager", _WORKSPACE).__globals__

    def set_adapters(self, p: Problem) -> None:
        if self._adapters:
            self._adapters.load(padded(p, *self._multiples))

    def __call__(self, p: Problem) -> Tensor:
        _, call, finish = self.bound(p)
        return finish(call())

    @library.translating()
    def bound(self, p: Problem) -> tuple[Tensor, Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """The padded `x`, vLLM's own work on it, and the step from its result to ours. A benchmark times the second."""
        x = grown(p.x, self._hidden)
        if self._adapters:
            self._adapters.before_call(p)

        @library.translating()
        def call() -> Tensor:
            with library.importable(), self._own_workspace(), ue8m0.following(self._rule):
                return self._kernel.apply(
                    *(x, self._w13, self._w2, p.topk_weights, p.topk_ids),
                    activation=self._activation,
                    global_num_experts=p.experts,
                    expert_map=p.expert_map,
                    apply_router_weight_on_input=p.weight_on_input,
                )

        return x, call, lambda output: unpadded(output, p)

    @contextlib.contextmanager
    def _own_workspace(self) -> Iterator[None]:
        """Left in vLLM's global, it would outlive the layer. Ranks take turns inside, and leave in any order."""
        _IN_USE.extend([self._workspace] if _IN_USE else [self._workspaces["_manager"], self._workspace])
        self._workspaces["_manager"] = self._workspace
        try:
            yield
        finally:
            _IN_USE.remove(self._workspace)
            self._workspaces["_manager"] = _IN_USE[-1] if len(_IN_USE) > 1 else _IN_USE.pop()
