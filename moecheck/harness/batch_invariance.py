"""The promise that a token's bits are the same in any batch. Other batches are made of a case's own tokens."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.input_quantization import RULES
from moecheck.core.supports import Supports
from moecheck.oracle.verdict import name_indices

# Kernels change tiles at powers of two. These are just past every second one, and a case's own size lies between.
_SIZES = (3, 17, 65, 257, 1031, 4099, 16411)
# Of a batch that is larger than the case: its tokens, and the elements of its widest tensor. The interpreter is slow,
# and the memory estimate's fixed part must hold it.
_MOST_TOKENS, _MOST_ELEMENTS = {"cpu": 257, "cuda": 4099}, 2**19
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def why_unchecked(case: Case) -> str:
    """Empty if the promise is checked on this case."""
    if case.split is not None:
        return "Batch invariance was not checked on parallel splits"
    if case.input_quantization in RULES and RULES[case.input_quantization].scaling == "tensor":
        return "Batch invariance was not checked where the whole batch shares a scale, which rules it out"
    return ""


def other_batches(case: Case, tokens: int, supports: Supports, device_type: str) -> Iterator[tuple[str, Tensor]]:
    """Each as words and as ascending indices into the problem's `tokens`."""
    width = max(case.top_k * max(case.hidden, case.intermediate, case.rank), case.experts, case.shared_intermediate)
    if case.stage == "masked":
        width = max(width, case.experts * case.hidden)
    most = min(_MOST_TOKENS[device_type], _MOST_ELEMENTS // width)
    batches = []
    if tokens > 1:
        batches += [("alone", torch.tensor([token])) for token in (0, tokens - 1)]
        batches.append(("beside other tokens", (torch.arange(tokens) | 1).clamp(max=tokens - 1)))
    for size in _SIZES if tokens else ():
        if size < tokens or tokens < size <= most:
            batches.append((f"in a batch of {size:,}", (torch.arange(1, size + 1) * tokens - 1) // size))
    yield from (each for each in batches if not supports.refusal(replace(case, tokens=len(each[1]))))


def departure(own: list[Tensor], other: list[Tensor], tokens: Tensor, words: str) -> str:
    """A sentence, unless the rows `other` have the bits that `own` has for those tokens. All NaNs count as one."""
    changed, elements, largest = torch.zeros_like(tokens, dtype=torch.bool), 0, 0.0
    for all_rows, found in zip(own, other, strict=True):
        wanted, as_integers = all_rows[tokens], _SAME_WIDTH[found.element_size()]
        differs = (wanted.view(as_integers) != found.view(as_integers)) & ~(wanted.isnan() & found.isnan())
        if differs.any():
            changed, elements = changed | differs.flatten(1).any(1), elements + int(differs.sum())
            gaps = (wanted[differs].double() - found[differs].double()).abs()
            largest = max(largest, float(gaps.nan_to_num(torch.inf, torch.inf).max()))
    if not elements:
        return ""
    named = tokens[changed].unique().tolist()
    who = f"tokens {name_indices(named)} have" if len(named) > 1 else f"token {named[0]} has"
    return (
        f"The target promises batch invariance, but {who} other bits {words} than in the case's batch of "
        f"{len(own[0]):,}: {elements:,} elements of that batch differ, by up to {largest:.2g}."
    )
