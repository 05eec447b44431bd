"""The launcher of kernels/align.cu."""

import ctypes
import functools

import torch

from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.core.errors import Unsupported
from moecheck.optimized import nvrtc
from moecheck.optimized.nvrtc import address
from moecheck.optimized.pairs_cuda import THREADS, IndexTypes, describe

# Bins fit in shared memory up to the 48 KiB that a block gets on any card, less the scan's own words.
MAX_SHARED_BINS = 12_000

Job = tuple[AlignProblem, Alignment]


class _Lists(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("sorted_ids", "block_experts", "padded_count")),
        *((name, ctypes.c_int) for name in ("block_size", "blocks")),
    )


def compile_align(arch: str, ids: torch.dtype, slots: torch.dtype, maps: torch.dtype, shared: bool) -> bytes:
    defines = IndexTypes(ids, slots, maps).defines() | {"BINS_IN_SHARED": str(int(shared))}
    return nvrtc.compile_file("align.cu", arch, defines)


def launch(p: AlignProblem, base: Job | None, lora: Job | None, two_streams: bool, shared: bool | None) -> None:
    """Fill the results of the jobs. `p` has the slots if there are any: the base list is ordered by them too."""
    slots = 0 if p.slot_enabled is None else len(p.slot_enabled)
    bins = p.experts * (slots + 1 if base else 1)
    if shared is None:
        shared = bins <= MAX_SHARED_BINS
    if shared and bins > MAX_SHARED_BINS:
        raise Unsupported(f"the shared-memory alignment holds {MAX_SHARED_BINS} bins; this needs {bins}")
    scratch = None if shared else p.topk_ids.new_empty(p.experts * (2 * slots + 1), dtype=torch.int32)
    pairs, types = describe(p.topk_ids, p.token_slot, p.slot_enabled, p.expert_map, p.experts)
    kernel = _kernel(p.topk_ids.device, *types, shared)

    def lists(first: int, count: int) -> None:
        arguments = (pairs, _lists(base), _lists(lora), ctypes.c_int(first), ctypes.c_void_p(address(scratch)))
        if count:
            kernel.launch(count, THREADS, 4 * bins * shared, arguments)

    if base and lora and two_streams:
        # Every buffer belongs to the main stream, which waits for the other before anything can be freed.
        main, side = torch.cuda.current_stream(), _side_stream(p.topk_ids.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            lists(1, slots)
        lists(0, 1)
        main.wait_stream(side)
    else:
        lists(0 if base else 1, bool(base) + (slots if lora else 0))


def _lists(job: Job | None) -> _Lists:
    return _Lists(*map(address, job[1]), job[0].block_size, job[0].max_blocks) if job else _Lists()


@functools.cache
def _kernel(
    device: torch.device, ids: torch.dtype, slots: torch.dtype, maps: torch.dtype, shared: bool
) -> nvrtc.Kernel:
    major, minor = torch.cuda.get_device_capability(device)
    return nvrtc.Kernel(compile_align(f"sm_{major}{minor}", ids, slots, maps, shared), "align")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
