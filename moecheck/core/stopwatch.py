"""Timing one call."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from moecheck.core.graphs import capture, waits_for_device

FLUSH_BYTES = 2**29  # many times any L2, and long enough for the host to queue the next call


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
    """Its time, whether that was in a CUDA graph, and the last output. A call that waits for the device gets none."""
    outputs = [layer(problem)]

    def call() -> None:
        outputs[0] = layer(problem)

    if device.type != "cuda":
        return Timing.of(_on_the_host(call) for _ in range(15)), False, outputs[0]
    in_graph = graph and not waits_for_device(call)
    return time_call(capture(call).replay if in_graph else call), in_graph, outputs[0]


def _on_the_host(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
