"""Comparing the weights that an engine holds with those in the files, to tell its loader from its kernel."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.dtypes import dtype_name
from moecheck.core.problem import Problem, Projection

_REQUANTIZED = 0.25  # of a weight's norm. Four bits lose up to 0.15 of it, and unrelated weights differ by 1.4
_SIZE_WITHIN = 0.02  # of an adapter. Storing and merging it in 16 bits changes that by less


def how_they_differ(held: dict[str, Projection], p: Problem, slot: int, names: Sequence[str]) -> str:
    """A sentence, or none if they agree. `held` has the local experts of `p`, with `slot` merged in.

    `names` are those of the problem's slots.
    """
    if held.keys() != p.projections.keys() or any(held[name].shape != q.shape for name, q in p.projections.items()):
        return "The engine's weights have other shapes than the checkpoint's."
    found = {name: _difference(held[name], name, p, slot, names) for name in held}
    by_words: dict[str, list[str]] = {}
    for name, words in found.items():
        by_words.setdefault(words, []).append(name)
    sentences = [f"For {' and '.join(where)}, the engine holds {words}." for words, where in by_words.items() if words]
    return " ".join(sentences)


def with_held_weights(p: Problem, held: dict[str, Projection]) -> Problem:
    bare = p.without_adapters()
    return bare.with_projections(lambda name, q: replace(held[name], input_quantization=q.input_quantization))


def _difference(held: Projection, name: str, p: Problem, slot: int, names: Sequence[str]) -> str:
    """It completes "the engine holds …". Experts are compared one at a time, since each may be large."""
    q, other = p.projections[name], p.projections.get({"gate": "up", "up": "gate"}.get(name, ""))
    found = (_of_expert(held.dense(e), q, other, e, slot, names, p.x.dtype) for e in range(q.shape[0]))
    if words := next(filter(None, found), ""):
        return words
    theirs, ours = (torch.zeros(q.shape[:2]) if each is None else each.float().cpu() for each in (held.bias, q.bias))
    return "" if _is_rounding(theirs - ours, ours, p.x.dtype) else "another bias"


def _of_expert(
    held: Tensor, q: Projection, other: Projection | None, e: int, slot: int, names: Sequence[str], dtype: torch.dtype
) -> str:
    """`other` is up for gate, and gate for up."""
    base, own = q.dense(e), _delta(q, e, slot)
    if _is_rounding(held - base.to(dtype), base, torch.float32):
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
