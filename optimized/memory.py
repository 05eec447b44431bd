"""The most that the layer allocates for a case."""

import torch

from moecheck.core.case import Case
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.input_quantization import UNQUANTIZED
from moecheck.optimized.hopper.fragments import RANK_GROUP, packed_bytes
from moecheck.optimized.hopper.requirements import USUAL_FORMATS, row_multiple
from moecheck.optimized.packing import CHUNK_BYTES, MXFP4_DEPTH

_TABLE_BYTES = 6 * 3 * 2048  # NF4 has the most: three tables for each projection, the shared expert's too


def estimate(case: Case, cuda_formats: tuple[str, ...] = USUAL_FORMATS) -> int:
    """Packed weights with their packing, the adapters' buffers, and what passes between the launches."""
    H, I, item = case.hidden, case.intermediate // case.tp_size, case.item_bytes
    rank, shared = case.rank + -case.rank % RANK_GROUP, case.shared_intermediate // case.tp_size
    held = _held(case, len(case.owned_experts), I, case.slots, rank, cuda_formats)
    held += _held(case, 1, shared, 0, 0, cuda_formats)
    pairs = max((case.tokens, *case.calls)) * (case.top_k + bool(case.shared_intermediate))
    passing = pairs * ((H + I + 3 * rank) * item + 8 * (case.slots + 1))
    return held + passing + _scales_and_codes(case, pairs)


def _held(case: Case, E: int, I: int, slots: int, rank: int, cuda_formats: tuple[str, ...]) -> int:
    """The weights and adapters of E experts, with the temporaries of packing them."""
    H, family = case.hidden, case.storage.family
    weights = E * ((1 + case.gated) * I * (H + -H % MXFP4_DEPTH) + H * (I + -I % MXFP4_DEPTH)) * 17 // 32
    in_triton = (weights + min(5 * weights, 2**27)) * (family == "mxfp4")
    in_triton += (2 + case.gated) * slots * E * (H + I) * rank * case.item_bytes
    multiple = row_multiple(family)
    if (
        case.item_bytes != 2
        or family not in cuda_formats
        or H % multiple
        or I % multiple
        or not torch.cuda.is_available()
    ):
        return in_triton
    layout = "int4_zeros" if family == "int4" else family
    one, whole = (packed_bytes(n, H, I, case.gated, layout, slots, rank) for n in (1, E))
    copies = 3 if family in ("plain", "fp8") else 10  # of a chunk. Codes of 4 bits are spread to bytes and words
    return max(in_triton, whole + copies * min(whole, max(one, CHUNK_BYTES)))


def _scales_and_codes(case: Case, pairs: int) -> int:
    """Scales that are spread to a float32 for each row, the quantized inputs, and the tables of values."""
    H, I, shared = case.hidden, case.intermediate // case.tp_size, case.shared_intermediate // case.tp_size
    block = FP8_BLOCK if "block" in case.weight_format else max(H, I, shared)
    is_spread = case.storage.family in ("fp8", "fnuz", "nvfp4")
    spread = sum(
        4 * experts * ((1 + case.gated) * width * -(-H // block) + H * -(-width // block))
        for experts, width in ((len(case.owned_experts), I), (1, shared))
    )
    widest = max(H, I, shared)
    # One matmul's in the dtype of x, or both matmuls' in FP8. No rule has a group of under 16.
    codes = pairs * (widest * case.item_bytes + widest // 4 + 8)
    return spread * is_spread + codes * (case.fp8_activations or case.input_quantization != UNQUANTIZED) + _TABLE_BYTES
