"""The tables of `moecheck faults`."""

import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from rich.progress import track

from moecheck.cli.display import console, say
from moecheck.core.device import describe_device
from moecheck.fuzz.faults import CORRECT, FAULTS, Fault, measuring
from moecheck.fuzz.faults.measuring import DECLARED, ORACLE, Judgement, Sighting
from moecheck.fuzz.faults.sampling import HOSTILE, ORDINARY
from moecheck.fuzz.faults.tallies import Detection, best_judges, rejected_share
from moecheck.runs.standard import STANDARD_CASES


def describe(faults: Sequence[Fault]) -> None:
    for fault in faults:
        say(f"{fault.name:<32}{fault.kind:<17}{fault.description} ({fault.report})")


def measure(
    faults: Sequence[Fault], standard: bool, seeds: range, correct_seeds: range, workers: int, device: torch.device
) -> bool:
    """Print each table as it is done. False if a fault was missed or a correct kernel rejected."""
    say(f"device  {describe_device(device)}")
    names = tuple(fault.name for fault in faults if measuring.runs_on(fault, device.type))
    if others := [fault.name for fault in faults if fault.name not in names]:
        say(f"not run, since they need another device, a huge case or adapter files: {', '.join(others)}", "yellow")
    sound, on = True, str(device)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), measuring.start_worker, (on,)) as pool:
        if standard:
            results = _gather(pool, partial(measuring.on_cases, cases=STANDARD_CASES, device=on), names)
            sound &= _standard_table(
                {name: Detection.of(FAULTS[name], each) for name, each in zip(names, results, strict=True)}
            )
        if seeds:
            found = _gather(pool, partial(measuring.on_random_case, names=names, device=on), seeds)
            sound &= _rules_table([each for case in found for each in case], names, seeds)
        if correct_seeds:
            judged = _gather(pool, partial(measuring.on_correct_kernels, device=on), correct_seeds)
            sound &= _false_alarm_table([each for case in judged for each in case], correct_seeds)
    return sound


def _gather(pool: Executor, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    done = pool.map(work, items, chunksize=1 + len(items) // 1000)
    return list(track(done, "", len(items), console=console, transient=True, disable=not console.is_terminal))


def _row(label: str, cells: Iterable[object], style: str = "") -> None:
    say(f"{label:<32}" + "".join(f"{cell!s:>15}" for cell in cells), style)


def _standard_table(detections: dict[str, Detection]) -> bool:
    say(f"\nThe {len(STANDARD_CASES)} standard cases", "bold")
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
        found = (rejected_share(group, judge) for judge in judges.values())
        _row(label, (len(group), *("-" if share is None else f"{share:.1%}" for share in found)), style)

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


def _false_alarm_table(judgements: list[Judgement], seeds: range) -> bool:
    say(f"\nCorrect kernels, on {len(seeds)} cases from seed {seeds.start}; marginal alarms count", "bold")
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
