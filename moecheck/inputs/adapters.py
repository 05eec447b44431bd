"""One layer's expert adapters, read from their files into the slots of a problem."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.case_parts import AdapterFile
from moecheck.core.errors import InputError
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection
from moecheck.inputs.adapter_folder import AdapterFolder
from moecheck.inputs.adapter_layouts import Factor
from moecheck.inputs.adapter_terms import TermFinder


def first_common_layer(paths: Sequence[str]) -> int:
    if layers := set.intersection(*(AdapterFolder(path).expert_layers() for path in paths)):
        return min(layers)
    raise InputError("there is no layer in which all the adapters have expert tensors")


class StoredAdapter:
    """It is checked against the sizes of `case` from names and shapes alone. Every tensor is used or accounted for.

    `interleaved` says whether the rows of a fused gate_up alternate. None means only with gpt-oss's activation.
    """

    def __init__(self, file: AdapterFile, case: Case, interleaved: bool | None = None) -> None:
        self.file, self._case, self._folder = file, case, AdapterFolder(file.path)
        self._interleaved = case.activation == "swiglu_oai" if interleaved is None else interleaved
        finder = TermFinder(self._folder, file, case)
        tensors, self._left_out = self._folder.expert_tensors(file.layer)
        # Tinker writes empty tensors for a projection that the model lacks.
        self._tensors = [each for each in tensors if self._folder.shape(each.name) != (0,)]
        if not self._tensors:
            raise self._folder.error(f"has only empty expert tensors in layer {file.layer}")
        if empty := len(tensors) - len(self._tensors):
            self._left_out["empty placeholders"] = empty
        self._terms = finder.find(self._tensors)

    @property
    def rank(self) -> int:
        return max(each.rank for each in self._terms)

    @property
    def shares_a(self) -> bool:
        return self._case.gated and all(each.projection in ("gate_up", "down") for each in self._terms)

    def describe(self) -> str:
        layouts = " and ".join(sorted({each.layout for each in self._terms}))
        experts = {e for each in self._terms for e in each.experts(self._case.experts)}
        kinds = sorted({f"{each.projection} of rank {each.rank} ×{each.scale:.4g}" for each in self._terms})
        left_out = ", ".join(f"{count} of {what}" for what, count in sorted(self._left_out.items())) or "none"
        return (
            f"{len(self._tensors)} tensors of layer {self.file.layer} in {self.file.path} ({layouts}; "
            f"{len(experts)} of {self._case.experts} experts; {', '.join(kinds)}). Not used: {left_out}"
        )

    def fill(self, name: str, experts: Sequence[int], a: Tensor, b: Tensor) -> None:
        """Write that projection's factors for those experts into zeros of [experts, R, in] and [experts, out, R]."""
        for term in (each for each in self._terms if name in each.parts):
            rows = [row for row, e in enumerate(experts) if term.expert in (None, e)]
            if not rows:
                continue
            chosen = [experts[row] for row in rows]
            a_values, b_values = self._read(term.a, chosen), self._read(term.b, chosen).mT
            if term.projection == "gate_up":
                b_values = split_gate_up(b_values, self._interleaved)[name == "up"]
            a[rows, : term.rank] = a_values.to(a)
            b[rows, :, : term.rank] = (b_values * term.scale).to(b)

    def _read(self, factor: Factor, experts: list[int]) -> Tensor:
        """[experts, r, n] in float64."""
        tensor = self._folder.read(factor.name)
        if not tensor.is_floating_point() or not tensor.double().isfinite().all():
            raise self._folder.error(f"holds other values than finite floats in {factor.name}")
        return factor.by_expert(tensor.double(), self._case.experts)[experts]


def with_stored_adapters(
    stored: Sequence[StoredAdapter], experts: Sequence[int], dtype: torch.dtype, name: str, base: Projection
) -> Projection:
    """`base` with one slot for each adapter. What an adapter does not cover is zero."""
    (_, out, n), R = base.shape, max(each.rank for each in stored)
    a = torch.zeros(len(stored), len(experts), R, n, dtype=dtype, device=base.weight.device)
    b = a.new_zeros(len(stored), len(experts), out, R)
    for slot, each in enumerate(stored):
        each.fill(name, experts, a[slot], b[slot])
    return replace(base, lora_a=a, lora_b=b)
