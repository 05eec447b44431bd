"""The vLLM bugs of docs/bugs.md, each beside a control that differs in one thing. Nothing here imports moecheck.

python reproducers/vllm_bugs.py [NAME ...]
"""

import sys
from unittest import mock

import torch
from triton.compiler.errors import CompilationError
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm_calls import Layer, error, integers, lora_term, marlin_by_row, punica, random, right_term


def weight_on_input():
    """A weight of ½ on the input must equal halving x, which is exact."""
    x = 16 * random(4, 256)
    for backend, slots in (("triton", None), ("triton", [0] * 4), ("marlin", None), ("unfused", None), ("fused", None)):
        layer = Layer(backend, token_slot=slots)
        yield backend + " with an adapter" * bool(slots), error(layer(x, 0.5, weight_on_input=True), layer(x / 2))


def local_rank_one():
    """Two ranks that happen to hold the same share of A, gathered as vLLM's communicator does it."""

    def all_gather(tensor):
        return torch.stack([tensor, tensor]).movedim(0, -2).reshape(*tensor.shape[:-1], -1)

    for rank in (8, 1):
        x, b = random(4, 64), [random(1, 1, 64, 2 * rank)] * 2
        a = [random(1, 1, rank, 64) for _ in range(2)]
        with mock.patch("vllm.lora.ops.triton_ops.fused_moe_lora_op.tensor_model_parallel_all_gather", all_gather):
            term = lora_term(x, a, b, fully_sharded=True)
        yield f"local rank {rank}", error(term, right_term(x, [each.repeat(1, 1, 2, 1) for each in a], b))


def unaligned_rows():
    for slices, H, rank in ((2, 40, 8), (2, 36, 8), (1, 36, 8), (1, 40, 1)):
        x, b = random(4, H), [random(1, 1, 32, rank)] * slices
        a, setting = [random(1, 1, rank, H) for _ in range(slices)], f"{slices} slices, H={H}, rank {rank}"
        try:
            yield setting, error(lora_term(x, a, b), right_term(x, a, b))
        except AssertionError as refusal:
            yield setting, f"AssertionError: {refusal}"


def int64_ids():
    """One token among 32 experts, for which vLLM skips the alignment."""
    layer = Layer("triton", E=32, token_slot=[0])
    for dtype in (torch.int32, torch.int64):
        try:
            layer(random(1, 256), ids_dtype=dtype)
            yield str(dtype), "runs"
        except CompilationError as refusal:
            yield str(dtype), f"CompilationError: {str(refusal).splitlines()[-1]:.70}"


def offsets_past_int32():
    """Token 2¹⁹ starts at element 2³¹. Reading there wraps round, so `x` lies after as much memory again."""
    x = torch.zeros(2**20 + 16, 4096, dtype=torch.bfloat16, device="cuda")[2**19 :]
    a, b = [random(1, 1, 16, 4096)], [random(1, 1, 64, 16)]
    x[2**19 - 16 :] = random(32, 4096)
    term = lora_term(x, a, b)
    for side, rows in (("before", slice(2**19 - 16, 2**19)), ("past", slice(2**19, None))):
        yield f"{side} element 2³¹", error(term[rows], right_term(x[rows], a, b))


def int4_by_row_overflows():
    """Each weight is 7 steps of 2⁻¹⁰, so the right result is 1,792 at most."""
    for x in (16, 1024):
        yield f"inputs of {x}", f"it gives {marlin_by_row(x, code=7, scale=2**-10):g}, and must give {1.75 * x:g}"


def int8_scale_for_the_batch():
    for dtype in (torch.float32, torch.bfloat16):
        try:
            moe_kernel_quantize_input(random(4, 64, dtype=dtype), None, torch.int8, False)
            yield str(dtype), "runs"
        except RuntimeError as refusal:
            yield str(dtype), f"RuntimeError: {str(refusal)[-70:]}"


def empty_batch_in_fp8():
    for tokens in (1, 0):
        moe_kernel_quantize_input(random(tokens, 64), None, torch.float8_e4m3fn, True)
        try:
            random(1)
            yield f"{tokens} tokens", "the next kernel runs"
        except RuntimeError as refusal:
            yield f"{tokens} tokens", f"the next kernel raises {str(refusal).splitlines()[0]}"


def float16_through_bfloat16():
    """float16 alone rounds to about 3e-4."""
    x, a, b = (random(*shape, dtype=torch.float16) for shape in ((4, 64), (1, 1, 16, 64), (1, 1, 64, 16)))
    yield "float16", error(lora_term(x, [a], [b]), right_term(x, [a], [b]))


def last_slot():
    """Slot 1 has one token, which its list must hold. Memory that is never written shows as -7."""

    def unwritten(shape, **options):
        return torch.full(shape if isinstance(shape, tuple) else (shape,), -7, **options)

    for slots in ([0, 1, 1], [0, 1, -1]):
        wrapper, ids = punica(2, slots), integers([[0]] * 3)
        with mock.patch("torch.empty", unwritten):
            count = wrapper.moe_lora_align_block_size(ids, 3, 16, 1, 2, integers([1, 1, 0]))[3]
        yield f"slots {slots}", f"the padded count of slot 1 is {int(count[1])}, and must be 16"


def stale_token_map():
    """A batch with no adapter, after one with."""
    x = 16 * random(2, 256)
    for before in ([-1, 0], [0, -1]):
        layer = Layer("triton", E=32, token_slot=before)
        base = layer(x)[before.index(-1)]
        layer.punica.token_mapping_meta.prepare_tensors(integers([0, 0]))
        layer.punica.token_mapping_meta.prepare_tensors(integers([-1, -1]))
        yield f"token {before.index(-1)}", error(layer(x)[before.index(-1)], base)


def scales_past_the_end():
    """The same layer, with its down scales moved to where NaN follows them."""
    for I in (256, 192):
        layer, x = Layer("unfused", I=I), 16 * random(4, 256)
        before, storage = layer(x), layer.quant.w2_precision.weight_scale.storage
        moved = torch.full((storage.data.numel() + 4096,), 255, dtype=torch.uint8, device=x.device)
        storage.data = moved.as_strided(storage.data.shape, storage.data.stride()).copy_(storage.data)
        yield f"{I} inputs", error(layer(x), before)


BUGS = (
    weight_on_input,
    local_rank_one,
    unaligned_rows,
    int64_ids,
    offsets_past_int32,
    int4_by_row_overflows,
    int8_scale_for_the_batch,
    empty_batch_in_fp8,
    float16_through_bfloat16,
    last_slot,
    stale_token_map,
    scales_past_the_end,
)

if __name__ == "__main__":
    for bug in (each for each in BUGS if each.__name__ in sys.argv[1:] or len(sys.argv) == 1):
        for setting, outcome in bug():
            shown = outcome if isinstance(outcome, str) else f"relative error {outcome:.2g}"
            print(f"{bug.__name__:<26}{setting:<28}{shown}", flush=True)
