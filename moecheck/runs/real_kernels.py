"""Counting false alarms on real kernels that are known to be right, on the cases that campaigns draw."""

import contextlib
import functools
import importlib.util
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from moecheck.core.case import Case
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.core.target import Target
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import case_of_scale
from moecheck.harness.loading import load_target
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.harness.run_case import own_error, prepare_check, try_case
from moecheck.records.ledger import SHIPPED, Ledger
from moecheck.records.result import REASONS, Result
from moecheck.system.memory import MemoryBudget, TooLarge

_DIFFERENTIABLE = ("stock-linear", "stock-grouped-mm", "stock-compiled")
STOCK = (*_DIFFERENTIABLE, "stock-split-k")
VLLM = "vllm-triton"
# Of 100 cases. The interpreter runs the Triton kernels on a CPU, so it gets no large ones.
_SCALES = {
    "cpu": ("tiny",) * 60 + ("small",) * 40,
    "cuda": ("tiny",) * 35 + ("small",) * 48 + ("medium",) * 15 + ("model", "thin"),
}
_VLLM_EVERY, _VLLM_JOBS = 10, 4  # it compiles for seconds on nearly every case
_CASE_BYTES = 2**32
# Where cuBLAS splits K and sums cancel, where a tanh cancels, and a plain case with adapters in each 16-bit dtype.
SELF_TEST = (
    Case(97, 7168, 257, 1, 1, "float16", bias=True, values="faint"),
    Case(2, 256, 33, 1, 1, bias=True, values="cancelling"),
    Case(17, 512, 65, 1, 1, "float16", values="cancelling"),
    Case(17, 4099, 129, 1, 1, ranks=(8,), assignment="single"),
    Case(9, 32, 1, 3, 1, "float32", activation="swiglu_oai", bias=True, values="heavy_tails"),
    Case(33, 256, 192, 4, 2, ranks=(16, 8)),
    Case(33, 256, 192, 4, 2, "float16", "mxfp4", "swiglu_oai", bias=True, ranks=(16, 8)),
)


@dataclass(frozen=True)
class Job:
    """Kernels that share the case of each seed."""

    kernels: tuple[str, ...]
    seeds: range


@dataclass(frozen=True)
class Outcome:
    kernel: str
    scale: str
    result: Result


def jobs(seeds: range, device_type: str, backward: bool = False) -> list[Job]:
    """vLLM's come first and are few, since each process that gets one takes half a minute to import it."""
    names = _DIFFERENTIABLE if backward else STOCK
    stock = tuple(name for name in names if device_type in getattr(_target(name), "devices", ()))
    found = [Job(stock, seeds[n : n + 1]) for n in range(len(seeds))]
    if backward or device_type != "cuda" or not importlib.util.find_spec("vllm"):
        return found
    return [Job((VLLM,), seeds[first :: _VLLM_EVERY * _VLLM_JOBS]) for first in range(_VLLM_JOBS)] + found


def on_real_kernels(job: Job, device: str, memory: int, backward: bool = False) -> list[Outcome]:
    on, outcomes = torch.device(device), []
    known_bugs = Ledger.named(SHIPPED, VLLM).entries if VLLM in job.kernels else ()
    for seed in job.seeds:
        scale = _SCALES[on.type][zlib.crc32(str(seed).encode()) % 100]
        case = _case(job.kernels[0], scale, seed, backward)
        if not any(entry.applies_to(case) for entry in known_bugs):
            for name, result in zip(job.kernels, _judged(case, job.kernels, on, memory), strict=True):
                outcomes.append(Outcome(name, scale, replace(result, profile=None, accuracy=None)))
    return outcomes


def self_test(device: torch.device) -> Iterator[tuple[str, list[Result]]]:
    """A few hard cases for each stock kernel that needs no long compilation."""
    for name in ("torch-loop", "stock-grouped-mm", "stock-split-k"):
        # The interpreter would take most of a minute over the long sums.
        cases = [case for case in SELF_TEST if device.type == "cuda" or case.hidden <= 512]
        yield name, [try_case(case, _target(name), functools.partial(prepare_check, device=device)) for case in cases]


@functools.cache
def _target(name: str) -> Target:
    return load_target(name)


@functools.cache
def _space(supports: Supports, backward: bool) -> Space:
    return Space(supports, Pins.of(backward=backward), memory=_CASE_BYTES)


def _case(name: str, scale: str, seed: int, backward: bool) -> Case:
    return replace(case_of_scale(_space(_target(name).supports, backward), scale, seed), past_limit=False)


def _judged(case: Case, names: tuple[str, ...], device: torch.device, memory: int) -> list[Result]:
    make_check = functools.cache(functools.partial(prepare_check, device=device, detail="status"))
    results = []
    with contextlib.suppress(TooLarge), MemoryBudget.of(device, memory).reserve(2 * peak_bytes(case, device.type)):
        for name in names:
            began = time.perf_counter()
            try:
                result = try_case(case, _target(name), make_check)
            except Exception as error:
                result = own_error(case, error)
            results.append(replace(result, seconds=time.perf_counter() - began))
        make_check.cache_clear()
    return results or [Result(case, "skip", REASONS["too large"], code="too large")] * len(names)
