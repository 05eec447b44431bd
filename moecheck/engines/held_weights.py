"""Comparing the weights that an engine holds with those in the files, to tell its loader from its kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.dtypes import dtype_name
from moecheck.core.errors import InputError
from moecheck.core.problem import Problem, Projection
from moecheck.engines.calls import Held

_REQUANTIZED = 0.25  # of a weight's norm. Four bits lose up to 0.15 of it, and unrelated weights differ by 1.4
_SIZE_WITHIN = 0.02  # of an adapter. Storing and merging it in 16 bits changes that by less


def with_held_weights(p: Problem, held: Held) -> Problem:
    """All its tokens get the one adapter. Base weights that could not be read stay those of `p`."""
    base = held.base or p.without_adapters().projections
    if base.keys() != p.projections.keys() or any(base[name].shape != q.shape for name, q in p.projections.items()):
        raise InputError("The engine's weights have other shapes than the checkpoint's.")
    theirs: dict[str, Any] = dict(base)
    for name, (a, b) in held.factors.items():
        theirs[name] = replace(base[name], lora_a=a[None], lora_b=b[None])
    slots = int(bool(held.factors))
    return replace(
        p,
        **theirs,
        fp8_activations=False,
        token_slot=torch.full_like(p.token_slot, slots - 1),
        slot_enabled=p.slot_enabled.new_ones(slots),
    )


def how_they_differ(held: Problem, p: Problem, slot: int, names: Sequence[str]) -> str:
    """A sentence, or none if they agree. `held` stands for `slot` of `p`, and `names` are those of its slots."""
    found = {name: _difference(q, name, p, slot, names) for name, q in held.projections.items()}
    by_words: dict[str, list[str]] = {}
    for name, words in found.items():
        by_words.setdefault(words, []).append(name)
    listed = {words: " and ".join(where).replace(" and ", ", ", len(where) - 2) for words, where in by_words.items()}
    return " ".join(f"For {where}, the engine holds {words}." for words, where in listed.items() if words)


def _difference(held: Projection, name: str, p: Problem, slot: int, names: Sequence[str]) -> str:
    """It completes "the engine holds …". Experts are compared one at a time, since each may be large."""
    q, other = p.projections[name], p.projections.get({"gate": "up", "up": "gate"}.get(name, ""))
    merged = (held.dense(e) + _delta(held, e, 0) for e in range(q.shape[0]))
    found = (_of_expert(weight, q, other, e, slot, names, p.x.dtype) for e, weight in enumerate(merged))
    if words := next(filter(None, found), ""):
        return words
    theirs, ours = (torch.zeros(q.shape[:2]) if each is None else each.float().cpu() for each in (held.bias, q.bias))
    if not _is_rounding(theirs - ours, ours, p.x.dtype):
        return "another bias"
    scales = [each.input_quantization.scale if each.input_quantization else None for each in (held, q)]
    is_other = scales[0] and scales[1] and not math.isclose(scales[0], scales[1], rel_tol=1e-5)
    return "another scale for the inputs" if is_other else ""


def _of_expert(
    held: Tensor, q: Projection, other: Projection | None, e: int, slot: int, names: Sequence[str], dtype: torch.dtype
) -> str:
    """`other` is up for gate, and gate for up."""
    base, own = q.dense(e), _delta(q, e, slot)
    if any(_is_rounding(held - each, base, torch.float32) for each in (base, base.to(dtype))):
        return "no adapter" if own.any() else ""
    beyond = held - base
    size, rest = _fit(beyond, own)
    if _is_rounding(rest, held, dtype) and abs(size) > _SIZE_WITHIN:
        if abs(size - 1) < _SIZE_WITHIN:
            return ""
        if abs(size - _fit((base + own).to(dtype) - base, own)[0]) < _SIZE_WITHIN:
            return f"a part of the adapter, whose rest was rounded away in merging it into {dtype_name(dtype)}"
    rivals = {f"the adapter {each}": _delta(q, e, number) for number, each in enumerate(names) if number != slot}
    if other is not None:
        rivals["the adapter with gate and up swapped"] = _delta(other, e, slot)
        rivals["the weights with gate and up swapped"] = other.dense(e) - base + own
        rivals["gate and up swapped"] = other.dense(e) - base + _delta(other, e, slot)
    left = {words: (beyond - delta).norm() for words, delta in rivals.items() if _fit(beyond, delta)[0] > 1 / 2}
    if left and left[best := min(left, key=left.__getitem__)] <= min(_rounding(held, dtype), rest.norm()):
        return best
    if _is_rounding(rest, held, dtype) and abs(size) > _SIZE_WITHIN:
        return f"the adapter times {size:.2g}"
    squares = torch.linalg.svdvals(rest).square()
    if squares[: len(squares) // 4].sum() > 0.9 * squares.sum():  # those of noise hold about 0.6
        return "an adapter that is none of those given"
    if not _is_rounding(rest, held, dtype) and (share := float(rest.norm() / base.norm())) < _REQUANTIZED:
        return f"weights that are {share:.0%} off the checkpoint's, as after requantizing"
    return "other weights than the checkpoint's"


def _delta(q: Projection, e: int, slot: int) -> Tensor:
    if slot < 0 or q.lora_a is None or q.lora_b is None:
        return torch.zeros(q.shape[1:], device=q.weight.device)
    return q.lora_b[slot, e].float() @ q.lora_a[slot, e].float()


def _fit(values: Tensor, along: Tensor) -> tuple[float, Tensor]:
    """The multiple of `along` that is nearest `values`, and what is left."""
    size = float((values * along).sum() / along.square().sum()) if along.any() else 0.0
    return size, values - size * along


def _rounding(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Loading and merging may each round once or twice, by a third of `eps` in the mean."""
    return weights.norm() * max(torch.finfo(dtype).eps, 1e-5)


def _is_rounding(error: Tensor, weights: Tensor, dtype: torch.dtype) -> bool:
    return bool(error.norm() <= _rounding(weights, dtype))
