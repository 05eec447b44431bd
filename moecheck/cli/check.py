"""`moecheck check` and `moecheck replay`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Argument, Option

from moecheck.cli import options
from moecheck.cli.display import TABLE_HEAD, console, say, show_finding, show_target, show_verdict, table_row
from moecheck.cli.options import Device, Memory, MinJudged, Out, TargetName, Timeout, pin
from moecheck.core.case import AdapterFile
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.fuzz.campaign.ledger import Ledger
from moecheck.fuzz.findings import findings_among
from moecheck.fuzz.record import Record, read_case
from moecheck.fuzz.result import Result
from moecheck.fuzz.tally import Tally
from moecheck.fuzz.team import run_in_order
from moecheck.fuzz.worker import Worker
from moecheck.runs.planning import Plan, plan

_MODEL = "A real model"
_MOST_DEFAULT_WORKERS = 4


def check(
    target: TargetName = "optimized",
    model: Annotated[
        str | None, Option(help="A preset, a checkpoint folder or a hub id.", rich_help_panel=_MODEL)
    ] = None,
    layer: Annotated[
        str | None,
        Option("--layer", "--layers", help="Such as 0,12. Default: the first with experts.", rich_help_panel=_MODEL),
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Text whose activations and routing are used.", rich_help_panel=_MODEL)
    ] = None,
    adapter: Annotated[
        list[str] | None, Option(help="A PEFT adapter's folder or hub id. Repeatable.", rich_help_panel=_MODEL)
    ] = None,
    lora_a_side: Annotated[
        str | None, Option(help="input or output, for an adapter whose shapes cannot tell.", rich_help_panel=_MODEL)
    ] = None,
    tokens: options.Tokens = None,
    dtype: options.Dtype = None,
    slots: options.Slots = None,
    rank: options.Rank = None,
    ep: options.Ep = None,
    tp: options.Tp = None,
    hidden: options.Hidden = None,
    intermediate: options.Intermediate = None,
    experts: options.Experts = None,
    top_k: options.TopK = None,
    weight_format: options.WeightFormat = None,
    activation: options.ActivationName = None,
    fp8_activations: options.Fp8Activations = False,
    seed: Annotated[int, pin("Of the generated values. Default: 0.")] = 0,
    device: Device = "auto",
    out: Out = None,
    ledger: options.LedgerName = None,
    case_timeout: Timeout = 300,
    memory: Memory = None,
    workers: Annotated[
        int | None, Option(min=1, max=64, help="Default: on a CPU one a core, 4 at most; else 1.")
    ] = None,
    min_judged: MinJudged = "90%",
    shrink_time: Annotated[float, Option(min=0, help="Seconds spent on making failing cases smaller.")] = 15,
    timed: Annotated[bool, Option("--time", help="Also time each case that passes, for a report.")] = False,
) -> None:
    """Judge a target on the standard cases, or on a model's layer."""
    given = options.fields(dtype, hidden, intermediate, experts, top_k, weight_format, activation, fp8_activations)
    pins = Pins(options.integers(tokens, "--tokens"), slots, rank, ep, tp, given | {"seed": seed})
    layers, needed = options.integers(layer, "--layer"), options.share(min_judged, "--min-judged")
    known = Ledger.named(ledger, target)
    if timed and workers not in (None, 1):
        raise InputError("--time needs one worker: several would slow each other")
    threads = None if model else 1
    new_worker = functools.partial(Worker, target, device, case_timeout, memory, threads=threads, timed=timed)
    with new_worker() as worker:
        # The interpreter is slow and uses one core. A GPU is quick, and a model's layer wants the memory.
        shared_out = worker.info["device_type"] == "cpu" and not model and not memory and not timed
        count = workers or (min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS) if shared_out else 1)
        helpers = [new_worker(number=number) for number in range(1, count)]
        supports = Supports(**worker.info["supports"])
        cases = plan(pins, worker.info["device_type"], model, layers, prompt, supports, adapter or (), lora_a_side)
        facts = {"command": "check", "seed": seed}
        raise typer.Exit(_run(worker, cases, out, needed, shrink_time, facts, helpers, known))


