"""Triton kernels that cut the usual corners: split-K with atomics in the output's dtype, and the hardware's tanh."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.optimized.launching import on_device

_ROWS, _TILE = tl.constexpr(16), tl.constexpr(64)
_MOST_SLICES = 8


@triton.jit(do_not_specialize=["N", "K"], do_not_specialize_on_alignment=["v", "weights", "out", "blocks"])
def _matmul_kernel(
    v: tl.tensor,  # [P, K]
    weights: tl.tensor,  # [G, N, K]
    out: tl.tensor,  # [P, N], zeros
    blocks: tl.tensor,  # [blocks, 3]: the group, the first row, and the end of the group's rows
    N: tl.tensor,
    K: tl.tensor,
) -> None:
    block = blocks + 3 * tl.program_id(0)
    group, rows = tl.load(block), tl.load(block + 1) + tl.arange(0, _ROWS)[:, None]
    real = rows < tl.load(block + 2)
    columns = tl.program_id(1) * _TILE + tl.arange(0, _TILE)[None, :]
    total = tl.zeros((_ROWS, _TILE), tl.float32)
    for start in range(tl.program_id(2) * _TILE, K, tl.num_programs(2) * _TILE):
        depth = start + tl.arange(0, _TILE)
        a = tl.load(v + rows * K + depth[None, :], real & (depth < K)[None, :], 0.0)
        b = tl.load(weights + (group * N + columns) * K + depth[:, None], (columns < N) & (depth < K)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.atomic_add(out + rows * N + columns, total.to(out.dtype.element_ty), real & (columns < N), sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _sigmoid_kernel(x: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    half = tl.load(x + at, at < count) / 2
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
    tl.store(out + at, 0.5 * tanh + 0.5, at < count)


def matmul(v: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    """Rows [P, K] sorted by group, times each group's weight. The slices of K are interleaved tile by tile."""
    _, N, K = weights.shape
    blocks, end = [], 0
    for group, count in enumerate(counts):
        end += count
        blocks += [(group, first, end) for first in range(end - count, end, _ROWS.value)]
    out = v.new_zeros(len(v), N)
    grid = (len(blocks), triton.cdiv(N, _TILE.value), min(_MOST_SLICES, triton.cdiv(K, _TILE.value)))
    with on_device(v.device):
        table = torch.tensor(blocks).to(v.device, non_blocking=True)
        _matmul_kernel[grid](v.contiguous(), weights.contiguous(), out, table, N, K)
    return out


def activate(f: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """In float32, rounded once."""
    if f.curve not in ("silu", "swiglu_oai"):
        return f(None if gate is None else gate.float(), up.float()).to(up.dtype)
    curved, factor = (up.float(), torch.ones_like(up)) if gate is None else (gate.float(), up.float())
    alpha = 1.0
    if f.curve == "swiglu_oai":
        curved, factor, alpha = curved.clamp(max=f.limit), factor.clamp(-f.limit, f.limit) + f.beta, f.alpha
    return (curved * _sigmoid(alpha * curved) * factor).to(up.dtype)


def _sigmoid(x: Tensor) -> Tensor:
    if not x.is_cuda or torch.version.hip:  # the instruction is NVIDIA's
        return 0.5 * torch.tanh(x / 2) + 0.5
    out = x.new_empty(x.shape)
    with on_device(x.device):
        _sigmoid_kernel[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), out, x.numel())
    return out
