"""`moecheck fuzz` and `moecheck merge`."""

import contextlib
import os
import re
import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from moecheck.cli import options
from moecheck.cli.display import say
from moecheck.cli.fuzz_report import Progress, show_account
from moecheck.cli.options import Device, Kernels, MinJudged, TargetName, Timeout
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.fuzz.campaign import cluster, merging
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.running import Campaign, Runner
from moecheck.fuzz.campaign.scheduler import MOST_FOR_PROCESSES
from moecheck.fuzz.campaign.settings import UNSTEERED_MEMORY, Limits, Settings
from moecheck.harness.memory_estimate import PROCESS_BYTES
from moecheck.harness.worker import Worker
from moecheck.inputs.presets import require_preset
from moecheck.records.ledger import Ledger
from moecheck.records.run_folder import Record, read_description
from moecheck.system.host import SHARE_OF_FREE, free_host_bytes, parse_bytes

_STOP, _SEARCH, _SCALE = "When to stop", "Search", "Scale"
_DEFAULT_SECONDS, _MOST_DEFAULT_WORKERS, _INTERRUPTED = 60, 16, 130
_SURE_WORKERS = 8  # any GPU has room for these; others start only if the first finds room for them


@options.with_pins
def fuzz(
    pins: Pins,
    target: TargetName = "optimized",
    max_time: Annotated[
        str | None, Option(help="Such as 30s, 5m or 8h. With no limit at all: 60s.", rich_help_panel=_STOP)
    ] = None,
    max_cases: Annotated[int | None, Option(min=1, max=10**9, help="Over all shards.", rich_help_panel=_STOP)] = None,
    max_findings: Annotated[int | None, Option(min=1, help="Stop at this many.", rich_help_panel=_STOP)] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Default: random; 0 with --no-steer.", rich_help_panel=_SEARCH)
    ] = None,
    steer: Annotated[
        bool, Option(help="With --no-steer the cases do not depend on the results.", rich_help_panel=_SEARCH)
    ] = True,
    size: Annotated[
        str | None, Option(help="small, or large: the default when steering on a GPU.", rich_help_panel=_SEARCH)
    ] = None,
    require_kernel: Kernels = None,
    distributed: Annotated[
        int, Option(help="Run splits of this many ranks as torch.distributed processes.", rich_help_panel=_SEARCH)
    ] = 0,
    model: Annotated[str | None, options.pin("A preset's sizes and formats.")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, help="Default: one a core, 16 at most.", rich_help_panel=_SCALE)
    ] = None,
    shard: Annotated[str, Option(help="Run part i of n, for `moecheck merge`.", rich_help_panel=_SCALE)] = "1/1",
    ray: Annotated[
        str | None,
        Option(
            metavar="[ADDRESS]", help="Run on a Ray cluster; with no address, a new local one.", rich_help_panel=_SCALE
        ),
    ] = None,
    device: Device = "auto",
    out: Annotated[Path | None, Option(help="The run's folder; the same one resumes. Default: runs/TARGET.")] = None,
    ledger: options.LedgerName = None,
    case_timeout: Timeout = 60,
    memory: options.Memory = None,
    min_judged: MinJudged = "90%",
    shrink_time: Annotated[float, Option(min=0, max=1e6, help="Seconds spent on each finding.")] = 30,
) -> None:
    """Search shapes, dtypes and parallel splits for bugs, and shrink what fails."""
    pins = replace(pins, fields=_preset_fields(model) | pins.fields)
    frugal, memory = memory is not None, memory or (None if steer else UNSTEERED_MEMORY)
    settings = Settings(target, seed, steer, memory, size, pins, _shard(shard), distributed)
    seconds = (
        options.duration(max_time, "--max-time") if max_time is not None else None if max_cases else _DEFAULT_SECONDS
    )
    share = options.share(min_judged, "--min-judged")
    limits = Limits(seconds, max_cases, max_findings, shrink_time, share, frozenset(require_kernel or ()))
    account = Account(Ledger.named(ledger, target), limits)
    folder = out or Path("runs", re.sub(r"\W+", "-", Path(target).name).strip("-")[:80])

    with contextlib.ExitStack() as stack:
        record = stack.enter_context(Record(folder))
        resources = stack.enter_context(cluster.connected(ray)) if ray else None
        for stop in (signal.SIGINT, signal.SIGTERM):  # a CI job's time limit is a Ctrl-C too
            signal.signal(stop, signal.default_int_handler)
        common = {
            "target": target,
            "device": device,
            "timeout": case_timeout,
            "memory": memory,
            "echo": 0,
            "rotate_configs": True,
            "frugal": frugal,
        }
        runners = _on_cluster(resources, workers, common) if resources else _on_this_machine(workers, settings, common)
        progress = stack.enter_context(Progress())
        sure = len(runners) if workers or resources else _SURE_WORKERS
        campaign = Campaign(settings, account, record, runners, out is not None, progress.news, sure)
        campaign.run(lambda: progress.update(campaign, campaign.worker_count))

    if campaign.scheduler is not None:
        rate = (account.tally.judged - campaign.judged_before) * 60 / max(campaign.seconds, 1e-9)
        show_account(account, record, campaign.facts, rate)
    if isinstance(campaign.error, OSError):
        raise InputError(f"cannot write to {folder}: {campaign.error.strerror}. The same --out resumes the run")
    if campaign.error is not None:
        raise campaign.error
    raise typer.Exit(_INTERRUPTED if campaign.interrupted and account.exit_status != 1 else account.exit_status)


