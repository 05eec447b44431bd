"""The corrected interpreter, bit for bit against torch and, where there is one, against a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from moecheck import interpreter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BF16, FP8 = torch.bfloat16, (torch.float8_e4m3fn, torch.float8_e5m2)
BLOCK = 1024


@pytest.fixture(autouse=True)
def corrected():
    interpreter.enable()


@triton.jit
def cast_kernel(source, out, n, BLOCK: tl.constexpr, TRUNCATE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + at, at < n)
    if TRUNCATE:
        value = value.to(out.dtype.element_ty, fp_downcast_rounding="rtz")
    tl.store(out + at, value.to(out.dtype.element_ty), at < n)


@triton.jit
def arithmetic_kernel(a_in, b_in, out, factor, OP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(a_in + at), tl.load(b_in + at)
    if OP == "add":
        result = a + b
    elif OP == "subtract":
        result = a - b
    elif OP == "multiply":
        result = a * b
    elif OP == "divide":
        result = tl.div_rn(a.to(tl.float32), b.to(tl.float32))
    elif OP == "select":
        result = tl.where(a <= b, tl.abs(a), tl.maximum(a, b))
    elif OP == "constant":
        result = a * 0.3
    else:
        result = a * factor
    tl.store(out + at, result)


@triton.jit
def matrix_kernel(a_in, out, OP: tl.constexpr):
    rows = tl.arange(0, 32)
    at = rows[:, None] * 32 + rows[None, :]
    a = tl.load(a_in + at)
    if OP == "dot":
        tl.store(out + at, tl.dot(a, a.T))
    elif OP == "reduce":
        tl.store(out + rows, a.sum(1))
        tl.store(out + 32 + rows, tl.max(a, 1))
        tl.store(out + 64 + rows, tl.argmin(a, 1))
    elif OP == "scan":
        tl.store(out + at, tl.cumsum(a, 1))
    else:
        tl.atomic_add(out + at // 32, a)


def cast(values, dtype, device, truncate=False):
    out = torch.empty(len(values), dtype=dtype, device=device)
    block = BLOCK if device == "cuda" else 2**16
    cast_kernel[(triton.cdiv(len(values), block),)](values.to(device), out, len(values), block, truncate)
    return out.cpu()


def assert_same_bits(got, want):
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[got.element_size()]
    same = (got.view(integers) == want.view(integers)) | (got.float().isnan() & want.float().isnan())
    assert same.all(), f"{got.float()[~same][:4]} != {want.float()[~same][:4]}"


def every(dtype):
    bits = 8 * dtype.itemsize
    return torch.arange(2**bits).to(torch.int16 if bits == 16 else torch.uint8).view(dtype)


def around_every_bfloat16():
    """Each bfloat16, and the float32s at, just below and just above each tie."""
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    return (torch.arange(2**16)[:, None] << 16 | low).flatten().int().view(torch.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_casts_of_bfloat16(device):
    wide = around_every_bfloat16()
    assert_same_bits(cast(wide, BF16, device), wide.to(BF16))
    finite = wide[wide.isfinite()]
    assert_same_bits(cast(finite, BF16, device, truncate=True), (finite.view(torch.int32) >> 16).short().view(BF16))
    for other in (torch.float32, torch.float16):
        assert_same_bits(cast(every(BF16), other, device), every(BF16).to(other))
    for source in (every(torch.float16), torch.arange(-70000, 70000, dtype=torch.int32)):
        assert_same_bits(cast(source, BF16, device), source.to(BF16))
    small = every(BF16)[every(BF16).abs() < 2**30]
    assert torch.equal(cast(small, torch.int32, device), small.int())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FP8)
def test_casts_of_fp8(dtype, device):
    largest = torch.finfo(dtype).max
    for source in (around_every_bfloat16(), every(BF16), every(torch.float16)):
        assert_same_bits(cast(source, dtype, device), source.float().clamp(-largest, largest).to(dtype))
    for other in (torch.float32, torch.float16):
        assert_same_bits(cast(every(dtype), other, device), every(dtype).to(other))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("add", torch.add),
        ("subtract", torch.sub),
        ("multiply", torch.mul),
        ("divide", torch.div),
        ("select", lambda a, b: torch.where(a <= b, a.abs(), torch.maximum(a, b))),
        ("constant", lambda a, b: a * torch.tensor([0.3], dtype=BF16)),
        ("argument", lambda a, b: (a.float() * 0.3).to(BF16)),
    ],
)
def test_bfloat16_arithmetic(op, expected, device):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randn(2, 16 * BLOCK, generator=generator)
        * 2 ** torch.randint(-6, 6, (2, 16 * BLOCK), generator=generator)
    ).to(BF16)
    out = torch.empty_like(a, device=device)
    arithmetic_kernel[(16,)](a.to(device), b.to(device), out, 0.3, op, BLOCK)
    assert_same_bits(out.cpu(), expected(a, b))


@pytest.mark.parametrize("device", DEVICES)
def test_dot_reductions_scans_and_atomics(device):
    a = (torch.randint(-7, 8, (32, 32), generator=torch.Generator().manual_seed(0)) / 4).to(BF16)  # all sums exact

    def run(op, dtype, source=a):
        out = torch.zeros(32, 32, dtype=dtype, device=device)
        matrix_kernel[(1,)](source.to(device), out, op)
        return out.cpu()

    product = a.float() @ a.float().T
    assert torch.equal(run("dot", torch.float32), product)
    assert torch.equal(run("dot", torch.float32, a.to(FP8[0])), product)
    assert torch.equal(run("dot", torch.float32, a.float() * (1 + 2**-13)), product)  # TF32 drops that bit
    assert torch.equal(run("reduce", BF16)[:3], torch.stack([a.sum(1), a.amax(1), a.argmin(1).to(BF16)]))
    assert torch.equal(run("scan", BF16), a.cumsum(1))
    assert torch.equal(run("atomic", BF16)[0], a.sum(1))


def python(code, **env):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True, check=False
    )


def test_it_also_corrects_triton_interpret():
    done = python("from moecheck import interpreter; interpreter.enable()", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


def test_the_compiler_keeps_none_of_the_interpreters_functions():
    done = python(
        "from moecheck import interpreter; interpreter.enable()\n"
        "import triton.language as tl; from triton.compiler.code_generator import CodeGenerator\n"
        "assert all(tl.core.is_builtin(CodeGenerator.builtin_namespace[name]) for name in ('min', 'max', 'print'))"
    )
    assert done.returncode == 0, done.stderr


def test_an_interpreter_that_stays_wrong_is_refused():
    done = python(
        "from moecheck import Case, build, optimized\n"
        "from moecheck.interpreter import arithmetic\n"
        "arithmetic._dot = lambda original, *args: original(*args)\n"
        "optimized.layer(build(Case(1, 32, 32, 2, 1)))"
    )
    assert "UnsoundInterpreter" in done.stderr
    assert "tl.dot of bfloat16 differs" in done.stderr


@triton.jit
def follow_kernel(table, out):
    lanes = tl.arange(0, 4)
    tl.store(out + lanes, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + lanes))


def test_a_pointer_from_a_table_may_reach_a_tensor_only_while_that_lives():
    values, out = torch.arange(2.0**20), torch.zeros(4)
    table = torch.tensor([values[2**19 :].data_ptr()])
    for _ in range(2):
        follow_kernel[(1,)](table, out)
    assert out[0] == 2**19
    del values
    with pytest.raises(Exception, match="belongs to no tensor"):
        follow_kernel[(1,)](table, out)
