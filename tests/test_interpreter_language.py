"""Triton as people write it. Each test runs in the interpreter, or compiled where there is a GPU."""

import math
import traceback
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.language import static_range
from triton.language import sum as block_sum
from triton.language import where as select
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

from moecheck import interpreter
from moecheck.core.formats.mxfp4 import decode_mxfp4

pytestmark = pytest.mark.filterwarnings("ignore:Logical operators", "ignore:builtin m.. on non-scalar")


@pytest.fixture(autouse=True)
def corrected():
    interpreter.enable()


@pytest.fixture
def hopper_or_later(device):
    if torch.cuda.get_device_capability(device) < (9, 0):
        pytest.skip("needs sm_90 or later")


def result_of(kernel, device, *arguments, size=8, dtype=torch.int64, **options):
    out = torch.zeros(size, dtype=dtype, device=device)
    kernel[(1,)](out, *arguments, **options)
    return out.tolist()


def test_a_loop_variable_is_a_tensor_of_the_type_of_its_bounds(device):
    @triton.jit
    def kernel(out, n):
        for i in range(n):
            tl.store(out, i.to(tl.int64) << 40)
            tl.store(out + 1, i * 2**30)
        for i in tl.range(0, n.to(tl.int64), 2, num_stages=2):
            tl.store(out + 2, i * 2**30)
        for i in range(0, -4, -3):
            tl.store(out + 3, i // 2)
            tl.store(out + 4, i % 2)
        for j in static_range(1, 3):
            tl.store(out + 4 + j, tl.sum(tl.arange(0, 2 * j)))
        for j in tl.static_range(2, 3):
            tl.store(out + 7, tl.sum(tl.arange(0, j)))

    assert result_of(kernel, device, 3) == [2**41, -(2**31), 2**31, -1, -1, 1, 6, 1]


NOTHING, THREE = tl.constexpr(None), tl.constexpr(3)


def test_a_global_constexpr_is_its_value(device):
    @triton.jit
    def kernel(out):
        tl.store(out, 1 if NOTHING is None else 2)
        tl.store(out + 1, 1 if NOTHING is not None else 2)
        tl.store(out + 2, 128 % THREE)
        tl.store(out + 3, 1 << THREE)
        tl.store(out + 4, 128 >> THREE)
        tl.store(out + 5, 6 & THREE)
        tl.store(out + 6, 6 | THREE)
        tl.store(out + 7, 6 ^ THREE)

    assert result_of(kernel, device) == [1, 2, 2, 8, 16, 2, 7, 5]


def test_a_list_adds_to_a_shape(device):
    @triton.jit
    def kernel(out):
        places = tl.arange(0, 4)
        tl.store(out + places[None, :], tl.full([1] + places.shape, 7, tl.int64))  # noqa: RUF005

    assert result_of(kernel, device, size=4) == [7] * 4


def test_a_kernel_whose_source_was_edited_runs_as_edited(device):
    @triton.jit
    def kernel(out):
        tl.store(out, 1234)

    kernel._unsafe_update_src(kernel.src.replace("1234", "5678"))
    assert result_of(kernel, device, size=1) == [5678]


def test_an_argument_has_its_declared_type(device):
    @triton.jit
    def kernel(out, narrow, wide: tl.int64):
        tl.store(out, narrow * 2**30)
        tl.store(out + 1, wide * 2**30)

    assert result_of(kernel, device, 4, 4, size=2) == [0, 2**32]


@triton.jit
def masked_kernel(out, flag, n, enabled, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    if HOW == "integer":
        mask = (at < 6) & (n > 2)
    elif HOW == "float":
        mask = (tl.load(flag) > 0) & (at < 6)
    elif HOW == "scalar alone":
        mask = n > 2
    elif HOW == "inverted":
        mask = ~(n <= 2) & (at < 6) | (n < 0)
    elif HOW == "argument":
        mask = enabled & (at < 6)
    elif HOW == "and":
        mask = at < 6 and n > 2 and HOW is not None
    elif HOW == "or":
        mask = (not (at >= 6 or n <= 2)) or HOW is None
    tl.store(out + at, 1, mask)


@pytest.mark.parametrize("how", ["integer", "float", "scalar alone", "inverted", "argument", "and", "or"])
def test_scalars_and_logic_in_masks(how, device):
    def stored(n):
        return sum(result_of(masked_kernel, device, torch.tensor([n - 2.5], device=device), n, n > 2, how))

    assert (stored(3), stored(2)) == (8 if how == "scalar alone" else 6, 0)


def test_pythons_own_syntax_means_what_it_does_to_the_compiler(device):
    captured = tl.constexpr(5)

    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr = 4):
        at = tl.arange(0, BLOCK.value)
        low, high = -3, 2
        WIDTH: tl.constexpr = max(BLOCK // 2, 1)
        tl.store(out + at, min(max(at, 1), n))
        tl.store(out + 4, low // high)
        tl.store(out + 5, (7 if n > 1 else 9).to(tl.int64))
        tl.store(out + 6, block_sum(select(tl.arange(0, WIDTH) > 0, captured, 1)))
        tl.store(out + 7, tl.extra.cuda.num_warps())

    assert result_of(kernel, device, 2, num_warps=2) == [1, 1, 2, 2, -1, 7, 6, 2]


@triton.jit
def larger_in_size(a, b):
    return select(libdevice.abs(a) > libdevice.abs(b), a, b)


def test_sorting_custom_reductions_and_rows_of_nan(device):
    @triton.jit
    def kernel(out, source):
        at = tl.arange(0, 8)
        x = tl.load(source + at)
        tl.store(out + at, tl.sort(x))
        tl.store(out + 8, tl.reduce(x, 0, larger_in_size))
        tl.store(out + 9, tl.argmax(x * float("nan"), 0) < 8)
        tl.store(out + 10, tl.max(tl.maximum(x * float("nan"), 4.0)))

    x = [3.0, -9, 1, 0, 7, 2, -1, 5]
    got = result_of(kernel, device, torch.tensor(x, device=device), size=11, dtype=torch.float32)
    assert got == [*sorted(x), -9, 1, 4]


@triton.jit
def libdevice_kernel(out, a, b, NAME: tl.constexpr):
    at = tl.arange(0, 64)
    if b is None:
        result = getattr(libdevice, NAME)(tl.load(a + at))
    else:
        result = getattr(libdevice, NAME)(tl.load(a + at), tl.load(b + at))
    tl.store(out + at, result)


def away_from_zero(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


OF_ANY_FLOAT = {
    **{name: getattr(math, name) for name in ("exp", "exp2", "expm1", "tanh", "sinh", "erf", "erfc", "atan", "cbrt")},
    **{name: getattr(math, name) for name in ("sin", "cos", "floor", "ceil", "trunc", "isnan", "isinf")},
    **dict.fromkeys(("rint", "llrint", "nearbyint", "float2int_rn"), round),
    "round": away_from_zero,
    "abs": abs,
    "float2int_rd": math.floor,
    "float2uint_rz": lambda x: max(0, int(x)),
    "fast_expf": math.exp,
    "saturatef": lambda x: min(max(x, 0), 1),
    "normcdf": lambda x: math.erfc(-x / 2**0.5) / 2,
    "finitef": math.isfinite,
}
OF_A_POSITIVE_FLOAT = {
    **{name: getattr(math, name) for name in ("log", "log2", "log1p", "sqrt", "lgamma")},
    "rsqrt": lambda x: x**-0.5,
    "rcp_rn": lambda x: 1 / x,
    "fast_logf": math.log,
    "tgamma": math.gamma,
    "ilogb": lambda x: math.frexp(x)[1] - 1,
}
OF_TWO_FLOATS = {
    **{name: getattr(math, name) for name in ("pow", "atan2", "hypot", "fmod", "remainder", "copysign")},
    **dict.fromkeys(("div_rn", "fast_dividef"), lambda x, y: x / y),
    "mul_rn": lambda x, y: x * y,
}
OF_BITS = {
    "popc": lambda x: (x % 2**32).bit_count(),
    "clz": lambda x: 32 - (x % 2**32).bit_length(),
    "ffs": lambda x: (x & -x).bit_length(),
    "brev": lambda x: (int(f"{x % 2**32:032b}"[::-1], 2) + 2**31) % 2**32 - 2**31,
}
SIGNED, POSITIVE = (torch.arange(64) - 32.25 + 0.25 * (torch.arange(64) % 3)) / 8, torch.arange(1, 65) / 8


@pytest.mark.parametrize(
    ("name", "expected", "operands"),
    [
        pytest.param(name, function, operands, id=name)
        for table, operands in [
            (OF_ANY_FLOAT, [SIGNED]),
            (OF_A_POSITIVE_FLOAT, [POSITIVE]),
            (OF_TWO_FLOATS, [POSITIVE, SIGNED.flip(0) + 2**-6]),
            (OF_BITS, [(torch.arange(64, dtype=torch.int32) - 32) * 12346]),
        ]
        for name, function in table.items()
    ],
)
def test_libdevice(name, expected, operands, device):
    a, b = [each.to(device) for each in operands] + [None] * (2 - len(operands))
    got = result_of(libdevice_kernel, device, a, b, name, size=64, dtype=torch.float64)
    want = [float(expected(*values)) for values in zip(*(each.tolist() for each in operands), strict=True)]
    assert got == (want if name in OF_BITS else pytest.approx(want, rel=2e-6, abs=1e-6))


def test_every_path_to_libdevice(device):
    @triton.jit
    def kernel(out, x):
        tl.store(out, libdevice.tanh(x))
        tl.store(out + 1, cuda_libdevice.tanh(x))
        tl.store(out + 2, tl.extra.cuda.libdevice.tanh(x))
        tl.store(out + 3, tl.extra.libdevice.tanh(x.to(tl.float64)))
        tl.store(out + 4, 1 - 2 / (tl.math.exp(2 * x) + 1))

    assert result_of(kernel, device, 0.5, size=5, dtype=torch.float32) == pytest.approx([math.tanh(0.5)] * 5, 1e-6)


def test_a_libdevice_function_imported_by_name(device):
    @triton.jit
    def kernel(out, x):
        tl.store(out, tanh(x))

    assert result_of(kernel, device, 0.5, size=1, dtype=torch.float32) == pytest.approx([math.tanh(0.5)], 1e-6)


@pytest.mark.usefixtures("hopper_or_later")
def test_dependent_launch(device):
    @triton.jit
    def kernel(out):
        tl.extra.cuda.gdc_wait()
        tl.store(out, tl.load(out) + 3)
        gdc_launch_dependents()

    assert result_of(kernel, device, size=1, launch_pdl=True, num_stages=2, maxnreg=64) == [3]


@triton.jit
def scaled_kernel(out, a, a_scales, b, b_scales, FORMAT: tl.constexpr):
    rows, groups = tl.arange(0, 64), tl.arange(0, 4)
    WIDTH: tl.constexpr = 64 if FORMAT == "e2m1" else 128
    left = tl.load(a + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    right = tl.load(b + rows[None, :] * 64 + tl.arange(0, 64)[:, None])
    at = rows[:, None] * 4 + groups[None, :]
    left_scales = None if a_scales is None else tl.load(a_scales + at)
    acc = tl.full((64, 64), 1, tl.float32)
    acc = tl.dot_scaled(left, left_scales, FORMAT, right, tl.load(b_scales + at), "e2m1", acc)
    tl.store(out + rows[:, None] * 64 + rows[None, :], acc)


@pytest.mark.usefixtures("hopper_or_later")
@pytest.mark.parametrize("left_format", ["bf16", "fp16", "e4m3", "e2m1"])
def test_dot_scaled(left_format, device):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(256, (2, 64, 64), generator=generator, dtype=torch.uint8)
    a_scales, b_scales = torch.randint(126, 129, (2, 64, 4), generator=generator, dtype=torch.uint8)
    left = decode_mxfp4(a, a_scales)  # every product and sum is exact
    if left_format == "e4m3":
        a = decode_mxfp4(a, torch.full_like(a_scales, 127)).to(torch.float8_e4m3fn)
    elif left_format != "e2m1":
        a, a_scales = left.to(torch.bfloat16 if left_format == "bf16" else torch.float16), None
    tensors = [None if each is None else each.to(device) for each in (a, a_scales, b, b_scales)]
    got = result_of(scaled_kernel, device, *tensors, left_format, size=64 * 64, dtype=torch.float32)
    assert got == (left @ decode_mxfp4(b, b_scales).T + 1).flatten().tolist()


@pytest.mark.usefixtures("hopper_or_later")
def test_tensor_descriptors(device):
    @triton.jit
    def kernel(source, out, rows):
        target = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [16, 32])
        tile = source.load([16, 0])  # half of it is past the end, and reads as zeros
        target.store([0, 0], tile + 1)
        target.atomic_add([16, 0], tile)

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    x = (torch.arange(24 * 32, device=device).view(24, 32) % 61).bfloat16()
    out = torch.ones(32, 32, dtype=torch.bfloat16, device=device)
    kernel[(1,)](TensorDescriptor.from_tensor(x, [16, 32]), out, 20)
    want = torch.ones_like(out)
    want[:8] += x[16:]
    want[16:20] += x[16:20]
    assert torch.equal(out, want)


def tuned_counter(**options):
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=["n"], **options)
    @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out + at, 1, None if EVEN else at < n)

    return kernel


def count_once(kernel, device):
    out = torch.zeros(100, dtype=torch.int32, device=device)
    kernel[lambda meta: [triton.cdiv(meta["out"].numel(), meta["BLOCK"])]](out, len(out))
    return out.tolist()


def test_an_autotuned_kernel_whose_pruning_asks_about_the_device(device):
    def prune(configs, args, **_):
        limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        assert limits["max_shared_mem"] > 2**15
        return configs[1:] if torch.cuda.get_device_capability(args["out"].device)[0] else []

    kernel = tuned_counter(prune_configs_by={"early_config_prune": prune}, reset_to_zero=["out"])
    assert count_once(kernel, device) == [1] * 100
    assert kernel.best_config.kwargs["BLOCK"] in (32, 64)


def test_on_a_cpu_the_first_config_runs_once_and_is_not_kept_for_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = tuned_counter(cache_results=True)
    assert count_once(kernel, "cpu") == [1] * 100
    assert kernel.best_config.kwargs["BLOCK"] == 16
    assert (kernel.cache, kernel.cache_results, list(tmp_path.iterdir())) == ({}, True, [])


def test_queries_of_the_device_agree_with_each_other(device):
    @triton.jit
    def kernel(out, MAJOR: tl.constexpr):
        tl.store(out, tl.target_info.is_cuda())
        tl.store(out + 1, tl.target_info.cuda_capability_geq(MAJOR, 0))
        tl.store(out + 2, tl.target_info.cuda_capability_geq(MAJOR + 1, 0))

    driver, card = triton.runtime.driver.active, torch.cuda.get_device_properties(device)
    assert driver.get_current_target().arch == 10 * card.major + card.minor
    assert driver.get_active_torch_device().type == device.type
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == card.multi_processor_count
    assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability(0)) == (card.name, (card.major, card.minor))
    with torch.cuda.device(device):
        assert result_of(kernel, device, card.major, size=3) == [1, 1, 0]
    torch.cuda.synchronize(device)
    assert torch.cuda.is_available() == (torch.cuda.device_count() > 0) == (device.type == "cuda")


def test_a_cpu_device_is_an_h100_on_any_machine():
    with torch.cuda.device(torch.device("cpu")):
        assert torch.cuda.get_device_capability("cpu") == (9, 0)
        assert torch.cuda.get_device_properties(torch.device("cpu")).multi_processor_count == 132


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_cuda_tensor_cannot_be_made():
    with pytest.raises(interpreter.CannotInterpret, match=r"a CUDA tensor.* at .*test_interpreter_language\.py"):
        torch.empty(1, device="cuda")


@triton.jit
def doubled(x):
    return x + x


@triton.jit
def gpu_only_kernel(out, WHAT: tl.constexpr):
    at = tl.arange(0, 1)
    x = tl.load(out + at)
    if WHAT == "inline PTX":
        x = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    elif WHAT == "__nv_fadd_rz":
        x = libdevice.add_rz(x, x)
    elif WHAT == "tl.map_elementwise":
        x = tl.map_elementwise(doubled, x)
    tl.store(out + at, x)


@pytest.mark.parametrize("feature", ["inline PTX", "__nv_fadd_rz", "tl.map_elementwise", "cooperative launch"])
def test_what_needs_a_gpu_is_refused_by_name(feature):
    where = r"at .*test_interpreter_language\.py:\d+ in gpu_only_kernel cannot run in the interpreter"
    with pytest.raises(interpreter.CannotInterpret, match=f"{feature}.* {where}"):
        gpu_only_kernel[(2,)](torch.zeros(1), feature, launch_cooperative_grid=feature == "cooperative launch")


def test_gluon_is_refused_by_name():
    from triton.experimental import gluon

    @gluon.jit
    def kernel(out):
        pass

    with pytest.raises(interpreter.CannotInterpret, match="a Gluon kernel at"):
        kernel[(1,)](torch.zeros(1))


def test_a_bug_stays_an_error_and_shows_the_kernels_lines():
    @triton.jit
    def positions():
        return tl.arange(0, 3)

    @triton.jit
    def kernel(out):
        tl.store(out + positions(), 0)

    with pytest.raises(triton.runtime.errors.InterpreterError, match="power of 2") as raised:
        kernel[(1,)](torch.zeros(4))
    frames = traceback.extract_tb(raised.value.__cause__.__traceback__)
    assert [(frame.name, frame.line) for frame in frames if frame.filename == __file__] == [
        ("kernel", "tl.store(out + positions(), 0)"),
        ("positions", "return tl.arange(0, 3)"),
    ]


def test_a_pointer_that_is_no_tensor_is_named():
    @triton.jit
    def kernel(out):
        tl.store(out, 1)

    out = torch.zeros(1)
    with pytest.raises(interpreter.CannotInterpret, match=r"an argument \(out\) that is not a torch tensor"):
        kernel[(1,)](SimpleNamespace(data_ptr=out.data_ptr, dtype=out.dtype, device=out.device))
