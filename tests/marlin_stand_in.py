"""Marlin's two CUDA operations in torch. They undo vLLM's permutations, and leave the codes in GPTQ's order."""

import torch

from moecheck.core.formats.base import nibbles
from moecheck.core.formats.mxfp4 import e2m1_values
from moecheck.targets.vllm.library import QUANTIZATION, find


def repack(b_q_weight, size_k, size_n, num_bits):
    assert b_q_weight.shape[-2:] == (size_k * num_bits // 32, size_n)
    return b_q_weight.reshape(*b_q_weight.shape[:-2], size_k // 16, -1)


def unpermuted(values, order):
    return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(values.shape)


def decoded(words, scales, global_scale, zeros, kind, inputs, out, dtype):
    """One expert's weight, [out, in]."""
    of_groups, of_rows = find("get_scale_perms", f"{QUANTIZATION}.marlin_utils")()
    stored = words.reshape(-1, out).T.contiguous().view(torch.uint8)
    if kind.is_integer():
        codes = (nibbles(stored) if kind.size_bits == 4 else stored).float() - kind.bias
    else:
        codes = e2m1_values(stored) if kind.size_bits == 4 else stored.view(torch.float8_e4m3fn).float()
        if global_scale is not None:  # a scale's byte is the top of a float16 without its sign
            scales = (scales.view(torch.uint8).short() << 7).view(torch.float16).float()
            scales *= global_scale * 2.0 ** (-126 if dtype == torch.bfloat16 else -14)
        scales = unpermuted(scales.float(), [0, 2, 1, 3])
    codes = codes.unflatten(1, (len(scales), -1))
    if zeros is not None:
        codes -= unpermuted(unpermuted(nibbles(zeros.view(torch.uint8)), [0, 2, 4, 6, 1, 3, 5, 7]), of_groups).T[
            ..., None
        ]
    scales = unpermuted(scales.float(), of_groups if len(scales) > 1 else of_rows)
    return (codes * scales.T[..., None]).reshape(out, inputs)


def gemm(x, out, weight, bias, scales, global_scales, zeros, workspace, pairs, experts, count, weights, **named):
    _, of_rows = find("get_scale_perms", f"{QUANTIZATION}.marlin_utils")()
    block = named["moe_block_size"]
    for rows, e in zip(pairs[:count].split(block), experts.tolist(), strict=False):
        rows = rows[rows < weights.numel()].long()
        extras = (None if each is None else each[e] for each in (global_scales, zeros))
        w = decoded(weight[e], scales[e], *extras, named["b_q_type"], named["size_k"], named["size_n"], x.dtype)
        y = x[rows // named["top_k"]].float() @ w.T + (0 if bias is None else unpermuted(bias[e], of_rows))
        out[rows] = (y * weights.flatten()[rows, None] if named["mul_topk_weights"] else y).to(out.dtype)
    return out
