"""The tables of `moecheck faults`."""

import json
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.progress import track

from moecheck.cli.display import console, say
from moecheck.core.supports import Supports
from moecheck.fuzz.faults import CORRECT, FAULTS, Fault, measuring
from moecheck.fuzz.faults.gradients import measuring as of_gradients
from moecheck.fuzz.faults.gradients.trainer import Trainer
from moecheck.fuzz.faults.measuring import DECLARED, ORACLE, Judge, Judgement, Sighting
from moecheck.fuzz.faults.sampling import HOSTILE, ORDINARY
from moecheck.fuzz.faults.tallies import Detection, best_judges, rejected_share
from moecheck.fuzz.search.space import SCALES
from moecheck.records.result import Result
from moecheck.runs import real_kernels
from moecheck.runs.planning import small_check_cases
from moecheck.system.device import describe_device
from moecheck.system.host import allocator_settings
from moecheck.system.memory import MemoryBudget


def describe(faults: Sequence[Fault]) -> None:
    for fault in faults:
        say(f"{fault.name:<32}{fault.kind:<17}{fault.description} ({fault.report})")


@dataclass(frozen=True)
class Work:
    """What to measure. A range of seeds may be empty."""

    faults: Sequence[Fault]
    standard: bool
    seeds: range
    correct_seeds: range
    real_seeds: range
    backward: bool


def measure(work: Work, workers: int, device: torch.device) -> bool:
    """Print each table as it is done. False if a fault was missed or a correct kernel rejected."""
    say(f"device  {describe_device(device)}")
    faults = [fault for fault in work.faults if measuring.runs_on(fault, device.type)]
    if others := [fault.name for fault in work.faults if fault not in faults]:
        say(f"not run, since they need another device, a huge case or adapter files: {', '.join(others)}", "yellow")
    sound, on, names = True, str(device), tuple(fault.name for fault in faults)
    kind, rules_table = (of_gradients, _gradient_rules_table) if work.backward else (measuring, _rules_table)
    with _pool(workers, on) as pool:
        if work.standard:
            results = _gather(pool, partial(_on_check_cases, device=on, backward=work.backward), names)
            detections = {each.name: Detection.of(each, own) for each, own in zip(faults, results, strict=True)}
            sound &= _standard_table(detections, "check" + " --backward" * work.backward)
        if work.seeds:
            found = _gather(pool, partial(kind.on_random_case, names=names, device=on), work.seeds)
            sound &= rules_table([each for case in found for each in case], names, work.seeds)
        if work.correct_seeds:
            judged = _gather(pool, partial(kind.on_correct_kernels, device=on), work.correct_seeds)
            sound &= _false_alarm_table([each for case in judged for each in case], work.correct_seeds)
        if work.real_seeds:
            sound &= _on_real_kernels(pool, work.real_seeds, device, work.backward)
    if not work.backward:
        say("\n`moecheck faults --backward` measures the same for gradients.", "dim")
    return sound


def _pool(workers: int, device: str) -> Executor:
    os.environ.update(allocator_settings(frugal=False))
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), measuring.start_worker, (device,))


def _on_real_kernels(pool: Executor, seeds: range, device: torch.device, backward: bool) -> bool:
    memory = MemoryBudget.of(device).limit
    work = partial(real_kernels.on_real_kernels, device=str(device), memory=memory, backward=backward)
    jobs = real_kernels.jobs(seeds, device.type, backward)
    outcomes = [each for job in _gather(pool, work, jobs, chunk=1) for each in job]
    sound = _real_kernels_table(outcomes, seeds)
    if not backward and real_kernels.VLLM not in {each.kernel for each in outcomes}:
        say("vLLM was left out: it needs a GPU, and must be installed.", "yellow")
    return sound


def _on_check_cases(name: str, device: str, backward: bool) -> list[Result]:
    if backward:
        return of_gradients.on_cases(name, small_check_cases(Trainer.supports, backward=True), device)
    return measuring.on_cases(name, small_check_cases(FAULTS[name].layer.supports), device)


