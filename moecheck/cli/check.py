"""`moecheck check` and `moecheck replay`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Argument, Option

from moecheck.cli import options
from moecheck.cli.display import TABLE_HEAD, console, say, show_finding, show_target, show_verdict, table_row
from moecheck.cli.options import Device, Memory, MinJudged, Out, TargetName, Timeout, pin
from moecheck.core.case import Case
from moecheck.core.case_parts import AdapterFile
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.fuzz.investigating import findings_among
from moecheck.harness.memory_estimate import most_workers
from moecheck.harness.worker import Worker
from moecheck.harness.worker_pool import run_in_order
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.run_folder import Record, read_case
from moecheck.records.tally import Tally
from moecheck.runs.declared import declared_features, unjudged
from moecheck.runs.planning import ALL_LAYERS, Layers, Plan, plan

_MODEL = "A real model"
_NO_EFFECT = 1e-6  # in σ. A zero adapter leaves only the rounding of float64, about 1e-13
_MOST_DEFAULT_WORKERS = {"cpu": 4, "cuda": 16}


@options.with_pins
def check(
    pins: Pins,
    target: TargetName = "optimized",
    model: Annotated[
        str | None, Option(help="A preset, a checkpoint folder or a hub id.", rich_help_panel=_MODEL)
    ] = None,
    layer: Annotated[
        str | None,
        Option("--layer", "--layers", help="Such as 0,12, or all. Default: the first.", rich_help_panel=_MODEL),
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
    lora_b_layout: Annotated[
        str | None, Option(help="interleaved (PEFT's) or by-expert, for fused experts' lora_B.", rich_help_panel=_MODEL)
    ] = None,
    seed: Annotated[int, pin("Of the generated values. Default: 0.")] = 0,
    device: Device = "auto",
    out: Out = None,
    ledger: options.LedgerName = None,
    case_timeout: Timeout = 300,
    memory: Memory = None,
    workers: Annotated[
        int | None, Option(min=1, max=64, help="Default: one a core; 4 at most, or 16 with a GPU.")
    ] = None,
    min_judged: MinJudged = "90%",
    require_kernel: options.Kernels = None,
    all_configs: Annotated[
        bool, Option("--all-configs", help="In the interpreter too, run every autotune config on every case.")
    ] = False,
    shrink_time: Annotated[float, Option(min=0, help="Seconds spent on shrinking and grouping failures.")] = 40,
    timed: Annotated[bool, Option("--time", help="Also time each case that passes, for a report.")] = False,
) -> None:
    """Judge a target on the standard cases, or on a model's layer."""
    pins = replace(pins, fields=pins.fields | {"seed": seed})
    layers: Layers = ALL_LAYERS if layer and layer.lower() == ALL_LAYERS else options.integers(layer, "--layer")
    needed = options.share(min_judged, "--min-judged")
    known = Ledger.named(ledger, target)
    if timed and workers not in (None, 1):
        raise InputError("--time needs one worker: several would slow each other")
    threads = None if model else 1
    new_worker = functools.partial(
        Worker, target, device, case_timeout, memory, threads=threads, timed=timed, rotate_configs=not all_configs
    )
    with new_worker() as worker:
        # Interpreting and compiling each use one core. A model's layer wants the memory.
        device_type, shared_out = worker.info["device_type"], not model and not memory and not timed
        most = min(_MOST_DEFAULT_WORKERS[device_type], most_workers(device_type, worker.info["memory"]))
        count = workers or (min(len(os.sched_getaffinity(0)), most) if shared_out else 1)
        # Helpers stay on the first worker's card, whose name the run records.
        helpers = [new_worker() for _ in range(1, count)]

        def planner(supports: Supports) -> Plan:
            return plan(pins, device_type, model, layers, prompt, supports, adapter or (), lora_a_side, lora_b_layout)

        demands, facts = _Demands(needed, require_kernel or (), known), {"command": "check", "seed": seed}
        raise typer.Exit(_run([worker, *helpers], planner, demands, out, shrink_time, facts))


def replay(
    file: Annotated[Path, Argument(help="A file from failures/, a case in JSON, or a saved call (.safetensors).")],
    target: Annotated[
        str | None, Option(help="As for check. Default: the output that a saved call holds, or else optimized.")
    ] = None,
    device: Device = "auto",
    out: Out = None,
    case_timeout: Timeout = 300,
    memory: Memory = None,
) -> None:
    """Run a saved case or call again."""
    if file.suffix == ".safetensors":
        from moecheck.cli.recorded import judge_recorded
        from moecheck.core.saved_call import SavedCall
        from moecheck.inputs.saved import saved_case

        saved = SavedCall.load(file)
        if target is None and saved.output is not None:
            if out:
                raise InputError("--out records the run of a target: give --target too")
            raise typer.Exit(judge_recorded(saved, device))
        case, found_on = saved_case(saved.problem, file.resolve()), None
    else:
        case, found_on = read_case(file)
    target = target or "optimized"
    # A file never chooses the code that runs.
    notes = (f"this case failed on {found_on}; --target chooses what runs",) if found_on not in (None, target) else ()
    with Worker(target, device, case_timeout, memory) as worker:
        facts = {"command": "replay", "seed": case.seed}
        raise typer.Exit(_run([worker], lambda _: Plan((case,), notes), _Demands(may_be_empty=True), out, 0, facts))


