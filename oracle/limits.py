"""The limit of every test on one set of tokens, learned from witnesses before any output is seen.

A group test bounds Σz², and a fit z·d along a direction d. All 64 witnesses give the limits themselves. A few give
lower bounds on them, which an output that is plainly right stays under.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.core.chunks import WITNESSES
from moecheck.oracle import statistics
from moecheck.oracle.directions import Directions, directions
from moecheck.oracle.formula import ROUTING_WEIGHT, outputs
from moecheck.oracle.profile import histogram
from moecheck.oracle.rounding import Contract
from moecheck.oracle.statistics import Scores
from moecheck.oracle.subject import Subject
from moecheck.oracle.witnesses import Witnesses

COLUMN_BLOCK = 16  # the narrowest tile of any matmul
_NO_TERM = 1e6  # a term this far below the noise is float64's rounding: that adapter is zero
# The rms of 8 samples is over twice the true one once in 10,000 times, and under 1/1.7 of it once in 20.
_FEW_AT_LEAST, _FEW_AT_MOST = 1 / 2, 1.7


class Groups(NamedTuple):
    tokens: Tensor
    sets: Tensor  # of all tokens, of those of each slot, and of those of each expert
    columns: Tensor  # of each block of them


class Fits(NamedTuple):
    tokens: Tensor  # [T, directions]
    sets: Tensor  # [sets, directions but the experts' shares]
    shares: Tensor  # [experts]


@dataclass(frozen=True)
class Limits:
    truth: Tensor  # [T, H]
    sigma: Tensor  # [T, H]
    usable: Tensor  # [T] bool; false where a correct kernel might give infinity or NaN
    directions: Directions
    scaled: Tensor  # the directions over σ
    sets: Tensor  # [sets, T] as 0 or 1
    set_names: tuple[str, ...]
    shares: Tensor  # [experts, T·k] as 0 or 1
    element: float
    groups: Groups
    fits: Fits
    middle: Tensor  # [sets]: what the fit along the output itself is centred on
    most_set_fits: Tensor  # what `fits.sets` is at most, with all witnesses
    histogram: Tensor  # of the witnesses' z
    reach: Tensor  # [T, H]: the largest |z| of any witness

    @classmethod
    def of(
        cls, s: Subject, truth: Tensor, budget: Tensor, contract: Contract, all_tokens: int, drawn: Tensor | None = None
    ) -> "Limits":
        """`s` may be some of `all_tokens` tokens, which share the false-alarm rate.

        `drawn` [T, W, H] are the witnesses' outputs, which it overwrites. By default it calls all.
        """
        how = Witnesses(contract, s.x.device, WITNESSES if drawn is None else drawn.shape[1])
        drawn, are_few, H = outputs(s, how) if drawn is None else drawn, how.copies < WITNESSES, s.hidden
        z = drawn.contiguous().sub_(truth[:, None].to(how.dtype)).div_(budget[:, None].to(how.dtype))
        least, most = (_FEW_AT_LEAST, _FEW_AT_MOST) if are_few else (1, 1)
        squares = z.square().mean(1)
        if squares.isinf().any():  # with routing weights of zero a token has next to no budget, and z² passes float32
            squares = z.double().square_().mean(1)
        widening = squares.sqrt_().mul_(least).clamp_(min=1).to(z.dtype)
        z, sigma, known = z.div_(widening[:, None]), budget * widening, directions(s)
        usable = sigma.isfinite().all(1)
        scaled = known.scaled(sigma)
        if not usable.all():
            z[~usable], scaled[~usable], sigma = 0, 0, sigma.masked_fill(~usable[:, None], 1)
        sets, names, shares = _token_sets(s)

        counts = (all_tokens, len(sets), -(-H // COLUMN_BLOCK))
        if are_few:
            means = _grouped(z.square().mean(1).double(), sets)
            elements: list[Tensor | int] = [H, H * sets.sum(1), s.tokens * COLUMN_BLOCK]
            groups = Groups(*map(statistics.least_group_limits, means, elements, counts))
        else:
            by_token, columns = z @ z.mT, _column_blocks(z).permute(2, 1, 0, 3).flatten(2)
            grams = (by_token, torch.tensordot(sets.to(z.dtype), by_token, 1), columns @ columns.mT)
            groups = Groups(*map(statistics.group_limits, grams, counts))

        along = _pooled((scaled.to(z.dtype) @ z.mT).double(), sets, shares)
        norms = Fits(*map(torch.sqrt, _pooled(scaled.square().sum(2), sets, shares)))
        # Rounded routing weights are most of the scatter along the output itself. But they are no matter of chance:
        # a kernel rounds them or does not. So they leave that scatter, and the limit spans both outcomes.
        # On the input their effect is not linear, and they stay in it.
        overlap = (scaled[:, -s.top_k :] * scaled[:, :1]).sum(2) * (s.weighted != "input")
        weights = s.topk_weights.double()[:, :, None]
        in_witnesses = how.round(ROUTING_WEIGHT, weights.to(how.dtype)[..., None])[..., 0] / weights - 1
        in_kernels = weights.to(contract.format_at("routing_weight")) / weights - 1
        along.sets[:, 0] -= sets @ (overlap[:, :, None] * in_witnesses.nan_to_num(0, 0, 0)).sum(1)
        scatter = Fits(*(each.square().mean(-1).sqrt() * least for each in along))
        counts = (all_tokens * scaled.shape[1], 2 * norms.sets.numel(), norms.shares.numel())
        fits = Fits(*map(statistics.fit_limits, scatter, norms, counts))
        middle = sets @ (overlap * in_kernels[..., 0].nan_to_num(0, 0, 0)).sum(1) / 2
        # A bias mostly shows best on all tokens together. So that set has half the sets' rate, and the others the rest.
        fits.sets[0] = statistics.fit_limits(scatter.sets[0], norms.sets[0], 2 * len(norms.sets[0]))
        fits.sets[:, 0] += middle.abs()
        return cls(
            truth=truth,
            sigma=sigma,
            usable=usable,
            directions=known,
            scaled=scaled,
            sets=sets,
            set_names=names,
            shares=shares,
            element=statistics.element_limit(all_tokens * H),
            groups=groups,
            fits=fits,
            middle=middle,
            most_set_fits=statistics.fit_limits(scatter.sets * (most / least), norms.sets, counts[1]),
            histogram=histogram(z),
            # The largest of n Gaussian errors grows as √(ln n), and a token's H are at least so many.
            reach=z.abs().amax(1) * math.sqrt(math.log(WITNESSES * H) / math.log(how.copies * H)),
        )

    def z(self, output: Tensor) -> Tensor:
        return standardized(output, self.truth, self.sigma).masked_fill_(~self.usable[:, None], 0)

    def off_the_truth(self, z: Tensor) -> Tensor:
        """What is left of `z` once a scaling of each token's whole output is taken away."""
        along = torch.nn.functional.normalize(self.scaled[:, 0], dim=1)
        return z - along * (z * along).sum(1, keepdim=True)

    def adapter_error_seen(self, z: Tensor) -> float | None:
        """The least share by which any one projection's adapter term, made larger or smaller, would fail a fit."""
        adapters, free = sum(term.kind == "adapter" for term in self.directions.terms), self.directions.drifts.shape[1]
        chosen = slice(1, 1 + free + adapters)
        scaled = self.scaled[:, chosen]
        slack = self.most_set_fits[:, chosen] + (self.sets @ (scaled @ z[:, :, None])[:, :, 0]).abs()
        shares = (slack / (self.sets @ scaled.square().sum(2))).amin(0)
        shares = torch.cat([torch.minimum(shares[:free], shares[free : 2 * free]), shares[2 * free :]])
        return max((share for share in shares.tolist() if share < _NO_TERM), default=None)

    def scores(self, z: Tensor) -> list[Scores]:
        """The tests of single tokens come first, and are the ones without `members`."""
        totals = _grouped(z.square(), self.sets)
        along = _pooled((self.scaled @ z[:, :, None])[:, :, 0], self.sets, self.shares)
        along.sets[:, 0] -= self.middle
        groups = Groups(*((total / limit).sqrt() for total, limit in zip(totals, self.groups, strict=True)))
        fits = Fits(*(each.abs() / limit for each, limit in zip(along, self.fits, strict=True)))
        sets, experts, H = self.sets.bool(), slice(len(self.sets) - len(self.shares), None), z.shape[1]
        blocks = tuple(f"columns {at}-{min(at + COLUMN_BLOCK, H) - 1}" for at in range(0, H, COLUMN_BLOCK))
        found = [
            Scores("element", z.abs().amax(1) / self.element),
            Scores("row", groups.tokens),
            Scores("row fit", fits.tokens.amax(1)),
            Scores("group", groups.sets, sets, self.set_names),
            Scores("columns", groups.columns, sets[:1].expand(len(blocks), -1), blocks),
            Scores("fit", fits.sets.amax(1), sets, self.set_names),
            Scores("share fit", fits.shares, sets[experts], self.set_names[experts]),
        ]
        # An output's own NaN is a huge z by now. So a NaN here is ours, and `is_sound` keeps it from passing.
        return [replace(each, ratios=each.ratios.nan_to_num(0, 1e100)) for each in found]

    @property
    def is_sound(self) -> bool:
        """Whether every test has a finite limit. One that has none rejects nothing."""
        return math.isfinite(sum(float(each.sum()) for each in (*self.groups, *self.fits)))


