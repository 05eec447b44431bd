"""What a report says to a person, and in which order. `most` is how many entries of any list are shown."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from moecheck.core.precision import Precision
from moecheck.reports.blocks import Block, Code, Fold, Heading, Items, Listing, Paragraph, Strong, Table, Text, showable

_OPEN_FAILURES, _OPEN_NOTES, _OPEN_CHANGES, _WIDTH = 3, 6, 3, 110
_TITLES = {"weight_format": "weights", "adapters": "adapters", "split": "split", "target": "target"}
_FIGURES = ["passed", "failed", "budget used", "abs. error", "rel. error", "ULPs", "adapter error caught"]
_LEGEND = (
    "T tokens, E experts, k per token, H hidden, I intermediate, L adapters, R LoRA rank. "
    "The contract says where a kernel may round."
)
_ACCURACY_LEGEND = (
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
    """One screen: the verdict, what it rests on, what changed, and the failures."""
    run, comparison, verdict = report["run"], report["comparison"], report["verdict"]
    title = verdict["status"].upper() + (f", {_headline(comparison)}" if comparison else "")
    against = [", against ", *_identity(comparison["baseline"])] if comparison else []
    lines: list[Text] = [[Strong("Why no pass: "), Code(reason)] for reason in verdict["reasons"][:most]]
    lines.append([Strong("Target: "), *_identity(run), *against])
    lines.append([Strong("Cases: "), _cases(report), ", on ", Code(run["device"] or "an unknown device")])
    lines += _contracts(run, "Contract: ", most)
    if comparison:
        lines += _changes(comparison, most)
    if known := report["known"]:
        lines.append([Strong("Known failures: "), *_counted(known, min(most, _OPEN_FAILURES))])
    lines += _some(_notes(run), min(most, _OPEN_NOTES), lambda note: [Strong("Note: "), Code(note)]).items
    return [Heading(f"moecheck: {title}", 1), Items(lines), *_failures(report, most), Paragraph(_LEGEND)]


def details(report: dict[str, Any], most: int) -> list[Block]:
    """The rest, folded."""
    sections = {
        "Before and after": _comparison(report["comparison"], most) if report["comparison"] else (),
        _accuracy_title(report["accuracy"]): _accuracy(report["accuracy"], most),
        "Tolerances to paste": _tolerances(report, most),
        "Kernels, libraries and notes": _background(report, most),
        "Why cases were not judged": _not_judged(report["not_judged"], most),
    }
    return [Fold(title, blocks) for title, section in sections.items() if (blocks := list(section))]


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
        parts += ["a looser contract"] * bool(comparison["looser_contract"])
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


def _contracts(run: dict[str, Any], label: str, most: int) -> list[Text]:
    contracts = run["precisions"]
    if not contracts:
        return [[Strong(label), "not recorded"]]

    def line(target: str) -> Text:
        whose = [Code(target), ": "] if len(contracts) > 1 else []
        return [Strong(label), *whose, str(Precision.from_dict(contracts[target]))]

    return _some(list(contracts), most, line).items


def _notes(run: dict[str, Any]) -> list[str]:
    """moecheck's own, which may qualify the verdict."""
    return [note for note in run["notes"] if note not in run["target_notes"]]


def _changes(comparison: dict[str, Any], most: int) -> Iterator[Text]:
    if looser := comparison["looser_contract"]:
        yield [Strong("Looser contract than the baseline's: "), Code("; ".join(looser))]
    counts = comparison["counts"]
    outcomes = ", ".join(f"{counts[key]:,} {name}" for key, name in _OUTCOMES.items() if counts[key])
    yield [Strong("Since the baseline: "), outcomes or "no case in common"]
    moved = [each for each in comparison["accuracy"] if each["change"] in ("less accurate", "more accurate")]
    moved.sort(key=lambda each: each["change"] != "less accurate")
    if moved:
        said = [f"{each['change']} in {each['group']} ({each['ratio']:.3g}× the error)" for each in moved]
        yield [Strong("Accuracy: "), "; ".join(said[:_OPEN_CHANGES]), _more(len(said) - _OPEN_CHANGES)]
    if speed := comparison["speed"]:
        yield [Strong("Speed: "), f"{speed['ratio']:.2f}× the time, as a geometric mean over {speed['timed']:,} cases"]
    for warning in comparison["warnings"][:most]:
        yield [Strong("Warning: "), Code(warning)]


