"""Listing the sets of experts that rounding allows a token, where near-ties leave more than one."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.oracle.routing_slack import RoutingSlack
from moecheck.reference.routing import group_merits

MOST_CHOICES = 128  # of one token


class Choices(NamedTuple):
    """A token is tied if it has an expert that is possible but not sure, and crowded if it has too many to list."""

    tokens: Tensor  # [n]: a tied token, once for each of its sets
    ids: Tensor  # [n, k]
    is_crowded: Tensor  # [T]
    is_sure: Tensor  # [T, E]: in every set of the token
    is_possible: Tensor  # [T, E]: false of experts that are in none


def allowed_choices(slack: RoutingSlack, is_wanted: Tensor) -> Choices:
    """For the tokens that `is_wanted` [T] marks."""
    router, low, high = slack.problem.router, slack.low, slack.high
    if slack.problem.expert_table is not None:
        none, nowhere = low.new_zeros(0, router.top_k, dtype=torch.long), torch.zeros_like(low, dtype=torch.bool)
        return Choices(none[:, 0], none, nowhere[:, 0], nowhere, nowhere)
    if router.groups == 1:
        group_low = group_high = low.new_zeros(len(low), 1)
    else:
        group_low, group_high = group_merits(router, low), group_merits(router, high)
    group = torch.arange(low.shape[1], device=low.device) // (low.shape[1] // router.groups)
    always_compete, may_compete = (each[:, group] for each in _certainty(group_low, group_high, router.top_groups))
    is_sure, is_possible = _certainty(_only(low, always_compete), _only(high, may_compete), router.top_k)
    is_possible &= may_compete
    tied = torch.where(is_wanted & (is_possible & ~is_sure).any(1))[0]

    rows, kept, too_many_groups = _top_sets(group_low[tied], group_high[tied], router.top_groups)
    tokens, compete = tied[rows], (group[:, None] == kept[:, None]).any(2)
    rows, ids, too_many_experts = _top_sets(_only(low[tokens], compete), _only(high[tokens], compete), router.top_k)
    listed = torch.cat([tokens[rows, None], ids.sort(1).values], 1)
    listed = listed.unique(dim=0) if len(listed) else listed
    is_crowded = torch.bincount(listed[:, 0], minlength=len(low)) > MOST_CHOICES
    is_crowded[tied[too_many_groups]] = is_crowded[tokens[too_many_experts]] = True
    listed = listed[~is_crowded[listed[:, 0]]]
    return Choices(listed[:, 0], listed[:, 1:], is_crowded, is_sure, is_possible)


def _only(merits: Tensor, compete: Tensor) -> Tensor:
    return merits.masked_fill(~compete, -math.inf)


def _certainty(low: Tensor, high: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Which are among the k best of their row for all values within the bounds, and which for some."""
    next_high = torch.nn.functional.pad(high, (0, 1), value=-math.inf).topk(k + 1).values[:, -1:]
    return low > next_high, high >= low.topk(k).values[:, -1:]


def _top_sets(low: Tensor, high: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each set that may be the k best of a row: the row [n] and the set [n, k]. Then the rows that have too many."""
    is_sure, is_possible = _certainty(low, high, k)
    is_open = is_possible & ~is_sure
    open_counts, places_left = is_open.sum(1), k - is_sure.sum(1)
    all_rows, all_sets = [open_counts[:0]], [open_counts.new_zeros(0, k)]
    has_too_many = torch.zeros_like(open_counts, dtype=torch.bool)
    for n, places in sorted(set(zip(open_counts.tolist(), places_left.tolist(), strict=True))):
        rows = torch.where((open_counts == n) & (places_left == places))[0]
        if math.comb(n, places) > MOST_CHOICES:
            has_too_many[rows] = True
            continue
        sure = torch.where(is_sure[rows])[1].view(len(rows), k - places)
        candidates = torch.where(is_open[rows])[1].view(len(rows), n)
        orders = [(*pick, *set(range(n)).difference(pick)) for pick in itertools.combinations(range(n), places)]
        taken, passed_over = candidates[:, rows.new_tensor(orders)].split([places, n - places], 2)
        is_allowed = torch.ones(taken.shape[:2], dtype=torch.bool, device=low.device)
        if 0 < places < n:
            row = rows[:, None, None]
            is_allowed = high[row, taken].amin(2) >= low[row, passed_over].amax(2)
        all_rows.append(rows[:, None].expand_as(is_allowed)[is_allowed])
        all_sets.append(torch.cat([sure[:, None].expand(-1, len(orders), -1), taken], 2)[is_allowed])
    return torch.cat(all_rows), torch.cat(all_sets), has_too_many
