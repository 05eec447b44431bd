"""What a report says to a person, and in which order. `most` is how many entries of any list are shown."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from moecheck.reports.blocks import Block, Code, Fold, Heading, Items, Listing, Paragraph, Strong, Table, Text, showable

_OPEN_FAILURES, _WIDTH = 3, 110
_TITLES = {"weight_format": "weights", "adapters": "adapters", "split": "split", "target": "target"}
_FIGURES = ["passed", "failed", "budget used", "abs. error", "rel. error", "ULPs", "adapter error seen"]
_LEGEND = (
    "Of the cases that passed: the largest share of the rounding budget, where 100% fails; the largest absolute error; "
    "the median relative error; the most ULPs; and the smallest error in an adapter's term that would have failed."
)
_FLAGGING = (
    "Groups of tokens whose error moved are compared in pairs. A change is flagged if it is beyond chance and over 2%, "
    "or in float32 over 4×, which a reordered sum can cause."
)
_FALSELY_CAUGHT = " Some faults may count as caught for that reason alone."
_OUTCOMES = {
    "newly_failing": "newly failing",
    "no_longer_judged": "no longer judged",
    "fixed": "fixed",
    "still_failing": "still failing",
    "bit_identical": "bit-identical",
    "changed": "passing with other bits",
    "not_compared": "not judged in both",
}


def opening(report: dict[str, Any], most: int) -> list[Block]:
    """The verdict, what it rests on, and the comparison."""
    run, comparison, verdict = report["run"], report["comparison"], report["verdict"]
    title = verdict["status"].upper() + (f", {_headline(comparison)}" if comparison else "")
    basis: list[Text] = [[Strong("Why no pass: "), Code(reason)] for reason in verdict["reasons"][:most]]
    basis += [[Strong("Target: "), *_identity(run)]]
    basis += [[Strong("Baseline: "), *_identity(comparison["baseline"])]] if comparison else []
    basis += [[Strong("Device: "), *_device(run)], [Strong("Cases: "), _cases(report)]]
    basis += [[Strong("Triton kernels launched: "), *_kernels(report["kernels"], most)]]
    basis += [[Strong("Note: "), Code(note)] for note in run["notes"][:most]]
    own_notes = [note for note in comparison["baseline"]["notes"] if note not in run["notes"]] if comparison else []
    basis += [[Strong("Note on the baseline: "), Code(note)] for note in own_notes[:most]]
    basis += [[Strong("Known failure: "), Code(name), f" ×{n:,}"] for name, n in list(report["known"].items())[:most]]
    blocks: list[Block] = [Heading(f"moecheck: {title}", 1), Items(basis)]
    if reasons := report["not_judged"]:
        lines = _some(reasons, most, lambda each: [f"{each['status']} ×{each['cases']:,}: ", Code(each["reason"])])
        blocks.append(Fold("Why cases were not judged", [lines]))
    return blocks + (list(_comparison(comparison, most)) if comparison else [])


def details(report: dict[str, Any], most: int) -> list[Block]:
    return [*_accuracy(report["accuracy"], most), *_failures(report["failures"], most), *_tolerances(report, most)]


def coverage(report: dict[str, Any], most: int) -> list[Block]:
    if not (found := report["coverage"]):
        return []
    title = f"{found['pairs_judged']:,} of {found['pairs_possible']:,} pairs of features were judged together"
    missed = [f"never reached: {each}" for each in found["never_reached"]]
    missed += [f"never together: {each}" for each in found["never_together"]]
    return [Fold(title, [_some(missed, most, Code)]) if missed else Paragraph(f"{title}.")]


def _headline(comparison: dict[str, Any]) -> str:
    counts = comparison["counts"]
    if comparison["status"] == "regression":
        parts = [
            f"{counts[name]:,} {_OUTCOMES[name]}" for name in ("newly_failing", "no_longer_judged") if counts[name]
        ]
        parts += ["less accurate"] * any(each["change"] == "less accurate" for each in comparison["accuracy"])
        return f"with a REGRESSION: {', '.join(parts)}"
    if comparison["status"] == "not compared":
        return "and NOT COMPARED with the baseline"
    if counts["only_in_baseline"] or counts["only_in_run"]:
        return "no regression in the cases that both runs have"
    same = counts["bit_identical"] and not counts["changed"] and not counts["fixed"] and not counts["still_failing"]
    return "no regression" + f": {counts['fixed']:,} fixed" * bool(counts["fixed"]) + ": bit-identical" * bool(same)


def _identity(run: dict[str, Any]) -> list[str]:
    commit = run["revision"] or run["commit"]
    where = [" at commit ", Code(commit[:12])] if commit else [", not tracked by git"]
    return [Code(run["target"] or "unknown"), *where, " with uncommitted changes" * bool(run["dirty"])]


def _device(run: dict[str, Any]) -> list[str]:
    libraries = ", ".join(f"{name} {run['versions'][name]}" for name in ("torch", "triton") if name in run["versions"])
    return [Code(run["device"] or "unknown"), *([" with ", Code(libraries)] if libraries else [])]


def _cases(report: dict[str, Any]) -> str:
    counts = report["counts"]
    judged = ", ".join(f"{counts[name]:,} {name}" for name in ("pass", "fail", "crash", "timeout") if counts[name])
    said = f"{report['judged']:,} judged" + f" ({judged})" * bool(judged)
    said += f", {counts['skip']:,} skipped, {counts['inconclusive']:,} inconclusive"
    said += f", {counts['oom']:,} out of memory" * bool(counts["oom"])
    return said + f"; {report['sampled']:,} judged on a sample of their tokens" * bool(report["sampled"])


def _kernels(launches: dict[str, int], most: int) -> list[str]:
    parts = [part for name, cases in list(launches.items())[:most] for part in (", ", Code(name), f" ×{cases:,}")]
    return [*parts[1:], f" and {len(launches) - most} more" * (len(launches) > most)] if parts else ["none"]


def _comparison(comparison: dict[str, Any], most: int) -> Iterator[Block]:
    yield Heading("Before and after")
    for warning in comparison["warnings"]:
        yield Listing(_wrapped(f"Warning: {warning}"))
    counts = comparison["counts"]
    yield Paragraph(
        "Cases: " + (", ".join(f"{counts[k]:,} {name}" for k, name in _OUTCOMES.items() if counts[k]) or "none") + "."
    )
    if comparison["newly_failing"]:
        yield from _each_failure("Newly failing", comparison["newly_failing"], most)
    if fixed := comparison["fixed"]:
        yield Fold("What was fixed", [_some(fixed, most, lambda each: [f"×{each['cases']:,}: ", Code(each["reason"])])])
    if lost := comparison["no_longer_judged"]:
        lines = _some(lost, most, lambda each: [Code(each["label"]), f" {each['status']}: ", Code(each["reason"])])
        yield Fold("What is no longer judged", [lines])
    if changes := comparison["accuracy"]:
        rows: list[list[Text]] = [
            [
                each["group"],
                Strong(each["change"]) if each["change"] != "no change" else "not flagged",
                f"{each['ratio']:.3g}×",
                f"{each['worse']:,} of {each['pairs']:,}",
                f"{max(each['p'], 1e-99):.0e}" if each["p"] < 0.01 else f"{each['p']:.2f}",
            ]
            for each in changes[: 2 * most]
        ]
        yield Table(["where bits changed", "accuracy", "error, after ÷ before", "token groups worse", "p"], rows, 2)
        yield Paragraph(_FLAGGING)
    if speed := comparison["speed"]:
        yield from _speed(speed, most)


def _speed(speed: dict[str, Any], most: int) -> Iterator[Block]:
    def time(case: dict[str, Any], when: str, in_graph: bool) -> str:
        return f"{case[when]:,.0f}" + " eager" * (not in_graph and any(case["in_graph"]))

    rows: list[list[Text]] = [
        [
            Code(each["label"]),
            each["change"],
            *map(time, [each] * 2, ("before", "after"), each["in_graph"]),
            f"{each['after'] / each['before']:.2f}×",
        ]
        for each in speed["cases"][: 2 * most]
    ]
    table = Table(["case", "speed", "before, µs", "after, µs", "time"], rows, 2)
    said = f"It takes {speed['ratio']:.2f}× the time, as a geometric mean over {speed['timed']:,} cases"
    yield from (Paragraph(f"{said}."), table) if len(rows) <= 6 else (Fold(said, [table]),)


def _accuracy(groups: list[dict[str, Any]], most: int) -> Iterator[Block]:
    def figures(group: dict[str, Any]) -> list[Text]:
        used, seen = group["budget_used"], group["adapter_error_seen"]
        errors = (_figure(group[name]) for name in ("absolute", "relative", "ulps"))
        shares = (
            "-" if used is None else f"{used:.0%}",
            "-" if seen is None else f"{np.format_float_positional(100 * seen, 2, fractional=False, trim='-')}%",
        )
        return [f"{group['passed']:,}", f"{group['failed']:,}", shares[0], *errors, shares[1]]

    if not groups:
        return
    yield Heading("Accuracy")
    yield Table(["dtype", *_FIGURES], [[each["name"], *figures(each)] for each in groups if each["by"] == "dtype"])
    yield Paragraph(_LEGEND)
    tables: list[Block] = []
    for by, title in _TITLES.items():
        if chosen := [each for each in groups if each["by"] == by][: 2 * most]:
            rows: list[list[Text]] = [[Code(each["name"]), each["precision"], *figures(each)] for each in chosen]
            tables.append(Table([title, "dtype", *_FIGURES], rows, 2))
    yield Fold("By weight format, adapters and split", tables)


def _failures(failures: list[dict[str, Any]], most: int) -> Iterator[Block]:
    if failures:
        yield Heading("Failures")
        yield from _each_failure("", failures, most)


def _each_failure(title: str, failures: list[dict[str, Any]], most: int) -> Iterator[Block]:
    def blocks(each: dict[str, Any]) -> Iterator[Block]:
        cause = [": ", Code(each["cause"])] if each["cause"] else []
        flaky = f"; flaky, in {each['flaky']:.0%} of runs" if each["flaky"] else ""
        yield Paragraph([Strong(title or each["status"].capitalize()), *cause, f" (×{each['cases']:,}{flaky})"])
        lines = [each["label"] + (f"    shrunk from {each['shrunk_from']}" if each["shrunk_from"] else "")]
        lines += [_wrapped(each["reason"]), "", showable(each["replay"], 1500)]
        yield Listing("\n".join(lines + [f"# {showable(json.dumps(each['case']), 600)}"] * (not title)))

    yield from (block for each in failures[: min(most, _OPEN_FAILURES)] for block in blocks(each))
    if folded := [block for each in failures[_OPEN_FAILURES:most] for block in blocks(each)]:
        yield Fold(f"{len(folded) // 2} more", folded)
    if len(failures) > most:
        yield Paragraph(f"The JSON report has {len(failures) - most:,} more.")


def _tolerances(report: dict[str, Any], most: int) -> Iterator[Block]:
    if not (entries := report["tolerances"][: max(most, 6)]):
        return
    yield Heading("Tolerances to paste")
    lines = [
        f"torch.testing.assert_close(out, ref, atol={each['atol']:g}, rtol={each['rtol']:g})"
        f"  # {_tolerance_name(each)}; outputs of rms {each['output_rms']:.2g}"
        for each in entries
    ]
    yield Listing("\n".join(showable(line, 300).replace("\n", " ") for line in lines))
    yield Paragraph(
        "These are the tightest that correct rounding needs on this run's shapes and inputs, for a reference that is "
        "computed in higher precision and rounded once. The atol grows with the outputs."
    )
    for each in entries:
        name = each["precision"]
        used = f" This target's own errors need an atol of {each['atol_used']:g}." if each["atol_used"] else ""
        yield from _missed(f"In {name} they", each["faults"], most, used)
        if theirs := each["present"]:
            who = f"In {name} your atol={theirs['atol']:g}, rtol={theirs['rtol']:g}"
            if theirs["atol"] < theirs["atol_needed"]:
                yield Paragraph(
                    f"{who} may reject a correct kernel, which at that rtol can need atol={theirs['atol_needed']:g}."
                    + _FALSELY_CAUGHT
                )
            yield from _missed(who, theirs["faults"], most, "")


def _tolerance_name(entry: dict[str, Any]) -> str:
    stage, values = entry["stage"], entry["values"]
    return entry["precision"] + f", {stage} stage" * (stage != "layer") + f", {values} values" * (values != "unit")


def _missed(who: str, faults: dict[str, Any] | None, most: int, more: str) -> Iterator[Block]:
    def line(fault: dict[str, Any]) -> Text:
        also = "" if fault["moecheck_catches"] else " moecheck misses it too on these small cases."
        return [Code(fault["name"]), f": {fault['description'].replace('`', '')}{also}"]

    if faults and faults["missed"]:
        inside: list[Block] = [_some(faults["missed"], 2 * most, line)]
        inside.append(Paragraph(f"The faults were tried on cut-down copies of a few of the cases.{more}"))
        yield Fold(f"{who} miss {len(faults['missed'])} of {faults['tried']} planted faults", inside)
    elif faults and not faults["tried"]:
        yield Paragraph(f"{who} could not be tried: no planted fault applies to these cases.{more}")
    elif faults:
        yield Paragraph(f"{who} miss none of {faults['tried']} planted faults.{more}")


def _some(entries: Sequence[Any], most: int, line: Callable[[Any], Text]) -> Items:
    return Items([*map(line, entries[:most]), *[f"and {len(entries) - most:,} more"] * (len(entries) > most)])


def _wrapped(text: str) -> str:
    lines = showable(text, 1500).split("\n")[:30]
    return "\n".join(textwrap.fill(line, _WIDTH, break_on_hyphens=False) for line in lines)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10 <= value < 1e6 else f"{value:.2g}" if value >= 0.001 or not value else f"{value:.1e}"