def _cases(report: dict[str, Any]) -> str:
    counts = report["counts"]
    judged = ", ".join(f"{counts[name]:,} {name}" for name in ("pass", "fail", "crash", "timeout") if counts[name])
    said = f"{report['judged']:,} judged" + f" ({judged})" * bool(judged)
    said += f", {counts['skip']:,} skipped, {counts['inconclusive']:,} inconclusive"
    said += f", {counts['oom']:,} out of memory" * bool(counts["oom"])
    return said + f"; {report['sampled']:,} judged on a sample of their tokens" * bool(report["sampled"])


def _counted(cases: dict[str, int], most: int) -> list[str]:
    parts = [part for name, count in list(cases.items())[:most] for part in (", ", Code(name), f" ×{count:,}")]
    return [*parts[1:], _more(len(cases) - most)] if parts else ["none"]


def _more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""


def _background(report: dict[str, Any], most: int) -> Iterator[Block]:
    run, comparison, versions = report["run"], report["comparison"], report["run"]["versions"]
    lines: list[Text] = [[Strong("Triton kernels launched: "), *_counted(report["kernels"], most)]]
    for kernel, configs in list(report["configs"].items())[:most]:
        lines.append([Strong("Autotune configs judged: "), Code(kernel), " with ", *_counted(configs, most)])
    if libraries := ", ".join(f"{name} {versions[name]}" for name in ("torch", "triton") if name in versions):
        lines.append([Strong("Libraries: "), Code(libraries)])
    if len(report["known"]) > _OPEN_FAILURES:
        lines.append(
            [Strong("More known failures: "), *_counted(dict([*report["known"].items()][_OPEN_FAILURES:]), most)]
        )
    notes = [*_notes(run)[min(most, _OPEN_NOTES) :], *run["target_notes"]]
    lines += _some(notes, most, lambda note: [Strong("Note: "), Code(note)]).items
    if comparison:
        baseline = comparison["baseline"]
        if list(baseline["precisions"].values()) != list(run["precisions"].values()):
            lines += _contracts(baseline, "The baseline's contract: ", most)
        notes = [note for note in baseline["notes"] if note not in run["notes"]]
        lines += _some(notes, most, lambda note: [Strong("Note on the baseline: "), Code(note)]).items
    yield Items(lines)


def _not_judged(reasons: list[dict[str, Any]], most: int) -> Iterator[Block]:
    if reasons:
        yield _some(reasons, most, lambda each: [f"{each['status']} ×{each['cases']:,}: ", Code(each["reason"])])


def _comparison(comparison: dict[str, Any], most: int) -> Iterator[Block]:
    if fixed := comparison["fixed"]:
        yield Paragraph(Strong("Fixed"))
        yield _some(fixed, most, lambda each: [f"×{each['cases']:,}: ", Code(each["reason"].partition("\n")[0])])
    if lost := comparison["no_longer_judged"]:
        yield Paragraph(Strong("No longer judged"))
        yield _some(lost, most, lambda each: [Code(each["label"]), f" {each['status']}: ", Code(each["reason"])])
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
    yield Table(["case", "speed", "before, µs", "after, µs", "time"], rows, 2)


