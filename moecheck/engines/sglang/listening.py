"""Listening to the routed experts of SGLang's `ModelRunner` or `LoRAManager`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.engines.calls import EngineCall, Listener, adapter_numbers, refuse
from moecheck.engines.sglang import holdings
from moecheck.engines.vllm.graphs import after_each_replay
from moecheck.inputs.capture import layer_of

_PRECISION = Precision({*USUAL_PLACES, "weight"}, fp8_span=2**17, fp8_group_span=128)
_UNSEEN_REPLAY = "a CUDA graph was replayed, and its calls could not be seen. Start SGLang with --disable-cuda-graph"


def is_sglang(engine: Any) -> bool:
    return type(engine).__module__.startswith("sglang.") and type(engine).__name__ in ("ModelRunner", "LoRAManager")


class _Batch:
    """Which adapter each token of the current step asked for. It is taken from the requests, not from any slot."""

    def __init__(self, manager: Any, adapters: Sequence[str]) -> None:
        self.manager, self._adapters = manager, adapters
        self._paths: list[str | None] | None = None

    def note(self, batch: Any) -> None:
        from sglang.srt.lora.utils import generate_sequence_lengths

        lengths = generate_sequence_lengths(batch, torch.device("cpu")).tolist()
        paths = [each and (self.manager.lora_refs[each].lora_path or each) for each in batch.lora_ids]
        self._paths = [path for path, length in zip(paths, lengths, strict=False) for _ in range(length)]

    def adapters(self, rows: int) -> list[int]:
        """The rows of a call that come after these are padding."""
        if self.manager is None:
            return [-1] * rows
        if self._paths is None:
            raise InputError("its batch was prepared before the watch began, so its requests are not known")
        return adapter_numbers(self._paths[:rows], self._adapters)

    def slots(self) -> tuple[str | None, ...]:
        return tuple(map(str, self.manager.memory_pool.buffer_id_to_uid)) if self.manager else ()


@contextlib.contextmanager
def listening(engine: Any, adapters: Sequence[str], listener: Listener) -> Iterator[None]:
    is_manager = hasattr(engine, "base_model")
    model, manager = (engine.base_model, engine) if is_manager else (engine.model, engine.lora_manager)
    layers, batch = moe_layers(model), _Batch(manager, adapters)
    inputs: dict[int, tuple[Tensor, Any]] = {}

    def before(layer: int, _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("hidden_states", "topk_output"), args, strict=False)) | kwargs
        inputs[layer] = given["hidden_states"].clone(), given["topk_output"]  # a kernel may work in place

    def after(layer: int, module: Any, _args: tuple[Any, ...], output: Any) -> None:
        x, routing = inputs.pop(layer)
        if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            listener(layer, functools.partial(_call, layer, module, x, routing, output, batch))

    def on_replay(_calls: object) -> None:
        for layer in layers:
            listener(layer, functools.partial(refuse, _UNSEEN_REPLAY))

    with contextlib.ExitStack() as hooks:
        if manager:
            prepare = manager.prepare_lora_batch

            def prepare_lora_batch(forward_batch: Any) -> None:
                batch.note(forward_batch)
                prepare(forward_batch)

            hooks.enter_context(mock.patch.object(manager, "prepare_lora_batch", prepare_lora_batch))
        for layer, module in layers.items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(before, layer), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(after, layer)))
        hooks.enter_context(after_each_replay(on_replay))
        yield


def moe_layers(model: Any) -> dict[int, Any]:
    """Each layer's `FusedMoE`, or its wrapper where it has adapters."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    found: dict[int, Any] = {}
    for name, module in model.named_modules():  # a wrapper comes before what it wraps
        experts = holdings.unwrapped(module)
        if isinstance(experts, FusedMoE) and not experts.is_shared_fused_moe and (layer := layer_of(name)) is not None:
            if experts.moe_tp_size * experts.moe_ep_size > 1:
                raise InputError("SGLang can be watched on one rank only: leave out its parallel sizes")
            found.setdefault(layer, module)
    if not found:
        raise InputError(f"{type(model).__name__} has none of SGLang's routed experts")
    return found


def _call(layer: int, module: Any, x: Tensor, routing: Any, output: Any, batch: _Batch) -> EngineCall:
    experts, runner = holdings.unwrapped(module), holdings.runner_of(module)
    config = experts.moe_runner_config
    if not hasattr(routing, "topk_ids"):
        raise InputError("its kernel routes by itself, and shows no routing")
    if not isinstance(output, Tensor) or config.no_combine:
        raise InputError("its kernel leaves the sum over experts to a later one")
    if config.num_fused_shared_experts:
        raise InputError("a shared expert is among the routed ones. Start SGLang with --disable-shared-experts-fusion")
    factor = 1 if experts.should_fuse_routed_scaling_factor_in_topk else config.routed_scaling_factor or 1
    if factor != 1 and runner not in holdings.TRITON_RUNNERS:
        raise InputError(f"it is not known whether the {runner} runner or its model applies the routed scaling factor")
    adapters = torch.tensor(batch.adapters(len(x)), device=x.device)
    T = len(adapters)
    return EngineCall(
        layer=layer,
        back_end=f"SGLang's {runner} runner",
        precision=_PRECISION,
        x=x[:T],
        topk_ids=routing.topk_ids[:T].long(),
        topk_weights=routing.topk_weights[:T].float() * factor,
        adapters=adapters,
        output=output[:T],
        held=functools.partial(holdings.held_by, module),
        weight_on_input=config.apply_router_weight_on_input,
        input_rules=holdings.rules_of(module),
        slots=batch.slots(),
    )
