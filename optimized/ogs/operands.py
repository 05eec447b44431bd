"""Weights and routing as triton_kernels takes them: for `matmul_ogs` of Triton 3.5 and 3.6, and the later `matmul`."""

import importlib
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import Unsupported
from moecheck.core.formats.mxfp4 import MXFP4_BLOCK
from moecheck.core.problem import Problem, Projection
from moecheck.optimized.kernels.activate import activate
from moecheck.optimized.ogs import library


def part(name: str) -> Any:
    library.load()
    return importlib.import_module(f"{library.NAME}.{name}")


def _is_ogs() -> bool:
    return library.matmul_name() == "matmul_ogs"


class Operand(NamedTuple):
    weight: Any  # [E, in, out]
    bias: Tensor | None  # float32
    precision: Any  # which holds MXFP4's scales

    @classmethod
    def of(cls, q: Projection) -> "Operand":
        bias, config = None if q.bias is None else q.bias.float(), part(library.matmul_name()).PrecisionConfig
        if q.scales is None:
            return cls(q.weight.mT, bias, config())
        weight, scales = q.weight.mT, q.scales.mT
        if weight.is_cuda:  # the interpreter cannot run the inline PTX that reads these layouts
            layouts, axis = part("tensor_details.layout"), 1 if _is_ogs() else -2
            weight = _swizzled(weight, layouts.make_default_matmul_mxfp4_w_layout(axis), dtype=part("tensor").FP4)
            # The layout of the scales fixes the warps, and eight need a tile of 256 outputs.
            warps = 8 if q.shape[1] > 128 else 4
            scales = _swizzled(scales, layouts.make_default_matmul_mxfp4_w_scale_layout(axis, num_warps=warps))
        if _is_ogs():
            return cls(weight, bias, config(weight_scale=scales))
        return cls(weight, bias, config(b_mx_scale=scales, b_microblock_size=MXFP4_BLOCK))


def _swizzled(values: Tensor, layout: Any, **wrapping: Any) -> Any:
    """For `matmul_ogs`, a layout is a class and its arguments."""
    tensors, (layout, options) = part("tensor"), layout if _is_ogs() else (layout, {})
    return tensors.convert_layout(tensors.wrap_torch_tensor(values, **wrapping), layout, **options)


class Routing(NamedTuple):
    """Pairs sorted by local expert, those with none last."""

    pairs: Tensor  # [T·k]: the pair in each sorted row, or −1
    rows: Tensor  # [T·k]: the sorted row of each pair, or −1
    weights: Tensor  # [T·k], sorted
    counts: Tensor  # [E_local]
    blocks: Any

    @classmethod
    def of(cls, p: Problem) -> "Routing":
        E, ids = p.local_experts, p.topk_ids.flatten().long()
        local = ids if p.expert_map is None else torch.where(ids >= 0, p.expert_map[ids], -1).long()
        experts, order = torch.where(local >= 0, local, E).sort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        counts = torch.searchsorted(experts, torch.arange(E + 1, device=order.device), out_int32=True).diff()
        if hasattr(part("tensor"), "make_ragged_tensor_metadata"):
            blocks = part("tensor").make_ragged_tensor_metadata(counts, len(order))
        else:
            blocks = part("routing").compute_expt_data(counts, E, len(order))
        pairs, rows = torch.where(experts < E, order, -1).int(), torch.where(local >= 0, rows, -1).int()
        return cls(pairs, rows, p.topk_weights.flatten()[order], counts, blocks)

    def matmul(self, v: Tensor, operand: Operand, k: int, gather: bool, scatter: bool, **options: Any) -> Tensor:
        """A gather reads row `pair // k` of `v`, and a scatter sums each `k` pairs. Else rows are in sorted order."""
        if not _is_ogs():
            return self._ragged_matmul(v, operand, k, gather, scatter, **options)
        ogs = part("matmul_ogs")
        return ogs.matmul_ogs(
            *(v, operand.weight, operand.bias),
            ogs.RoutingData(self.weights, self.counts, len(self.counts), k, self.blocks),
            ogs.GatherIndx(self.pairs, self.rows) if gather else None,
            ogs.ScatterIndx(self.rows, self.pairs) if scatter else None,
            operand.precision,
            **options,
        )

    def _ragged_matmul(
        self, v: Tensor, operand: Operand, k: int, gather: bool, scatter: bool, **options: Any
    ) -> Tensor:
        """Its scatter sums nothing, and leaves the rows of pairs that are not local unwritten."""
        out = part("matmul").matmul(
            *(v, operand.weight, operand.bias),
            a_ragged_metadata=self.blocks,
            gather_indx=self.pairs.clamp(min=0) // k if gather else None,
            scatter_indx=self.pairs if scatter else None,
            precision_config=operand.precision,
            **options,
        )
        if not scatter or gather:
            return out
        by_token = out.unflatten(0, (-1, k))
        is_local = (self.rows >= 0).view(-1, k, 1).expand_as(by_token)
        return part("reduce").reduce(by_token, dim=1, mask=is_local)[0]


@triton.jit
def _silu(gate_up: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(gate_up, (gate_up.shape[0], gate_up.shape[1] // 2, 2)))
    return activate(gate, up, (alpha, limit), "silu")


@triton.jit
def _gelu(gate_up: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(gate_up, (gate_up.shape[0], gate_up.shape[1] // 2, 2)))
    return activate(gate, up, (alpha, limit), "gelu")


def fused_activation(f: Activation) -> Any:
    """On interleaved gate and up. The library brings gpt-oss's, and takes any other as a function."""
    ogs = part(library.matmul_name())
    functions = {"silu": _silu, "gelu": _gelu, "swiglu_oai": part("swiglu").swiglu_fn}
    if (function := functions.get(f.name)) is None:
        raise Unsupported(f"the fused layer has no {f.name}")
    if f.parameters.get("beta", 1) != 1:
        raise Unsupported(f"the fused layer's {f.name} has a beta of 1; got {f.beta:g}")
    specs, arguments = (f.name, function, ("alpha", "limit")), (float(f.alpha), float(f.limit))
    if "reduction_n" in ogs.FnSpecs.__dataclass_fields__:
        return ogs.FusedActivation(ogs.FnSpecs(*specs, reduction_n=2), arguments)
    return ogs.FusedActivation(ogs.FnSpecs(*specs), arguments, 2)