def _gather(pool: Executor, work: Callable[[Any], Any], items: Sequence[Any], chunk: int = 0) -> list[Any]:
    done = pool.map(work, items, chunksize=chunk or 1 + len(items) // 1000)
    return list(track(done, "", len(items), console=console, transient=True, disable=not console.is_terminal))


def _row(label: str, cells: Iterable[object], style: str = "") -> None:
    say(f"{label:<32}" + "".join(f"{cell!s:>15}" for cell in cells), style)


def _standard_table(detections: dict[str, Detection], command: str) -> bool:
    say(f"\nThe cases of `{command}`", "bold")
    _row("fault", ("cases failed", "cause named"), "dim")
    for name, found in detections.items():
        wrong = [f"  wrongly: {', '.join(found.wrong)}"] * bool(found.wrong)
        _row(name, (found.failures or "MISSED", found.right, *wrong), "" if found.failures else "bold red")
    caught, diagnosed = (
        sum(each.failures > 0 for each in detections.values()),
        sum(each.diagnosed for each in detections.values()),
    )
    wrong_for = sum(bool(each.wrong) for each in detections.values())
    say(f"Caught {caught} of {len(detections)}. Right cause named for {diagnosed}, a wrong one for {wrong_for}.")
    return caught == len(detections)


def _rules_table(sightings: list[Sighting], names: Sequence[str], seeds: range) -> bool:
    correct = [each for each in sightings if each.kernel in CORRECT]
    faulty = [each for each in sightings if each.kernel not in CORRECT]
    judges = best_judges(faulty)

    def shares(label: str, group: list[Sighting], style: str = "") -> None:
        _row(label, (len(group), *_shares(group, judges.values())), style)

    say(f"\nOutputs rejected, on {len(seeds)} random cases from seed {seeds.start}; inconclusive is a miss", "bold")
    _row("fault", ("outputs", *judges), "dim")
    _row("its best baseline", ("", *(judge[1] if isinstance(judge, tuple) else "" for judge in judges.values())), "dim")
    for name in names:
        shares(name, [each for each in faulty if each.kernel == name])
    say()
    for kind in dict.fromkeys(FAULTS[name].kind for name in names):
        shares(f"kind: {kind}", [each for each in faulty if FAULTS[each.kernel].kind == kind])
    say()
    for label, least in (("any change", 0), ("size 2 or more", 2), ("size 4 or more", 4)):
        shares(label, [each for each in faulty if each.size >= least], "bold")
    shares("correct kernels (false alarms)", correct, "bold")
    return not any({ORACLE, DECLARED} & each.rejected_by for each in correct)


def _gradient_rules_table(sightings: list[Sighting], names: Sequence[str], seeds: range) -> bool:
    judges = (ORACLE, *of_gradients.RULES)
    groups = {name: [each for each in sightings if each.kernel == name] for name in names}
    groups["any change"] = [each for each in sightings if each.size]
    groups["correct kernels (false alarms)"] = correct = [each for each in sightings if not each.size]
    say(f"\nGradients rejected, on {len(seeds)} random cases from seed {seeds.start}; inconclusive is a miss", "bold")
    _row("fault", ("outputs", *judges), "dim")
    for label, group in groups.items():
        _row(label, (len(group), *_shares(group, judges)), "" if label in names else "bold")
    return not any(ORACLE in each.rejected_by for each in correct)


def _shares(group: list[Sighting], judges: Iterable[Judge]) -> list[str]:
    return ["-" if (share := rejected_share(group, judge)) is None else f"{share:.1%}" for judge in judges]


def _false_alarm_table(judgements: list[Judgement], seeds: range) -> bool:
    say(f"\nSimulated correct kernels, on {len(seeds)} cases from seed {seeds.start}; marginal alarms count", "bold")
    _row("family", ("verdicts", "conclusive", "inconclusive", "false alarms", "most budget"), "dim")
    for family in (ORDINARY, *HOSTILE, "all"):
        if group := [each for each in judgements if family in (each.family, "all")]:
            counts = Counter(each.status for each in group)
            unsure, most = counts["inconclusive"], max(each.budget_used for each in group)
            _row(family, (len(group), len(group) - unsure, f"{unsure / len(group):.1%}", counts["fail"], f"{most:.2f}"))
    alarms = [each for each in judgements if each.status == "fail"]
    for alarm in alarms[:40]:
        say(f"false alarm ({alarm.budget_used:.2f}×) on {alarm.kernel}, seed {alarm.case.seed}: {alarm.case}", "red")
    return not alarms


def _real_kernels_table(outcomes: list[real_kernels.Outcome], seeds: range) -> bool:
    def row(label: str, results: list[Result], style: str = "") -> None:
        counts = Counter(each.status for each in results)
        most = max((each.budget_used or 0 for each in results if each.status == "pass"), default=0)
        verdicts = counts["pass"] + counts["fail"]
        not_run = counts["skip"] + counts["oom"]
        _row(label, (verdicts, counts["inconclusive"], not_run, counts["fail"], counts["crash"], f"{most:.2f}"), style)

    say(f"\nReal kernels, on {len(seeds)} campaign cases from seed {seeds.start}", "bold")
    _row(
        "kernel or kind of case",
        ("conclusive", "inconclusive", "not run", "false alarms", "crashes", "most budget"),
        "dim",
    )
    for kernel in dict.fromkeys(each.kernel for each in outcomes):
        row(kernel, [each.result for each in outcomes if each.kernel == kernel])
    for scale in SCALES:
        if results := [each.result for each in outcomes if each.scale == scale]:
            row(f"size: {scale}", results)
    everything = [each.result for each in outcomes]
    row("with a split", [each for each in everything if each.case.split])
    row("with a variant", [each for each in everything if Supports().refusal(each.case)])
    row("all", everything, "bold")
    # A marginal alarm that fresh values did not confirm is inconclusive, but worth a look.
    alarms = [each for each in outcomes if each.result.is_failure or (each.result.budget_used or 0) > 1]
    for each in alarms[:40]:
        say(f"{each.result.status} on {each.kernel}: {each.result.reason[:300]}", "red")
        say(f"  {json.dumps(each.result.case.to_dict(brief=True))}")
    return not any(each.is_failure for each in everything)