def replay(
    file: Annotated[Path, Argument(help="A file from failures/, or a case in JSON.")],
    target: TargetName = "optimized",
    device: Device = "auto",
    out: Out = None,
    case_timeout: Timeout = 300,
    memory: Memory = None,
) -> None:
    """Run a saved case again."""
    case, found_on = read_case(file)
    # A file never chooses the code that runs.
    notes = (f"this case failed on {found_on}; --target chooses what runs",) if found_on not in (None, target) else ()
    with Worker(target, device, case_timeout, memory) as worker:
        raise typer.Exit(_run(worker, Plan((case,), notes), out, 1, 0, {"command": "replay", "seed": case.seed}))


def _run(
    worker: Worker,
    cases: Plan,
    out: Path | None,
    min_judged: float,
    shrink_time: float,
    facts: dict[str, Any],
    helpers: Sequence[Worker] = (),
    ledger: Ledger | None = None,
) -> int:
    facts = {"target": worker.target, **facts, "started": datetime.now(UTC).isoformat(timespec="seconds")}
    facts |= {"cases": len(cases.cases), "notes": cases.notes}
    show_target(worker.target, worker.info)
    for note in cases.notes:
        say(f"values  {note}")
    with contextlib.ExitStack() as stack:
        record = stack.enter_context(Record(out)) if out else None
        if record:
            record.start_afresh()
            record.describe(facts | worker.info)
            say(
                f"record  {out}" + (f" (the run that was there is now in {record.moved_to})" if record.moved_to else "")
            )
        arriving = map((ledger or Ledger()).note, run_in_order(cases.cases, worker, helpers))
        results, tally = _table(cases, arriving, record), Tally()
        for result in results:
            tally.add(result)
        _show_adapter_effects(results)
        complaints = [*filter(None, [tally.shortfall(min_judged)])]
        status = 1 if tally.failures else 2 if complaints else 0
        if record:
            ending: dict[str, Any] = {"counts": tally.counts, "complaints": complaints, "exit_status": status}
            ending["notes"] = [*cases.notes, *_gaps(results)]
            record.describe(facts | worker.info | ending)
        if tally.failures:
            _report_failures(worker, results, record or Record(Path(tempfile.mkdtemp(prefix="moecheck-"))), shrink_time)
    for name, times in tally.known.items():
        say(f"known ×{times}: {name}", "yellow")
    show_verdict(tally, status, worker.target, worker.info["device"], [*complaints, *_gaps(results)])
    return status


def _table(cases: Plan, arriving: Iterator[Result], record: Record | None) -> list[Result]:
    console.print("\n", TABLE_HEAD, sep="")
    results: list[Result] = []
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cases.cases))
        for result in arriving:
            results.append(result)
            if record:
                record.append(result)
            console.print(table_row(result))
            progress.update(
                task, description="".join(map(str, cases.cases[len(results) :][:1])), completed=len(results)
            )
    say()
    return results


def _show_adapter_effects(results: list[Result]) -> None:
    effects: dict[tuple[int, AdapterFile], list[float]] = {}
    for result in results:
        for slot, file in enumerate(result.case.adapters):
            effects.setdefault((slot, file), []).extend(filter(None, result.adapter_effects[slot : slot + 1]))
    for (slot, file), sizes in effects.items():
        if not sizes:
            size = "no passing case shows an effect of it"
        else:
            size = f"it moves its tokens' outputs by {max(sizes):.3g} times the rounding noise allowed"
            size += ", so only a gross error in applying it would be seen" * (max(sizes) < 1)
        say(f"slot {slot}  {file.path}, layer {file.layer}: {size}", "" if max(sizes, default=0) >= 1 else "yellow")


def _gaps(results: list[Result]) -> list[str]:
    """The main parts of the layer that some case had, and no judged case."""

    def parts(result: Result) -> set[str]:
        case = result.case
        has = {"adapters": case.ranks, "biases": case.bias, "expert maps": case.local_experts}
        return {case.dtype, case.weight_format, case.activation, *(name for name in has if has[name])}

    judged = set().union(*(parts(each) for each in results if each.is_judged))
    missed = set().union(*map(parts, results)) - judged
    return [f"Never judged: {', '.join(sorted(missed))}."] if missed and judged else []


def _report_failures(worker: Worker, results: list[Result], record: Record, seconds: float) -> None:
    for finding in findings_among(results, worker.run, Supports(**worker.info["supports"]), seconds):
        seen = next(each for each in results if each.case == finding.original)
        show_finding(worker.target, finding, record.save_finding(finding, worker.target), seen)
