"""The oracle's one grouped matmul: each pair's row times the matrix of its expert, or of its expert and slot."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.chunks import BATCH_ELEMENTS, KEPT_ELEMENTS
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Projection

Product = Callable[[Tensor, Tensor], Tensor]  # as `torch.bmm`, of rows [G, M·copies, K] and matrices [G, K, N]
_FREE_PRODUCTS = 2**18  # for each copy: padding that takes less time than one more batch would


def times_squares(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(rows, matrices.square())


class Batches:
    """Groups of rows, from the largest on, padded to one length for as long as that adds less than half."""

    def __init__(self, groups: Tensor, matrix_elements: int) -> None:
        """`groups` [P] has −1 for a row in none, whose result is zero."""
        device, keys = groups.device, groups.cpu().numpy()
        order = np.argsort(keys, kind="stable")[(keys < 0).sum() :]
        ids, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        waiting, places, done = np.argsort(-counts, kind="stable"), np.full(len(keys), -1), 0
        most = max(1, BATCH_ELEMENTS.get(device.type, BATCH_ELEMENTS["cpu"]) // matrix_elements)
        self.batches: list[tuple[Tensor, Tensor]] = []  # the groups [G] of each, and their rows [G·M]
        while len(waiting):
            sizes = counts[waiting[:most]]
            fits = sizes[0] * np.arange(1, len(sizes) + 1) <= 1.5 * sizes.cumsum() + _FREE_PRODUCTS / matrix_elements
            chosen, waiting = np.split(waiting, [np.logical_and.accumulate(fits).sum()])
            rows = order[starts[chosen, None] + np.minimum(np.arange(sizes[0]), counts[chosen, None] - 1)].ravel()
            places[rows] = done + np.arange(rows.size)
            done += rows.size
            self.batches.append((torch.from_numpy(ids[chosen]).to(device), torch.from_numpy(rows).to(device)))
        self.elements = len(ids) * matrix_elements
        self.in_none = groups[:, None, None] < 0
        self.needs_zeros = len(order) < len(keys) or not done
        self.places = torch.from_numpy(places % (done + 1)).to(device)  # of each row, among the batches' results


@dataclass(frozen=True, eq=False)
class Matmul:
    projection: str
    factor: Literal["weight", "a", "b", "merged"]  # W, A, B, or W + B·A
    shape: tuple[int, int]  # N, K
    batches: Callable[[], Batches]
    decode: Callable[[Tensor], Tensor]  # groups to their matrices in float64
    quantization: InputQuantization | None = None  # of its inputs
    is_last: bool = False  # whether its result reaches the output through no other matmul
    merged: "Matmul | None" = None  # of a weight with adapters
    _decoded: dict[int, Tensor] = field(default_factory=dict)

    @property
    def fp8_inputs(self) -> InputQuantization | None:
        """Their rule, if its codes are FP8."""
        return self.quantization if self.quantization and self.quantization.codes in ("fp8", "fnuz") else None

    def __call__(self, *jobs: tuple[Tensor, Product]) -> list[Tensor]:
        """Each of the inputs [P, copies, K] to [P, copies, N], in one pass over the matrices."""
        plan, (N, K) = self.batches(), self.shape
        results: list[list[Tensor]] = [[] for _ in jobs]
        for number, (groups, rows) in enumerate(plan.batches):
            decoded = self._decoded if plan.elements <= KEPT_ELEMENTS // 4 else {}
            if number not in decoded:
                decoded[number] = self.decode(groups).mT
            matrices = decoded[number].to(jobs[0][0].dtype)
            for (v, product), parts in zip(jobs, results, strict=True):
                padded = v.index_select(0, rows).view(groups.shape[0], -1, K)
                parts.append(product(padded, matrices).view(-1, v.shape[1], N))
        for (v, _), parts in zip(jobs, results, strict=True):
            if plan.needs_zeros:
                parts.append(v.new_zeros(1, v.shape[1], N))
            parts[:] = [(torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, plan.places)]
        return [parts[0] for parts in results]


def matmuls_of(
    projections: dict[str, Projection], fp8_activations: bool, expert: Tensor, slot: Tensor
) -> dict[tuple[str, str], Matmul]:
    """For pairs with those local experts and slots, [P]."""
    E = max((q.shape[0] for q in projections.values()), default=0)
    by_expert = functools.cache(lambda size: Batches(expert, size))
    by_adapter = functools.cache(lambda size: Batches(torch.where(slot >= 0, slot * E + expert, -1), size))

    def of_projection(name: str, q: Projection) -> Iterator[Matmul]:
        (_, N, K), R, is_last = q.shape, q.rank, name == "down" or "down" not in projections
        weight = functools.partial(reference.weight, q)
        merged = None
        if R:
            a, b = (lambda at, of=of: of[at // E, at % E].double() for of in (q.lora_a, q.lora_b))
            yield Matmul(name, "a", (R, K), lambda: by_adapter(R * max(N, K)), a)
            yield Matmul(name, "b", (N, R), lambda: by_adapter(R * max(N, K)), b)
            merged = Matmul(name, "merged", (N, K), lambda: by_adapter(N * K), lambda g: weight(g % E) + b(g) @ a(g))
        rule = q.input_quantization or (q.fp8_inputs if fp8_activations else None)
        yield Matmul(name, "weight", (N, K), lambda: by_expert(N * K), weight, rule, is_last, merged)

    return {(name, each.factor): each for name, q in projections.items() for each in of_projection(name, q)}
