"""What a campaign runs next, and how much memory each case gets."""

import contextlib
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.resuming import Numbers
from moecheck.fuzz.campaign.settings import Settings
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import FAMILY, Steering, numbered_case, survey
from moecheck.harness.memory_estimate import PROCESS_BYTES
from moecheck.records.result import Result
from moecheck.system.host import parse_bytes

# Idle workers may be charged up to this share of --memory. An unsteered case fits the rest, however many there are.
MOST_FOR_PROCESSES = 3 / 4
_MOST_FOR_ESTIMATES = 3 / 4  # of what they leave. A peak can be a third above its estimate
_MOST_MARGIN = 4


def unsteered_space(supports: Supports, pins: Pins, budget: int, distributed: int = 0) -> Space:
    return Space(supports, pins, int((1 - MOST_FOR_PROCESSES) * budget), processes=distributed)


class Scheduler:
    """Cases that were running when the campaign stopped, then saved failures, then new ones."""

    def __init__(self, settings: Settings, seed: int, info: dict[str, Any], workers: int, account: Account) -> None:
        self._seed, self._account = seed, account
        device_type = info["device_type"]
        self.supports = Supports(**info["supports"])
        self.size = settings.size or ("large" if settings.steer and device_type == "cuda" else "small")
        # A default budget is a share of what was free once the workers had started, so they are already paid for.
        self.limit = self.budget = parse_bytes(settings.memory) if settings.memory else info["memory"]
        self.process_bytes = workers * (1 + settings.distributed) * PROCESS_BYTES[device_type]
        if settings.memory:
            room = _MOST_FOR_ESTIMATES * (self.budget - self.process_bytes)
            self.limit = int(max(room, (1 - MOST_FOR_PROCESSES) * self.budget))
        self.margin = 1.0
        if settings.steer:
            self._space = Space(self.supports, settings.pins, self.limit, (device_type,), settings.distributed)
        else:
            self._space = unsteered_space(self.supports, settings.pins, self.budget, settings.distributed)
        _ = self._space.smallest  # raises if there is no case at all
        required = account.limits.required_kernels
        self._steering = Steering(self._space, self.size, seed, account.coverage, required) if settings.steer else None
        self.numbers = Numbers(settings.shard)
        self.first: deque[tuple[Case, int | None]] = deque()
        self._taken: dict[int, deque[int]] = defaultdict(deque)  # numbers that each worker has still to run
        self._keeps_families = device_type == "cuda" and not settings.steer

    def next(self, worker: int) -> tuple[Case, int | None] | None:
        if self.first:
            return self.first.popleft()
        taken, most = self._taken[worker], self._account.limits.max_cases
        if not taken and (index := self.numbers.take(most)) is not None:
            taken.append(index)
            # One worker gets all the cases that share their kernels, or several would compile those at once.
            end = min(index - index % FAMILY + FAMILY, most or index + FAMILY)
            while self._keeps_families and (index := self.numbers.take(end)) is not None:
                taken.append(index)
        if not taken:
            return None
        index = taken.popleft()
        if self._steering:
            return self._steering.next(index, self._appeal), index
        return numbered_case(self._space, self.size, self._seed, index), index

    def observe(self, result: Result) -> None:
        if result.status == "oom":
            self.margin = min(_MOST_MARGIN, 1.25 * self.margin)
        if result.limits:
            self._narrow(result.limits)
        if self._steering:
            self._steering.observe(result)

    def _narrow(self, limits: dict[str, Any]) -> None:
        """Keep to limits that the target did not declare. Unsteered cases stay as their numbers say."""
        self.supports = self.supports.narrowed(limits)
        if self._steering and self.supports != self._steering.space.supports:
            narrower = replace(self._steering.space, supports=self.supports)
            with contextlib.suppress(InputError):  # the pins may leave no case within them
                _ = narrower.smallest
                self._space = self._steering.space = narrower

    def survey(self) -> None:
        self._account.coverage.survey(survey(self._space, self.size))

    def _appeal(self, case: Case) -> float:
        """A known bug would hide any other in the same case. But a ledger's entry must be tried until it is settled."""
        ledger = self._account.ledger
        if any(entry.applies_to(case) for entry in ledger.unsettled()):
            return 10
        masked = any(each.covers(case) for each in self._account.findings.found)
        return 0.1 if masked or any(entry.when and entry.applies_to(case) for entry in ledger.entries) else 1
