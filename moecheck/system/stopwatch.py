"""Timing one call."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from moecheck.core.alignment import AlignProblem
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.tensors import named_tensors
from moecheck.system.graphs import capture, waits_for_device

FLUSH_BYTES = 2**29  # many times any L2, and long enough for the host to queue the next call
_ZEROED_A_SECOND = 250e9  # bytes of freed memory, by the driver: half of what an H100 does


@dataclass(frozen=True)
class Timing:
    """Microseconds: the median, and the distance between the quartiles."""

    median: float
    spread: float

    @classmethod
    def of(cls, microseconds: Iterable[float]) -> "Timing":
        low, median, high = statistics.quantiles(microseconds)
        return cls(median, high - low)


def time_call(call: Callable[[], object], repeats: int = 15) -> Timing:
    """Time on the device, with L2 flushed before each call."""
    flush = torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats + 1)]
    for start, end in events:
        flush.max()  # reading, since written lines would have to be written back on the clock
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return Timing.of(1e3 * start.elapsed_time(end) for start, end in events[1:])


def time_layer(
    layer: Callable[[Any], Any], problem: Any, device: torch.device, graph: bool = True
) -> tuple[Timing, bool, Any]:
    """Its time, whether that was in a CUDA graph, and an output. A call that waits for the device gets no graph.

    Until the last call, which gives that output, an input of `problem` holds other values. So nothing that an
    earlier call left behind can pass for the last one's work.
    """
    outputs = [None]

    def call() -> None:
        outputs[0] = layer(problem)

    _toggle(problem)
    call()
    in_graph = device.type == "cuda" and graph and not waits_for_device(call)
    timed = _settled_graph(call).replay if in_graph else call
    timing = time_call(timed) if device.type == "cuda" else Timing.of(_on_the_host(timed) for _ in range(15))
    _toggle(problem)
    timed()
    return timing, in_graph, outputs[0]


def host_microseconds(call: Callable[[], object]) -> float:
    """The median time until an eager call returns, with the device idle before it."""
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        times.append(_on_the_host(call))
    return statistics.median(times)


def _settled_graph(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Capturing gives torch's cached memory back to the driver, which zeroes it beside whatever runs next."""
    reserved = torch.cuda.memory_reserved()
    graph = capture(call, warm_up=True)
    time.sleep(max(0, reserved - torch.cuda.memory_reserved()) / _ZEROED_A_SECOND)
    return graph


def _toggle(problem: Any) -> None:
    """Change the answer but not the work, in place. Done twice, it changes nothing."""
    values = (tensor for _, tensor in named_tensors(problem) if tensor.dtype in TORCH_DTYPES.values())
    if isinstance(problem, AlignProblem):
        problem.topk_ids.copy_(problem.topk_ids.flip(0, 1))
    elif (first := next(values, None)) is not None:
        first.neg_()


def _on_the_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
