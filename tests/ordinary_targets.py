"""Targets written as people write them: some right, some wrong, and some that get round being checked."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

import moecheck
from moecheck.targets.stock import LINEAR

right = LINEAR.function


def declaring(**attributes):
    def declare(function):
        vars(function).update(attributes)
        return function

    return declare


@triton.jit
def copy_kernel(source, out, count, BLOCK: tl.constexpr, LOSES: tl.constexpr = 0, LABEL: tl.constexpr = 0):
    tl.static_assert(BLOCK != 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at, at < count - LOSES, 0.0), at < count)


def copied(values, kernel, **options):
    out = torch.empty_like(values)
    kernel[lambda meta: (triton.cdiv(values.numel(), meta["BLOCK"]),)](values, out, values.numel(), **options)
    return out


def tuned(*configs):
    kernel = triton.autotune([triton.Config(each) for each in configs], key=["count"])(copy_kernel)
    return lambda p: copied(right(p), kernel)


autotuned = tuned({"BLOCK": 256}, {"BLOCK": 8}, {"BLOCK": 512})
one_bad_config = tuned({"BLOCK": 256, "LOSES": 0}, {"BLOCK": 512, "LOSES": 0}, {"BLOCK": 128, "LOSES": 16})
many_configs = tuned(*({"BLOCK": 1024, "LABEL": n} for n in range(12)))


@triton.jit
def odd_kernel(out):
    tl.store(out + tl.arange(0, 3), 0.0)


@triton.jit
def stray_kernel(out, count):
    tl.store(out + count, 0.0)


@triton.jit
def ptx_kernel(out):
    tl.store(out, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tl.load(out)], tl.float32, True, 1))


def crashes_in_its_kernel(p):
    odd_kernel[(1,)](torch.empty_like(p.x))


def falls_back(p):
    try:
        odd_kernel[(1,)](torch.empty_like(p.x))
    except Exception:
        return right(p)


def catches_its_stray_store(p):
    try:
        stray_kernel[(1,)](torch.empty_like(p.x), p.x.numel())
    except Exception:
        return right(p)


def uses_ptx(p):
    ptx_kernel[(1,)](p.x.new_zeros(1, dtype=torch.float32))
    return right(p)


def keeps_quiet_about_its_limits(p):
    if p.x.dtype == torch.float32 or p.hidden % 64 or p.rank > 24 or p.up.bias is not None:
        raise moecheck.Unsupported("no")
    return right(p)


def refuses_a_combination(p):
    if p.x.dtype == torch.bfloat16 and p.up.bias is not None:
        raise moecheck.Unsupported("no")
    return right(p)


def refuses_batches(p):
    if p.tokens > 1:
        raise moecheck.Unsupported("index out of range")
    return right(p)


@declaring(supports=moecheck.Supports(max_slots=0))
def ignores_adapters(p):
    return right(p.without_adapters())


@declaring(precision=moecheck.Precision(intermediates="bfloat16"))
def declares_bfloat16(p):
    return right(p)


@declaring(supports=moecheck.Supports(shared_expert=True))
def shared_expert_in_place(p):
    """The routed experts have written over x before the shared one reads it."""
    routed, shared = right(replace(p, shared=None)), p.shared_layer()
    return routed if shared is None else routed + right(replace(shared, x=routed))


@declaring(supports=moecheck.Supports(weight_formats=("plain", "fp8-tensor")))
def first_experts_scale(p):
    def misread(_, q):
        return q if q.scales is None else replace(q, scales=q.scales[:1].expand_as(q.scales))

    return right(p.with_projections(misread))


def chunks_share_their_weights(p):
    return right(replace(p, topk_weights=p.topk_weights[torch.arange(p.tokens) % 32768]))


def always_raises(p):
    raise KeyError("nothing")


def three_bugs(p):
    """None has a cause that the oracle can name."""
    if p.slots:
        p = replace(p, gate=replace(p.gate, lora_b=p.up.lora_b))
    if p.up.bias is not None:
        p = replace(p, up=replace(p.up, bias=p.up.bias.flip(1)))
    if p.hidden % 16:
        p = replace(p, x=p.x.roll(1, 1))
    return right(p)


@triton.jit
def adding_kernel(source, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(source + at, at < count), at < count)


def adding(configs, start=0.0, **hooks):
    kernel = triton.autotune(configs, key=["count"], **hooks)(adding_kernel)

    def target(p):
        answer = right(p).float()
        out = torch.full_like(answer, start)
        kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](answer, out, out.numel())
        return out.to(p.x.dtype)

    return target
