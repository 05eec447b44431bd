"""Runs on disk, from targets that are judged in this process."""

import importlib.util
import json
from dataclasses import replace

import pytest
import torch

from moecheck import Case, Report
from moecheck.fuzz.faults.model import Model
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.records.result import Result
from moecheck.records.run_folder import Record
from moecheck.records.tally import Tally
from tests.commands import ROOT

SCHEMA = json.loads((ROOT / "moecheck/reports/schema.json").read_text())
SMALL = Case(2, 32, 32, 2, 1)
NASTY = "</script></details><img src=x onerror=alert(1)> ``` `x` | \\| @all [a](b) **c** ]]> &amp; \x1b[2J\0\ud800\n# d"


def some_cases(seed=0):
    return [
        Case(16, 96, 64, 4, 3, ranks=(8, 4), seed=seed),
        Case(17, 64, 96, 4, 2, "float16", "mxfp4", "swiglu_oai", bias=True, ranks=(16,), seed=seed + 100),
        Case(16, 128, 32, 6, 4, seed=seed + 200),
        Case(16, 61, 139, 5, 3, "float32", ranks=(5,), seed=seed + 300),
    ]


class Kernel(Model):
    rounds = frozenset({"shrink", "hidden", "down", "weighted"})


class RoundsOnceMore(Kernel):
    rounds = Kernel.rounds | {"gate_up"}


class Reordered(Kernel):
    def matmul(self, v, w):
        halves = zip(v.flip(1).chunk(2, 1), w.flip(2).chunk(2, 2), strict=True)
        return sum(Kernel.matmul(self, *half) for half in halves)

    def combine(self, weighted, batch):
        return sum(weighted.unflatten(0, self.p.topk_ids.shape).flip(1).unbind(1))


def judged(target, cases):
    function = (lambda p: target(p)(p)) if isinstance(target, type) else target
    return [run_case(case, as_target(function), torch.device("cpu")) for case in cases]


def record(folder, results, **facts):
    tally = Tally()
    with Record(folder) as run:
        run.start_afresh()
        for result in results:
            run.append(result)
            tally.add(result)
        ending = {"cases": tally.total, "exit_status": int(tally.failures > 0)}
        run.describe({"target": "kernel.py:layer", "device": "CPU", "code": {"kernel.py": "0"}} | ending | facts)
    return folder


def report(folder, baseline=None, **options):
    made = Report.of(folder, baseline, **({"planted": False} | options))
    data = json.loads(made.json(), parse_constant=pytest.fail)
    if importlib.util.find_spec("jsonschema"):  # the dev extra brings it
        importlib.import_module("jsonschema").Draft202012Validator(SCHEMA).validate(data)
    return made


def nasty_run(folder, text, count=3):
    results = [Result(replace(SMALL, seed=n), "crash", text, f"{n}{text}", kernels=(text,)) for n in range(count)]
    results += [Result(replace(SMALL, tokens=n), "skip", f"{n}{text}") for n in range(count)]
    results += [Result(SMALL, "fail", text, known=text, target=text, kernels=tuple(f"{n}{text}" for n in range(30)))]
    said = dict.fromkeys(("target", "device", "commit"), text) | {"versions": {"torch": text}}
    return record(folder, results, **said, notes=[text] * min(count, 25), complaints=[text] * min(count, 25))
