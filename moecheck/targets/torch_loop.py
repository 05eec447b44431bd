"""The layer as most model code has it: an eager loop over experts, in the dtype of `x`."""

import torch
from torch import Tensor

from moecheck.core.problem import Problem, Projection
from moecheck.core.target import PreparedTarget

_DECODED_AT_ONCE = 2**17  # elements


class TorchLoop:
    """Holds dequantized weights, so that a call pays for matmuls and not for decoding."""

    def __init__(self, p: Problem) -> None:
        self._weights = {name: _dense(q, p.x.dtype) for name, q in p.projections.items()}
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        self._projections = p.projections

    def __call__(self, p: Problem) -> Tensor:
        experts = p.topk_ids if p.expert_map is None else p.expert_map[p.topk_ids]
        enabled = [slot for slot, on in enumerate(p.slot_enabled.tolist()) if on]
        out = torch.zeros_like(p.x)
        for e in experts[experts >= 0].unique().tolist():
            token, choice = torch.where(experts == e)
            slots = p.token_slot[token]
            present = slots.unique().tolist() if enabled else []
            rows = {slot: torch.where(slots == slot)[0] for slot in present if slot in enabled}
            x = p.x[token]
            hidden = p.activation(self._project("gate", e, x, rows), self._project("up", e, x, rows))
            weights = p.topk_weights[token, choice, None].to(x.dtype)
            out.index_add_(0, token, self._project("down", e, hidden, rows) * weights)
        return out

    def _project(self, name: str, e: int, v: Tensor, rows: dict[int, Tensor]) -> Tensor:
        q = self._projections[name]
        out = torch.nn.functional.linear(v, self._weights[name][e], None if q.bias is None else q.bias[e])
        if q.lora_a is not None and q.lora_b is not None:
            for slot, mine in rows.items():
                out.index_add_(0, mine, v[mine] @ q.lora_a[slot, e].T @ q.lora_b[slot, e].T)
        return out


def _dense(q: Projection, dtype: torch.dtype) -> list[Tensor]:
    if q.format == "plain":
        return list(q.weight)
    E, N, K = q.shape
    step = max(1, _DECODED_AT_ONCE // (N * K))
    return [each for first in range(0, E, step) for each in q.dense(slice(first, first + step)).to(dtype)]


TARGET = PreparedTarget(TorchLoop)
