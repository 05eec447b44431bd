"""Listening to the routed experts of vLLM's `LLM`, whose engine must run in this process."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.engines.calls import EngineCall, Listener, adapter_numbers, refuse
from moecheck.engines.vllm import graphs, holdings
from moecheck.inputs.capture import layer_of
from moecheck.targets.vllm.served import PRECISION, kernel_of, rules_of

_UNSEEN_REPLAY = (
    "a CUDA graph was replayed, and its calls could not be seen. Start the engine with enforce_eager=True, or inside "
    "moecheck.recording_graphs()"
)


class _Batch:
    """Which adapter each token of the current step asked for. It is taken from the requests, not from any slot."""

    def __init__(self, adapters: Sequence[str]) -> None:
        self._adapters = adapters
        self._paths: list[str | None] | None = None

    def note(self, requests: set[Any], mapping: Any) -> None:
        if mapping is not None and mapping.type.name == "LANGUAGE":
            by_id = {each.lora_int_id: each.lora_path for each in requests}
            self._paths = [by_id.get(each) for each in mapping.index_mapping]

    def adapters(self, rows: int) -> list[int]:
        """The rows of a call that come after these are padding."""
        return [-1] * rows if self._paths is None else adapter_numbers(self._paths[:rows], self._adapters)


@contextlib.contextmanager
def listening(llm: Any, adapters: Sequence[str], listener: Listener) -> Iterator[None]:
    runner, batch = _model_runner(llm), _Batch(adapters)
    model, manager = runner.get_model(), getattr(runner, "lora_manager", None)
    layers = _layers(model)

    def on_call(taken: graphs.Taken, how: str = "") -> None:
        if taken.experts in layers and not (taken.x.is_cuda and torch.cuda.is_current_stream_capturing()):
            layer = layers[taken.experts]
            slots = tuple(model.lora_manager.lora_index_to_id) if manager else ()
            listener(layer, functools.partial(_call, layer, taken, batch, slots, how))

    def on_replay(calls: list[graphs.Taken] | None) -> None:
        for layer in layers.values() if calls is None else ():
            listener(layer, functools.partial(refuse, _UNSEEN_REPLAY))
        for taken in calls or ():
            on_call(taken, ", replayed from a CUDA graph")

    with contextlib.ExitStack() as hooks:
        if manager:
            activate = manager.set_active_adapters

            def set_active_adapters(requests: set[Any], mapping: Any) -> None:
                batch.note(requests, mapping)
                activate(requests, mapping)

            hooks.enter_context(mock.patch.object(manager, "set_active_adapters", set_active_adapters))
        hooks.enter_context(graphs.taking(on_call))
        hooks.enter_context(graphs.after_each_replay(on_replay))
        for experts, layer in layers.items():
            if experts.quant_method.is_monolithic:
                listener(layer, functools.partial(refuse, "its kernel routes by itself, and shows no routing"))
        yield


def _model_runner(llm: Any) -> Any:
    parallel = llm.llm_engine.vllm_config.parallel_config
    if parallel.world_size * parallel.data_parallel_size > 1:
        raise InputError("vLLM can be watched on one rank only: leave out its parallel sizes")
    if not hasattr(llm.llm_engine, "model_executor"):
        raise InputError("vLLM's engine runs in another process: set VLLM_ENABLE_V1_MULTIPROCESSING=0 before it starts")
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def _layers(model: Any) -> dict[Any, int]:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    found = ((layer_of(name), each) for name, each in model.named_modules() if isinstance(each, RoutedExperts))
    if layers := {experts: layer for layer, experts in found if layer is not None}:
        return layers
    raise InputError(f"{type(model).__name__} has none of vLLM's routed experts")


def _call(layer: int, taken: graphs.Taken, batch: _Batch, slots: tuple[int | None, ...], how: str) -> EngineCall:
    experts, config = taken.experts, taken.experts.moe_config
    if not isinstance(taken.output, Tensor):
        raise InputError("its kernel leaves the sum over experts to a later one")
    if config.moe_parallel_config.enable_eplb:
        raise InputError("with load balancing, the engine's expert ids are not the checkpoint's")
    adapters = torch.tensor(batch.adapters(len(taken.x)), device=taken.x.device)
    # Padding comes last, and its router may have given it no experts.
    T = min(len(adapters), int((taken.topk_ids.long() >= 0).any(1).sum()))
    H = config.hidden_dim_unpadded or config.hidden_dim
    return EngineCall(
        layer=layer,
        back_end=f"vLLM's {type(kernel_of(experts)).__name__}{how}",
        precision=PRECISION,
        x=taken.x[:T, :H],
        topk_ids=taken.topk_ids[:T].long(),
        topk_weights=taken.topk_weights[:T],
        adapters=adapters[:T],
        output=taken.output[:T, :H],
        held=functools.partial(holdings.held_by, experts) if holdings.can_be_read(experts) else None,
        weight_on_input=experts.apply_router_weight_on_input,
        input_rules=rules_of(experts),
        slots=slots,
    )
