"""`moecheck survey`."""

import fnmatch
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from moecheck.cli import options
from moecheck.cli.display import console, plain, say, say_outcome
from moecheck.core.errors import InputError
from moecheck.fuzz.campaign.settings import Settings
from moecheck.records.result import FAILURES
from moecheck.runs.back_ends import ENGINES
from moecheck.runs.surveying import Outcome, surveyed

_COLOURS = {"passes": "green", "fails": "bold red"}


def survey(
    engine: Annotated[str, Argument(help=" or ".join(ENGINES))],
    only: Annotated[list[str] | None, Option(help="A back end's name, with * for any text. Repeatable.")] = None,
    max_time: Annotated[str, Option(help="Of each back end's campaign.")] = "1m",
    max_cases: Annotated[int | None, Option(min=1, max=10**9, help="Likewise.")] = None,
    size: Annotated[str | None, Option(help="small, or large: the default on a GPU.")] = None,
    shrink_time: Annotated[float, Option(min=0, max=1e6, help="Seconds spent on each finding.")] = 30,
    workers: Annotated[int | None, Option(min=1, max=1024, help="Default: its share of the cores.")] = None,
    jobs: Annotated[int, Option(min=1, max=64, help="Campaigns at a time.")] = 1,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    out: Annotated[Path | None, Option(help="The same folder resumes. Default: runs/ENGINE.")] = None,
) -> None:
    """Give each back end of an engine a campaign, and draft a bug report for each finding."""
    if engine not in ENGINES:
        raise InputError(f"the engine must be {' or '.join(ENGINES)}; got {engine!r:.60}")
    options.duration(max_time, "--max-time")
    Settings(size=size)  # refuses now what each campaign would
    offered = ENGINES[engine]()
    back_ends = [each for each in offered if any(fnmatch.fnmatch(each.name, pattern) for pattern in only or ["*"])]
    if not back_ends:
        raise InputError(f"--only matches none of {', '.join(each.name for each in offered)}")
    folder, width = out or Path("runs", engine), max(len("back end"), *(len(each.name) for each in back_ends)) + 2
    folder.mkdir(parents=True, exist_ok=True)
    limits = {"max-time": max_time, "max-cases": max_cases, "shrink-time": shrink_time}
    given = limits | {"size": size, "seed": seed, "workers": workers} | (_share(jobs, workers) if jobs > 1 else {})
    passed_on = [f"--{name}={value}" for name, value in given.items() if value is not None]

    say(f"{'back end':<{width}}{'verdict':<12}{'passed':>7}{'failed':>8}", "dim")
    statuses = []
    with ThreadPoolExecutor(jobs) as pool:
        for outcome in pool.map(lambda back_end: surveyed(back_end, folder, passed_on), back_ends):
            _show(outcome, width)
            statuses.append(outcome.status)
    status = 1 if "fails" in statuses else 2 if "no pass" in statuses or "passes" not in statuses else 0
    counts = ", ".join(f"{each}: {statuses.count(each)}" for each in dict.fromkeys(statuses))
    say()
    say_outcome(status, f"{counts}. The runs and their drafts are in {folder}")
    raise typer.Exit(status)


def _share(jobs: int, workers: int | None) -> dict[str, int]:
    """Of this machine, for each campaign. A run resumes only with the same memory, so that is rounded down far."""
    from moecheck.system.device import pick_device
    from moecheck.system.memory import MemoryBudget

    cores, memory = min(len(os.sched_getaffinity(0)), 16), MemoryBudget.of(pick_device()).limit // jobs
    return {"workers": workers or max(1, cores // jobs), "memory": 2 ** (memory.bit_length() - 1)}


def _show(outcome: Outcome, width: int) -> None:
    passed, failed = outcome.counts.get("pass", 0), sum(outcome.counts.get(each, 0) for each in FAILURES)
    figures = f"{passed:>7}{failed:>8}" if outcome.counts else " " * 15
    verdict = Text(outcome.status.ljust(12), _COLOURS.get(outcome.status, "yellow"))
    first, *others = outcome.remarks or ("",)
    console.print(Text.assemble(plain(outcome.name.ljust(width)), verdict, plain(f"{figures}  {first}".rstrip())))
    for remark in others:
        say(" " * (width + 29) + remark)
