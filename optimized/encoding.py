"""The launcher of kernels/encode.py: a matmul's inputs as codes and scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Problem
from moecheck.optimized import cards
from moecheck.optimized.kernels.encode import amax_kernel, encode_kernel
from moecheck.optimized.launching import cdiv, next_power_of_2

_WIDEST = 1024  # inputs of one group at a time


class Encoded(NamedTuple):
    codes: Tensor  # [rows, K]
    scales: Tensor  # float32 [rows, groups]
    group: int  # how many inputs share each of those


def encode(p: Problem, v: Tensor, rule: InputQuantization, dtype: torch.dtype) -> Encoded:
    """`v` is `p.x` or the hidden values. With the routing weight on the input, `x` gives a row for each pair.

    Every code is exact in 16 bits. So is an FP4 code times an e4m3 scale, which leaves NVFP4 one scale for all.
    """
    weights = p.topk_weights if p.weight_on_input and v is p.x else None
    rows, K = len(v) if weights is None else weights.numel(), v.shape[1]
    group = min(rule.group or K, K)
    groups, given_scale = cdiv(K, group), float(rule.scale or 1)
    holds_scales = rule.codes == "fp4" and rule.scaling == "e4m3"
    codes = v.new_empty(rows, K, dtype=dtype)
    scales = None if holds_scales else v.new_empty(rows, groups, dtype=torch.float32)
    batch_amax = _batch_amax(p, v, weights, rows) if rule.scaling == "tensor" else None
    height, width = _tile(v.device, rows * groups, group)
    encode_kernel[(cdiv(rows * groups, height),)](
        *(v, weights, batch_amax, codes, scales, rows, rows // len(v), groups, group, K, given_scale),
        SCALING=rule.scaling,
        TRUNCATES=rule.truncates,
        LOWEST=rule.grid.lowest,
        LARGEST=rule.grid.largest,
        LEAST_NORMAL=rule.grid.least_normal,
        MANTISSA_BITS=rule.grid.mantissa_bits,
        GROUPS=height,
        WIDTH=width,
    )
    if scales is None:
        return Encoded(codes, v.new_full((rows, 1), given_scale, dtype=torch.float32), K)
    return Encoded(codes, scales, group)


def _batch_amax(p: Problem, v: Tensor, weights: Tensor | None, rows: int) -> Tensor:
    """[1], left on the device. Padding has no say, nor have the hidden rows of pairs that are not local."""
    topk_ids, expert_map = (None, None) if v is p.x else (p.topk_ids, p.expert_map)
    by_row = v.new_empty(rows, dtype=torch.float32)
    height, width = _tile(v.device, rows, v.shape[1])
    amax_kernel[(cdiv(rows, height),)](
        *(v, weights, p.padding, topk_ids, expert_map, by_row),
        *(rows, rows // len(v), rows // p.tokens, p.experts, v.shape[1]),
        ROWS=height,
        WIDTH=width,
    )
    return by_row.amax(0, keepdim=True)


def _tile(device: torch.device, groups: int, group: int) -> tuple[int, int]:
    """On a card it does not depend on the batch, so that a new size needs no compiling."""
    width = min(next_power_of_2(group), _WIDEST)
    if cards.of(device):
        return 2 * _WIDEST // width, width
    return min(next_power_of_2(groups), 64 * _WIDEST // width), width
