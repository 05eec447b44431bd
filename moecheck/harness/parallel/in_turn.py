"""Ranks that take turns on one device. Where they exchange tensors, each runs until it must wait for the others."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from moecheck.core.case_parts import Split
from moecheck.core.problem import Problem
from moecheck.core.target import Target
from moecheck.harness.calling import Clock, Ended, one_call
from moecheck.harness.parallel.parts import given_to

_UNMATCHED = "unmatched collective"


def run_in_turn(
    target: Target, whole: Problem, split: Split, device: torch.device, clock: Clock
) -> tuple[list[Tensor], Tensor]:
    """Each rank's output, and their sum in the dtype of `x`."""
    outputs: list[Tensor] = []
    for first in range(0, split.world, split.tp):
        table = _Table(split.tp)

        def run(rank: int, clock: Clock = contextlib.nullcontext, table: _Table = table) -> Tensor:
            with table.turn, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                try:
                    return one_call(target, given_to(whole, split, rank, _Seat(table, rank % split.tp)), device, clock)
                finally:
                    table.someone_left = True
                    table.turn.notify_all()

        ranks = range(first, first + split.tp)
        if not split.sharded_adapters:
            outputs += [run(rank, clock) for rank in ranks]
            continue
        with clock(), ThreadPoolExecutor(split.tp) as threads:
            futures = [threads.submit(run, rank) for rank in ranks]
        # A rank that raises leaves the others waiting for it, so its error is the cause of theirs.
        for future in sorted(futures, key=lambda each: _remoteness(each.exception())):
            future.result()
        outputs += [future.result() for future in futures]
    return outputs, functools.reduce(torch.add, outputs)


def _remoteness(error: BaseException | None) -> int:
    return 2 if not isinstance(error, Ended) else int(error.signature == _UNMATCHED)


class _Table:
    def __init__(self, size: int) -> None:
        self.turn = threading.Condition()  # held by the one rank that runs
        self.offers: list[list[Tensor]] = [[] for _ in range(size)]
        self.someone_left = False


class _Seat:
    process_group = None

    def __init__(self, table: _Table, rank: int) -> None:
        self._table, self.rank, self.size = table, rank, len(table.offers)

    def all_gather(self, tensor: Tensor, dim: int = -1) -> Tensor:
        return torch.cat(self._exchange(tensor), dim)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return functools.reduce(torch.add, self._exchange(tensor))

    def _exchange(self, tensor: Tensor) -> list[Tensor]:
        table, number = self._table, len(self._table.offers[self.rank])

        def complete() -> bool:
            return all(len(offers) > number for offers in table.offers)

        table.offers[self.rank].append(tensor.clone())
        if tensor.is_cuda:  # or a fault of this rank would surface in the next
            torch.cuda.synchronize(tensor.device)
        table.turn.notify_all()
        table.turn.wait_for(lambda: complete() or table.someone_left)
        if not complete():
            raise Ended("crash", "One rank waits in a collective that another never calls.", _UNMATCHED)
        return [offers[number] for offers in table.offers]