def merge(
    runs: Annotated[list[Path], Argument(help="The folders of a campaign's shards.")],
    out: Annotated[Path, Option(help="The merged run's folder.")],
    ledger: options.LedgerName = None,
    require_kernel: Kernels = None,
    min_judged: MinJudged = "90%",
) -> None:
    """Join the shards of a campaign, with one list of findings and one exit status."""
    limits = Limits(
        min_judged=options.share(min_judged, "--min-judged"), required_kernels=frozenset(require_kernel or ())
    )
    account = Account(Ledger.named(ledger, str(read_description(runs[0]).get("target"))), limits)
    with Record(out) as record:
        facts = merging.merge(runs, record, account)
    say(f"merged  {len(runs)} runs into {out}")
    show_account(account, record, facts)
    raise typer.Exit(account.exit_status)


def _preset_fields(model: str | None) -> dict[str, Any]:
    if model is None:
        return {}
    case = require_preset(model).case(1)
    names = ("hidden", "intermediate", "experts", "top_k", "weight_format", "activation", "bias")
    return {name: getattr(case, name) for name in names}


def _shard(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)):
        raise InputError(f"--shard takes i/n, such as 2/8; got {text!r}")
    return int(found[1]), int(found[2])


def _on_this_machine(count: int | None, settings: Settings, common: dict[str, Any]) -> list[Runner]:
    cores, each = len(os.sched_getaffinity(0)), (1 + settings.distributed) * PROCESS_BYTES["cpu"]
    if count is None:
        room = SHARE_OF_FREE * free_host_bytes() / 2
        if settings.memory:
            room = min(room, MOST_FOR_PROCESSES * parse_bytes(settings.memory))
        count = max(1, min(cores // (settings.distributed or 1), _MOST_DEFAULT_WORKERS, int(room // each)))
    elif count * each > free_host_bytes():
        raise InputError(f"--workers {count} would not fit in this machine's memory")
    return [Worker(**common, number=number, threads=max(1, cores // count)) for number in range(count)]


def _on_cluster(resources: dict[str, float], count: int | None, common: dict[str, Any]) -> list[Runner]:
    cores, gpus = int(resources.get("CPU", 0)), 0 if common["device"] == "cpu" else int(resources.get("GPU", 0))
    count = count or min(cores, _SURE_WORKERS * gpus or cores)
    if not 1 <= count <= cores:
        raise InputError(f"--workers {count} needs as many CPUs, and the cluster has {cores}")
    share = gpus and 1 / -(-count // gpus)
    return [cluster.RayWorker(share, **common, threads=1) for _ in range(count)]