def _accuracy_title(groups: list[dict[str, Any]]) -> str:
    used = [each["budget_used"] for each in groups if each["budget_used"] is not None]
    return f"Accuracy: the passing cases use up to {max(used):.0%} of their rounding budget" if used else "Accuracy"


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
    yield Table(["dtype", *_FIGURES], [[each["name"], *figures(each)] for each in groups if each["by"] == "dtype"])
    yield Paragraph(_ACCURACY_LEGEND)
    for by, title in _TITLES.items():
        if chosen := [each for each in groups if each["by"] == by][: 2 * most]:
            rows: list[list[Text]] = [[Code(each["name"]), each["precision"], *figures(each)] for each in chosen]
            yield Table([title, "dtype", *_FIGURES], rows, 2)


def _failures(report: dict[str, Any], most: int) -> Iterator[Block]:
    """Each failure once. The first few are open, unless the baseline has them too."""
    chief, older = report["failures"], []
    if comparison := report["comparison"]:
        older = [each for each in chief if not each["newly_failing"]]
        chief = [each for each in chief if each["newly_failing"]]
        chief += [each for each in comparison["newly_failing"] if "in_ledger" in each]
    shown = chief[: min(most, _OPEN_FAILURES)]
    for each in shown:
        yield _failure_title(each)
        yield Listing("\n".join(_failure_lines(each)))
    if shown:
        listings: list[Block] = [Listing("\n".join([each["label"], *_failure_rest(each)])) for each in shown]
        has_traceback = any("\n" in each["reason"] for each in shown)
        yield Fold("Tracebacks, and those cases in full" if has_traceback else "Those cases in full", listings)
    if further := chief[len(shown) :]:
        yield _folded_failures("More new failures" if comparison else "More failures", further, most)
    if older:
        yield _folded_failures("Older failures, which the baseline has too", older, most)


def _folded_failures(title: str, failures: list[dict[str, Any]], most: int) -> Fold:
    blocks: list[Block] = []
    for each in failures[:most]:
        blocks += [_failure_title(each), Listing("\n".join([*_failure_lines(each), *_failure_rest(each)]))]
    if len(failures) > most:
        blocks.append(Paragraph(f"The JSON report has {len(failures) - most:,} more."))
    return Fold(f"{title}: {len(failures):,}, in {_case_count(sum(each['cases'] for each in failures))}", blocks)


def _failure_title(failure: dict[str, Any]) -> Paragraph:
    kind, new = "failure" if failure["status"] == "fail" else failure["status"], failure.get("newly_failing")
    name = kind.capitalize() if new is None else f"New {kind}" if new else f"Older {kind}"
    said = [Strong(name), f" in {_case_count(failure['cases'])}"]
    if new and new < failure["cases"]:
        said.append(f", {new:,} of them newly failing")
    if failure["flaky"]:
        said.append(f" (flaky, in {failure['flaky']:.0%} of runs)")
    if "in_ledger" in failure:
        said.append(" (in the ledger)")
    for separator, words in zip((": ", ", "), filter(None, (failure["cause"], failure["condition"])), strict=False):
        said += [separator, Code(words)]
    return Paragraph(said)


def _failure_lines(failure: dict[str, Any]) -> list[str]:
    """The smallest case, the reason's first line, and the command that shows it again."""
    return [failure["label"], _wrapped(failure["reason"].partition("\n")[0]), showable(failure["replay"], 1500)]


def _failure_rest(failure: dict[str, Any]) -> list[str]:
    lines = [f"case: {showable(json.dumps(failure['case']), 600)}"]
    if failure["shrunk_from"]:
        lines.append(f"shrunk from: {failure['shrunk_from']}")
    if traceback := failure["reason"].partition("\n")[2]:
        lines += showable(traceback, 3000).split("\n")[:40]
    return lines


def _case_count(count: int) -> str:
    return "1 case" if count == 1 else f"{count:,} cases"


def _tolerances(report: dict[str, Any], most: int) -> Iterator[Block]:
    if not (entries := report["tolerances"][: max(most, 6)]):
        return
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
