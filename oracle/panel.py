"""A panel: the limits of every test for one set of tokens, learned from witnesses before any output is seen."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck import reference
from moecheck.oracle.directions import Directions, directions
from moecheck.oracle.pairs import Pairs
from moecheck.oracle.pieces import Subject
from moecheck.oracle.profile import histogram
from moecheck.oracle.rounding import Contract
from moecheck.oracle.statistics import Scores, element_limit, fit_limits, group_limits
from moecheck.oracle.witnesses import routing_weight_errors, witness_outputs

COLUMN_BLOCK = 16  # the narrowest tile of any matmul
_NO_TERM = 1e6  # a term this far below the noise is float64's rounding: that adapter is zero


@dataclass(frozen=True)
class Panel:
    truth: Tensor  # [T, H]
    sigma: Tensor  # [T, H]
    usable: Tensor  # [T] bool; false where a correct kernel might give infinity or NaN
    directions: Directions
    scaled: Tensor  # the directions over σ
    sets: Tensor  # [sets, T] as 0 or 1: all tokens, those of each slot, those of each expert
    set_names: tuple[str, ...]
    shares: Tensor  # [experts, T·k] as 0 or 1
    element_limit: float
    group_limits: tuple[Tensor, ...]  # of tokens, of sets, of column blocks
    fit_limits: tuple[Tensor, ...]  # of tokens, of sets, of experts' shares
    histogram: Tensor  # of the witnesses' z
    reach: Tensor  # [T, H]: the largest |z| of any witness

    @classmethod
    def convene(
        cls,
        p: Subject,
        truth: Tensor,
        budget: Tensor,
        contract: Contract,
        all_tokens: int,
        witnesses: Tensor | None = None,
    ) -> "Panel":
        """`p` may be some of `all_tokens` tokens, which share the false-alarm rate.

        `witnesses` are their outputs, if those are at hand. They are overwritten.
        """
        pairs = Pairs.of(p)
        if witnesses is None:
            witnesses = witness_outputs(p, contract)
        z = witnesses.sub_(truth[:, None].to(witnesses.dtype)).div_(budget[:, None].to(witnesses.dtype))
        widening = z.square().mean(1).sqrt().clamp(min=1)
        usable = (widening.isfinite() & budget.isfinite()).all(1)
        z = z.div_(widening[:, None]).masked_fill_(~usable[:, None, None], 0)
        sigma = (budget * widening).masked_fill_(~usable[:, None], 1)

        known = directions(p, pairs)
        scaled = (known.vectors / sigma[:, None]).masked_fill_(~usable[:, None, None], 0)
        sets, names, shares = _token_sets(p)

        by_token = z @ z.mT
        columns = _column_blocks(z).permute(2, 1, 0, 3).flatten(2)
        grams = (by_token, torch.tensordot(sets.to(z.dtype), by_token, 1), columns @ columns.mT)
        groups = (all_tokens, len(grams[1]), len(grams[2]))
        projections = _pooled((scaled.to(z.dtype) @ z.mT).double(), sets, shares)
        norms = _pooled(scaled.square().sum(2), sets, shares)
        fits = (all_tokens * scaled.shape[1], norms[1].numel(), norms[2].numel())
        # Rounded routing weights are most of the scatter along the output itself. But they are no matter of chance:
        # a kernel rounds them or does not. So they leave that scatter, and their true effect is allowed on top.
        # On the input their effect is not linear, and they stay in it.
        overlap = (scaled[:, -p.top_k :] * scaled[:, :1]).sum(2) * (not p.weight_on_input)
        drawn, nearest = routing_weight_errors(p, contract)
        projections[1][:, 0] -= sets @ (overlap[:, :, None] * drawn).sum(1)
        limits = tuple(map(fit_limits, projections, map(torch.sqrt, norms), fits))
        limits[1][:, 0] += (sets @ (overlap * nearest).sum(1)).abs()
        return cls(
            *(truth, sigma, usable, known, scaled, sets, names, shares),
            element_limit(all_tokens * p.hidden),
            tuple(map(group_limits, grams, groups)),
            limits,
            histogram(z),
            torch.maximum(z.amax(1), -z.amin(1)),
        )

    def z(self, output: Tensor) -> Tensor:
        return standardized(output, self.truth, self.sigma).masked_fill_(~self.usable[:, None], 0)

    def off_the_truth(self, z: Tensor) -> Tensor:
        """What is left of `z` once a scaling of each token's whole output is taken away."""
        along = torch.nn.functional.normalize(self.scaled[:, 0], dim=1)
        return z - along * (z * along).sum(1, keepdim=True)

    def adapter_error_seen(self, z: Tensor) -> float | None:
        """The least share by which any one projection's adapter term, made larger or smaller, would fail a fit."""
        chosen = [n for n, name in enumerate(self.directions.names) if name.endswith(".adapter")]
        scaled = self.scaled[:, chosen]
        slack = self.fit_limits[1][:, chosen] + (self.sets @ (scaled @ z[:, :, None])[:, :, 0]).abs()
        shares = (slack / (self.sets @ scaled.square().sum(2))).amin(0).tolist()
        return max((share for share in shares if share < _NO_TERM), default=None)

    def scores(self, z: Tensor) -> list[Scores]:
        """The tests of single tokens come first, and are the ones without `members`."""
        z2 = z.square()
        rows, columns = z2.sum(1), _column_blocks(z2.sum(0)).sum(1)
        by_token, by_set, by_column = (
            (total / limit).sqrt()
            for total, limit in zip((rows, self.sets @ rows, columns), self.group_limits, strict=True)
        )
        projections = _pooled((self.scaled @ z[:, :, None])[:, :, 0], self.sets, self.shares)
        token_fit, set_fit, share_fit = (
            each.abs() / limit for each, limit in zip(projections, self.fit_limits, strict=True)
        )
        sets, experts = self.sets.bool(), slice(len(self.sets) - len(self.shares), None)
        H = z.shape[1]
        blocks = tuple(f"columns {at}-{min(at + COLUMN_BLOCK, H) - 1}" for at in range(0, H, COLUMN_BLOCK))
        found = [
            Scores("element", z.abs().amax(1) / self.element_limit),
            Scores("row", by_token),
            Scores("row fit", token_fit.amax(1)),
            Scores("group", by_set, sets, self.set_names),
            Scores("columns", by_column, sets[:1].expand(len(blocks), -1), blocks),
            Scores("fit", set_fit.amax(1), sets, self.set_names),
            Scores("share fit", share_fit, sets[experts], self.set_names[experts]),
        ]
        # An output's own NaN is a huge z by now. So a NaN here is ours, and `is_sound` keeps it from passing.
        return [replace(each, ratios=each.ratios.nan_to_num(0, 1e100)) for each in found]

    @property
    def is_sound(self) -> bool:
        """Whether every test has a finite limit. One that has none rejects nothing."""
        return all(bool(each.isfinite().all()) for each in (*self.group_limits, *self.fit_limits))