def standardized(output: Tensor, truth: Tensor, sigma: Tensor) -> Tensor:
    """z, with NaN and anything absurd cut to a size that can still be squared and summed."""
    return ((output.double() - truth) / sigma).nan_to_num_(1e100).clamp_(-1e100, 1e100)


def _token_sets(s: Subject) -> tuple[Tensor, tuple[str, ...], Tensor]:
    slots, ids = s.slots, s.global_ids
    used_slots, used_experts = slots.unique(), ids[s.pairs].unique()
    of_expert = ids == used_experts[:, None, None]
    sets = torch.cat([torch.ones_like(slots, dtype=torch.bool)[None], slots == used_slots[:, None], of_expert.any(2)])
    names = [f"all {s.row}s"]
    names += [f"base {s.row}s" if n < 0 else f"the {s.row}s of adapter slot {n}" for n in used_slots.tolist()]
    names += [f"the {s.row}s of expert {e}" for e in used_experts.tolist()]
    return sets.double(), tuple(names), of_expert.flatten(1).double()


def _grouped(squares: Tensor, sets: Tensor) -> Groups:
    """The sums of [T, H]."""
    return Groups(rows := squares.sum(1), sets @ rows, _column_blocks(squares.sum(0)).sum(1))


def _pooled(per_token: Tensor, sets: Tensor, shares: Tensor) -> Fits:
    """[T, named + k, ...] as it is; its named part summed over each set; its shares summed over each expert."""
    named = per_token.shape[1] - shares.shape[1] // len(per_token)
    by_set = torch.tensordot(sets, per_token[:, :named], 1)
    return Fits(per_token, by_set, torch.tensordot(shares, per_token[:, named:].flatten(0, 1), 1))


def _column_blocks(values: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % COLUMN_BLOCK))
    return padded.unflatten(-1, (-1, COLUMN_BLOCK))
