"""FlashInfer's `bgmv_moe_shrink` and `bgmv_moe_expand`, as the LoRA stage. It builds them with nvcc at first use."""

import importlib.metadata
import importlib.util

import torch
from torch import Tensor
from torch.nn.functional import pad

from moecheck import reference
from moecheck.core.errors import InputError
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.precision import Precision
from moecheck.core.stages import LoraProblem
from moecheck.core.supports import Supports
from moecheck.core.target import FunctionTarget

# The sizes that 0.7.8 instantiates, in csrc/bgmv_moe/moe_bgmv_config.h.
_RANKS = (8, 16, 32, 64)
_WIDTHS = (
    *(384, 736, 768, 1024, 1344, 1472, 1536, 1856, 2048, 2112, 2688, 2816, 2880, 2944, 3072, 4096, 5120, 5888),
    *(7168, 8192, 10240, 14336, 16384, 28672),
)

if not importlib.util.find_spec("flashinfer"):
    raise InputError("FlashInfer was not found: `pip install flashinfer-python`")
_bgmv = importlib.import_module("flashinfer.fused_moe.bgmv_moe")
if not torch.cuda.is_available() or not _bgmv.has_bgmv_moe():
    raise InputError("FlashInfer's LoRA kernels need a GPU of sm_90 or later, and nvcc to build them")


def lora(p: LoraProblem) -> Tensor:
    (T, k), R, outputs = p.topk_ids.shape, p.lora_a[0].shape[2], p.lora_b[0].shape[2]
    rank, slices = next((size for size in _RANKS if size >= R), R), len(p.lora_a)
    lora_a = [pad(a, (0, 0, 0, rank - R)) for a in p.lora_a]
    lora_b = [pad(b, (0, rank - R)) for b in p.lora_b]
    experts = reference.local_ids(p.topk_ids, p.expert_map).flatten().long()
    slots = reference.token_slots(p.token_slot, p.slot_enabled).long()
    pairs = torch.arange(T * k, device=p.v.device)
    tokens = torch.where(experts >= 0, pairs // k, -1)  # the kernels pass over a pair with no token

    shrunk, (table, stride) = p.v.new_zeros(slices, T * k, rank), _pointers(lora_a)
    rows = p.v.flatten(0, -2).contiguous()
    _bgmv.bgmv_moe_shrink(shrunk, rows, table, tokens, experts, slots, stride, per_pair_input=p.v.ndim == 3)

    is_weighted = p.topk_weights is not None
    weights = torch.ones_like(pairs, dtype=torch.float32) if p.topk_weights is None else p.topk_weights.flatten()
    if is_weighted:  # that kernel also sums over each token's pairs, so each pair is given as a token
        tokens, slots = torch.where(experts >= 0, pairs, -1), slots.repeat_interleave(k)
    out, (table, stride) = weights.new_zeros(T * k, slices * outputs), _pointers(lora_b)
    starts, sizes = outputs * torch.arange(slices, device=out.device), [outputs] * slices
    _bgmv.bgmv_moe_expand(
        out, shrunk, table, tokens, experts, weights, slots, starts, sizes, stride, finalize=is_weighted
    )
    return out.unflatten(0, (T, k)).to(p.v.dtype)


def _pointers(factors: list[Tensor]) -> tuple[Tensor, int]:
    """Where each slice's and expert's factor of the first slot lies, and the distance to the next slot's."""
    E = factors[0].shape[1]
    table = factors[0].new_empty(len(factors), E, dtype=torch.int64)
    strides = [_bgmv.fill_w_ptr(table, factor, E, number) for number, factor in enumerate(factors)]
    return table, strides[0]


TARGET = FunctionTarget(
    lora,
    Supports(
        dtypes=("bfloat16", "float16"),
        activations=ALL_ACTIVATIONS,
        widths=_WIDTHS,
        max_rank=max(_RANKS),
        indices=("int32", "int64"),
        negative_ids=True,
        repeated_ids=True,
        excludes={"an engine makes no call with no tokens": {"tokens": 0}},
    ),
    Precision(rounds={"shrink"}),
    stage="lora",
    source=_bgmv.__file__,
    notes=(f"FlashInfer {importlib.metadata.version('flashinfer-python')}",),
    devices=("cuda",),
)