def standardized(output: Tensor, truth: Tensor, sigma: Tensor) -> Tensor:
    """z, with NaN and anything absurd cut to a size that can still be squared and summed."""
    return ((output.double() - truth) / sigma).nan_to_num_(1e100).clamp_(-1e100, 1e100)


def _token_sets(p: Subject) -> tuple[Tensor, tuple[str, ...], Tensor]:
    slots = reference.token_slots(p.token_slot, p.slot_enabled)
    ids = torch.where(reference.local_ids(p.topk_ids, p.expert_map) >= 0, p.topk_ids, -1)
    used_slots, used_experts = slots.unique(), ids[ids >= 0].unique()
    of_expert = ids == used_experts[:, None, None]
    sets = torch.cat([torch.ones_like(slots, dtype=torch.bool)[None], slots == used_slots[:, None], of_expert.any(2)])
    names = ["all tokens"]
    names += ["base tokens" if s < 0 else f"the tokens of adapter slot {s}" for s in used_slots.tolist()]
    names += [f"the tokens of expert {e}" for e in used_experts.tolist()]
    return sets.double(), tuple(names), of_expert.flatten(1).double()


def _pooled(per_token: Tensor, sets: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[T, named + k, ...] as it is; its named part summed over each set; its shares summed over each expert."""
    named = per_token.shape[1] - shares.shape[1] // len(per_token)
    by_set = torch.tensordot(sets, per_token[:, :named], 1)
    return per_token, by_set, torch.tensordot(shares, per_token[:, named:].flatten(0, 1), 1)


def _column_blocks(values: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % COLUMN_BLOCK))
    return padded.unflatten(-1, (-1, COLUMN_BLOCK))
