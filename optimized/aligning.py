"""Alignment: CUDA C++ on an NVIDIA card, and its Triton twin anywhere else."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.core.errors import InputError, Unsupported
from moecheck.optimized import align_cuda, cards, nvrtc
from moecheck.optimized.kernels.align import align_kernel
from moecheck.optimized.launching import on_device

MAX_EXPERTS = 4096
_MAX_POSITIONS = 2**31 - 2**13  # positions are int32, and a thread may step 4,096 past the last
_INDICES = (torch.int32, torch.int64)
_DTYPES = {"topk_ids": _INDICES, "token_slot": _INDICES, "slot_enabled": (torch.bool,), "expert_map": _INDICES}


@dataclass(frozen=True)
class AlignOptions:
    """Every choice gives the same groups. The defaults are the fastest; the others are for tests and timing."""

    kernel: Literal["auto", "shared", "global", "triton"] = "auto"
    two_streams: bool = False


_DEFAULT = AlignOptions()


def align(p: AlignProblem, options: AlignOptions = _DEFAULT) -> Alignment:
    """The base alignment, or each slot's if `p` has slots."""
    p = _checked(p)
    job = (p, _allocate(p))
    base, lora = (job, None) if p.token_slot is None else (None, job)
    _launch(p, base, lora, options)
    return job[1]


def align_both(p: AlignProblem, base_block_size: int, options: AlignOptions = _DEFAULT) -> tuple[Alignment, Alignment]:
    """The base alignment in blocks of `base_block_size`, and the alignment of each slot of `p`."""
    if p.token_slot is None:
        raise InputError("align_both needs token_slot and slot_enabled")
    p = _checked(p)
    plain = _checked(replace(p, token_slot=None, slot_enabled=None, block_size=base_block_size))
    base, lora = (plain, _allocate(plain)), (p, _allocate(p))
    _launch(p, base, lora, options)
    return base[1], lora[1]


def check_indices(
    topk_ids: Tensor, token_slot: Tensor | None, slot_enabled: Tensor | None, expert_map: Tensor | None, experts: int
) -> None:
    """Raise unless the kernels can read them."""
    if experts > MAX_EXPERTS:
        raise Unsupported(f"alignment takes at most {MAX_EXPERTS} experts; got {experts}")
    tensors, device = (topk_ids, token_slot, slot_enabled, expert_map), topk_ids.device
    for (name, dtypes), tensor in zip(_DTYPES.items(), tensors, strict=True):
        if tensor is not None and (tensor.dtype not in dtypes or tensor.device != device):
            raise InputError(
                f"{name} must be {' or '.join(map(str, dtypes))} on {device}; got {tensor.dtype} on {tensor.device}"
            )


def _checked(p: AlignProblem) -> AlignProblem:
    """`p` with contiguous tensors, if it is within the kernels' limits."""
    check_indices(p.topk_ids, p.token_slot, p.slot_enabled, p.expert_map, p.experts)
    if p.max_blocks * p.block_size > _MAX_POSITIONS:
        raise Unsupported(f"{p.pairs} pairs with their padding do not fit int32 positions")
    tensors = {name: getattr(p, name) for name in _DTYPES}
    strided = {name: t.contiguous() for name, t in tensors.items() if t is not None and not t.is_contiguous()}
    return replace(p, **strided) if strided else p


def _allocate(p: AlignProblem) -> Alignment:
    lists = () if p.slot_enabled is None else (len(p.slot_enabled),)
    shapes = ((*lists, p.max_blocks * p.block_size), (*lists, p.max_blocks), lists or (1,))
    return Alignment(*(p.topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


def _launch(p: AlignProblem, base: align_cuda.Job | None, lora: align_cuda.Job | None, options: AlignOptions) -> None:
    has_cuda = p.topk_ids.is_cuda and nvrtc.available()
    if options.kernel in ("shared", "global") and not has_cuda:
        raise Unsupported("the CUDA alignment needs an NVIDIA GPU and the cuda-bindings package")
    with on_device(p.topk_ids.device):
        if has_cuda and options.kernel != "triton":
            shared = None if options.kernel == "auto" else options.kernel == "shared"
            align_cuda.launch(p, base, lora, options.two_streams, shared)
        else:
            for job in filter(None, (base, lora)):
                _launch_triton(*job)


def _launch_triton(p: AlignProblem, out: Alignment) -> None:
    lists = len(out.padded_count)
    tile = 64 if cards.of(p.topk_ids.device) else 256
    align_kernel[(lists,)](
        *(p.topk_ids, p.token_slot, p.slot_enabled, p.expert_map, *out),
        *(p.pairs, p.topk_ids.shape[1], p.experts, lists, p.block_size, p.max_blocks),
        PAIRS=tile,
        EXPERTS=tile,
    )
