"""A quick comparison of the corrected interpreter with torch, run before any kernel is trusted to it."""

import contextlib

import torch
import triton
import triton.language as tl

from moecheck.interpreter.errors import OutOfBounds

_SIDE = 16


@triton.jit
def _probe(
    wide: tl.tensor, narrow: tl.tensor, bf16: tl.tensor, fp8: tl.tensor, fp32: tl.tensor, rounds: tl.tensor
) -> None:
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b = tl.load(wide + at).to(tl.bfloat16), tl.load(narrow + at)
    tl.store(bf16 + at, a)
    tl.store(bf16 + 256 + at, a * b + 1.5)
    tl.store(bf16 + 512 + at, tl.where(a < b, -a, b))
    tl.store(bf16 + 768 + at, b + tl.sum(b, 1)[:, None])
    tl.store(fp8 + at, tl.load(wide + at).to(tl.float8e4nv))
    product = tl.zeros((16, 16), tl.float32)
    for _ in range(rounds):
        product = tl.dot(b, b, product)
    tl.store(fp32 + at, product)


def first_fault() -> str | None:
    """What the interpreter got wrong, or None."""
    steps = torch.arange(_SIDE * _SIDE, dtype=torch.float32, device="cpu").view(_SIDE, _SIDE)
    wide = torch.sin(steps) * 2 ** (steps % 16 - 8)
    wide[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties, to be rounded down and up
    narrow = ((steps * 7 % 23 - 11) / 4).bfloat16()  # sums and products of these are exact
    bf16 = narrow.new_empty(4, _SIDE, _SIDE)
    fp8 = torch.empty_like(wide, dtype=torch.float8_e4m3fn)
    fp32 = torch.empty_like(wide)
    _probe[(1,)](wide, narrow, bf16, fp8, fp32, 2)

    with contextlib.suppress(OutOfBounds):
        short = torch.empty(0, device="cpu").set_(wide.untyped_storage()[: wide.nbytes - 4])  # safe to overrun
        _probe[(1,)](short, narrow, bf16.clone(), fp8.clone(), fp32.clone(), 0)
        return "a load past the end of a tensor went unnoticed"

    a, b = wide.bfloat16(), narrow
    results = {
        "the cast to bfloat16": (bf16[0], a),
        "bfloat16 arithmetic": (bf16[1], a * b + 1.5),
        "comparing bfloat16": (bf16[2], torch.where(a < b, -a, b)),
        "summing bfloat16": (bf16[3], b + b.sum(1, keepdim=True)),
        "the cast to FP8": (fp8, wide.to(fp8.dtype)),
        "tl.dot of bfloat16": (fp32, 2 * b.float() @ b.float()),
    }
    wrong = (name for name, (got, want) in results.items() if not torch.equal(got.float(), want.float()))
    return next((f"{name} differs from torch's" for name in wrong), None)