@dataclass(frozen=True)
class _Demands:
    """What a pass needs, beside having no failure."""

    min_judged: float = 1
    kernels: Sequence[str] = ()
    ledger: Ledger = field(default_factory=Ledger)
    may_be_empty: bool = False


def _run(
    workers: Sequence[Worker],
    planner: Callable[[Supports], Plan],
    demands: _Demands,
    out: Path | None,
    shrink_time: float,
    facts: dict[str, Any],
) -> int:
    """The first worker has been started. If the target refuses cases for limits that it does not declare, the cases
    are planned again within those."""
    worker, tally = workers[0], Tally()
    supports = declared = Supports(**worker.info["supports"])
    planned = planner(supports)
    facts = {"target": worker.target, **facts, "started": datetime.now(UTC).isoformat(timespec="seconds")}
    facts |= {"cases": len(planned.cases), "notes": planned.notes}
    show_target(worker.target, worker.info)
    for note in planned.notes:
        say(f"values    {note}")
    with contextlib.ExitStack() as stack:
        record = stack.enter_context(Record(out)) if out else None
        if record:
            record.start_afresh()
            record.describe(facts | worker.info)
            say(f"record    {out}" + f" (the run that was there is now in {record.moved_to})" * bool(record.moved_to))
        console.print("\n", TABLE_HEAD, sep="")
        results: list[Result] = []
        cases = planned.cases
        while cases:
            for result in _table(cases, map(demands.ledger.note, run_in_order(cases, worker, workers[1:])), record):
                results.append(result)
                tally.add(result)
            if (narrower := supports.narrowed(tally.limits)) == supports:
                break
            supports, done = narrower, {each.case for each in results}
            cases = tuple(case for case in planner(supports).cases if case not in done and not supports.refusal(case))
        say()
        _show_adapter_effects(results)
        complaints = [*filter(None, [tally.shortfall(demands.min_judged, demands.may_be_empty)])]
        complaints += tally.missing_kernels(demands.kernels)
        if _has_only_zero_adapters(results):
            complaints.append("The adapters change no output, as before training, so their use was not checked.")
        status = 1 if tally.failures else 2 if complaints else 0
        if any(case.backward for case in planned.cases):
            declared = declared.in_backward()
        features = [each for each in declared_features(declared) if planned.is_meant_to_cover(each)]
        notes = [*unjudged(features, results, worker.info["device_type"]), *tally.notes()]
        if record:
            facts |= {"cases": tally.total, "counts": tally.counts, "complaints": complaints, "exit_status": status}
            facts |= {"notes": [*planned.notes, *notes], "configs": tally.configs, "undeclared_limits": tally.limits}
            record.describe(facts | worker.info)
        if tally.failures:
            record = record or Record(Path(tempfile.mkdtemp(prefix="moecheck-")))
            for finding in findings_among(results, worker.run_for, supports, shrink_time):
                seen = next(each for each in results if each.case == finding.original)
                if shrink_time:
                    seen = seen.explained_by(finding.result.signature, finding.result.explanation)
                show_finding(worker.target, finding, record.save_finding(finding, worker.target), seen)
    for name, times in tally.known.items():
        say(f"known ×{times}: {name}", "yellow")
    show_verdict(tally, status, worker.target, worker.info, [*complaints, *notes])
    return status


def _table(cases: Sequence[Case], arriving: Iterator[Result], record: Record | None) -> list[Result]:
    results: list[Result] = []
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cases))
        for result in arriving:
            results.append(result)
            if record:
                record.append(result)
            console.print(table_row(result))
            progress.update(task, description="".join(map(str, cases[len(results) :][:1])), completed=len(results))
    return results


def _has_only_zero_adapters(results: list[Result]) -> bool:
    effects = [effect for result in results for effect in result.adapter_effects if effect is not None]
    return bool(effects) and max(effects) < _NO_EFFECT


def _show_adapter_effects(results: list[Result]) -> None:
    effects: dict[tuple[int, AdapterFile], list[float]] = {}
    for result in results:
        for slot, file in enumerate(result.case.adapters):
            own = result.adapter_effects[slot : slot + 1]
            effects.setdefault((slot, file), []).extend(each for each in own if each is not None)
    for (slot, file), sizes in effects.items():
        if not sizes:
            size = "no passing case shows an effect of it"
        elif max(sizes) < _NO_EFFECT:
            size = "it is zero"
        else:
            size = f"it moves its tokens' outputs by {max(sizes):.3g} times the rounding noise allowed"
            size += ", so only a gross error in applying it would be seen" * (max(sizes) < 1)
        say(f"slot {slot}  {file.path}, layer {file.layer}: {size}", "" if max(sizes, default=0) >= 1 else "yellow")
