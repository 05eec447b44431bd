"""CUDA graphs of a call."""

import warnings
from collections.abc import Callable

import torch


def waits_for_device(call: Callable[[], object]) -> bool:
    """Whether `call` reads a result back to the host, which a CUDA graph cannot hold."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def capture(call: Callable[[], object], warm_up: bool = False) -> torch.cuda.CUDAGraph:
    """A CUDA graph of `call`, which must have run once already so that it has nothing left to compile.

    `warm_up` runs it once more on the stream that is captured, for a kernel that keeps a workspace for each stream.
    """
    graph = torch.cuda.CUDAGraph()
    capturing = torch.cuda.graph(graph)
    if warm_up:
        torch.cuda.synchronize()
        with torch.cuda.stream(capturing.capture_stream):
            call()
    with capturing:
        call()
    return graph
