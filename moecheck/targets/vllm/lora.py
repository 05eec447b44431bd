"""vLLM's `fused_moe_lora`, on the reference's alignment. Without a GPU it runs in the interpreter."""

import importlib
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.precision import Precision
from moecheck.core.stages import LoraProblem
from moecheck.core.supports import Supports
from moecheck.core.target import FunctionTarget
from moecheck.targets.vllm import library, source_tree

_MODULES = ("fused_moe_lora_op", "utils")
_TILE = ("block_m", "block_n", "block_k", "group_size_m", "num_warps", "num_stages", "split_k")
_SPARSITY = 8  # with this many groups or more for each pair, vLLM skips the alignment
_MOST_REPEATED = 2**22

_notes = library.notes()
if torch.cuda.is_available():
    library.start()
    _op, _utils = (importlib.import_module(f"vllm.lora.ops.triton_ops.{name}") for name in _MODULES)
else:
    _op, _utils = source_tree.load(*_MODULES)


@library.translating()
def lora(p: LoraProblem) -> Tensor:
    (T, k), (L, E, R, _) = p.topk_ids.shape, p.lora_a[0].shape
    shrink, expand = (_tile(p, half) for half in ("shrink", "expand"))
    if p.expert_map is None and T * k * _SPARSITY <= E * L:
        alignment: tuple[Tensor | None, ...] = (None, p.topk_ids.flatten(), None)
    else:
        alignment = reference.align(p.align_problem(shrink[0]))
    present = p.token_slot.unique().int()
    zeros = p.v.new_zeros(T, k, sum(b.shape[2] for b in p.lora_b))
    weights = torch.ones_like(p.topk_ids, dtype=torch.float32) if p.topk_weights is None else p.topk_weights

    def added_to(out: Tensor) -> Tensor:
        _op.fused_moe_lora(
            *(out, p.v.flatten(0, -2), list(p.lora_a), list(p.lora_b), weights, *alignment, p.token_slot.int(), R, k),
            torch.nn.functional.pad(present, (0, L + 1 - len(present)), value=-1),
            torch.tensor([L + 1], dtype=torch.int32),
            torch.nn.functional.pad(p.slot_enabled.int(), (0, 1)),
            *shrink,
            *expand,
            p.topk_weights is not None,
        )
        return out

    term = added_to(zeros)
    # In a layer the output holds the base product. On zeros, writing over it would look like adding to it.
    if term.numel() <= _MOST_REPEATED:
        kept = added_to(torch.ones_like(term)).float() - term
        if ((kept - 1).abs() > 0.5 + term.abs().amax(2, keepdim=True) / 8).any():
            raise ArithmeticError("fused_moe_lora does not add to what its output held")
    return term


def _tile(p: LoraProblem, half: str) -> list[int]:
    """vLLM's default, or what VLLM_TUNED_CONFIG_FOLDER holds."""
    L, _, R, inputs = p.lora_a[0].shape
    sizes = (inputs, p.lora_b[0].shape[2])
    H, I = sizes[::-1] if p.v.ndim == 3 else sizes
    operation = f"fused_moe_lora_{'w2' if p.v.ndim == 3 else 'w13'}_{half}"
    config: dict[str, Any] = _utils.get_lora_op_configs(
        operation, L, len(p.v), H, R, len(p.lora_a), moe_intermediate_size=I
    )
    return [config[name] for name in _TILE]


TARGET = FunctionTarget(
    lora,
    Supports(
        activations=ALL_ACTIVATIONS,
        indices=("int32", "int64"),
        negative_ids=True,
        excludes={
            "vLLM makes no call with no tokens": {"tokens": 0},
            "vLLM gives every rank an expert": {"empty_rank": True},
        },
    ),
    Precision(rounds={"shrink"}, tf32=True),
    stage="lora",
    source=library.source(),
    notes=_notes if torch.cuda.is_available() else (*_notes, source_tree.CANNOT_RUN),
    devices=("cuda",) if torch.cuda.is_available() else ("cpu",),
)
