"""Joining the shards of a campaign into one run."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import survey
from moecheck.records.run_folder import Record, read_description, read_findings, read_profile, read_results


def merge(folders: Sequence[Path], record: Record, account: Account) -> dict[str, Any]:
    """Fill `record` and `account` from those runs, and return the merged run's description."""
    if record.folder.resolve() in (folder.resolve() for folder in folders):
        raise InputError(f"--out must not be one of the runs that are merged: {record.folder}")
    runs = [_campaign(folder) for folder in folders]
    for folder, run in zip(folders, runs, strict=True):
        for name, value in _identity(run).items():
            if value != _identity(runs[0])[name]:
                raise InputError(f"{folder} and {folders[0]} are not shards of one campaign: they differ in {name}")
    shards, count = [run["settings"]["shard"][0] for run in runs], runs[0]["settings"]["shard"][1]
    if len(set(shards)) < len(shards):
        raise InputError(f"shard {max(shards, key=shards.count)}/{count} is given twice")
    if len(shards) < count:
        account.gaps.append(f"Only {len(shards)} of the {count} shards were merged.")
    account.gaps += [
        f"{folder} did not finish." for folder, run in zip(folders, runs, strict=True) if not run.get("finished")
    ]

    record.start_afresh()
    findings = account.findings
    for finding in (each for folder in folders for each in read_findings(folder)):
        findings.add(finding)
    is_whole = True
    for folder, run in zip(folders, runs, strict=True):
        before = account.tally.total
        for result in read_results(folder):
            record.append(account.add(replace(result, profile=read_profile(folder, result.key))))
        if run.get("finished") and (held := account.tally.total - before) != run.get("cases"):
            account.gaps.append(f"{folder} counts {run.get('cases')} cases, and its results.jsonl holds {held}.")
            is_whole = False
    findings.settle_unshrunk()
    # A finding with no cases is one that the ledger now knows, or one whose lines were lost.
    findings.found = [
        each for each in findings.found if each.cases or not (is_whole or account.ledger.note(each.result).known)
    ]
    for finding in findings.found:
        record.save_finding(finding, runs[0]["target"])

    account.coverage.survey(survey(_space(runs[0]), runs[0]["settings"].get("size") or "small"))
    facts = runs[0] | account.to_dict() | {"command": "merge", "merged": list(map(str, folders))}
    facts["device"] = ", ".join(dict.fromkeys(run["device"] for run in runs))
    facts["seconds"] = sum(run.get("seconds", 0) for run in runs)
    record.describe(facts)
    return facts


def _campaign(folder: Path) -> dict[str, Any]:
    run = read_description(folder)
    with contextlib.suppress(KeyError, TypeError, IndexError, AttributeError):
        if run["command"] == "fuzz" and _identity(run) and _space(run) and run["device"] and run["target"]:
            return run
    raise InputError(f"{folder} holds no run of `moecheck fuzz`")


def _space(run: dict[str, Any]) -> Space:
    settings = run["settings"]
    return Space(
        Supports(**run["supports"]),
        Pins(**settings["pins"]),
        run["memory"],
        (run["device_type"],),
        settings["distributed"],
    )


def _identity(run: dict[str, Any]) -> dict[str, Any]:
    """Steered shards may have their own seeds."""
    settings = run["settings"] | {name: run[name] for name in ("commit", "max_cases")}
    settings |= {"supports": Supports(**run["supports"])}  # limits that an older run does not list have their defaults
    settings |= {"shard": run["settings"]["shard"][1], "the target's code": run["fingerprint"]}
    return settings | {"seed": None} if settings["steer"] else settings
