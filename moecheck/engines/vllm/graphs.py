"""Calls inside CUDA graphs. A replay runs no Python, so a call's tensors are copied by the graph itself."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Taken:
    """Copies of one call's tensors, with any padding."""

    experts: Any  # vLLM's `RoutedExperts`
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    output: Any


_IN_GRAPHS: weakref.WeakKeyDictionary[Any, list[Taken]] = weakref.WeakKeyDictionary()


def taking(keep: Callable[[Taken], None]) -> contextlib.AbstractContextManager[Any]:
    """Inside, each call of any routed experts is handed to `keep`."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    forward = RoutedExperts.forward_modular

    def forward_modular(experts: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Any:
        given = [each.clone() for each in (x, topk_weights, topk_ids)]  # a kernel may work in place
        output = forward(experts, x, topk_weights, topk_ids, **shared)
        keep(Taken(experts, given[0], given[1], given[2], output.clone() if isinstance(output, Tensor) else output))
        return output

    return mock.patch.object(RoutedExperts, "forward_modular", forward_modular)


@contextlib.contextmanager
def recording_graphs() -> Iterator[None]:
    """Around the start of an engine. Its graphs then keep these copies, which costs their memory and a little time."""
    current: list[list[Taken]] = []
    begin = torch.cuda.CUDAGraph.capture_begin

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        current[:] = [_IN_GRAPHS.setdefault(graph, [])]
        begin(graph, *args, **kwargs)

    def keep(taken: Taken) -> None:
        if current and torch.cuda.is_current_stream_capturing():
            current[0].append(taken)

    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", capture_begin), taking(keep):
        yield


def after_each_replay(handle: Callable[[list[Taken] | None], None]) -> contextlib.AbstractContextManager[Any]:
    """`handle` gets the graph's calls, or None if it was not captured under `recording_graphs`."""
    original = torch.cuda.CUDAGraph.replay

    def replay(graph: Any) -> None:
        original(graph)
        handle(_IN_GRAPHS.get(graph))

    return mock.patch.object(torch.cuda.CUDAGraph, "replay", replay)
