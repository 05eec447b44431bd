"""What a report shows on its first screen, and what it folds."""

import json
import re
from dataclasses import replace

import pytest

from moecheck import Case, InputError
from moecheck.core.precision import Precision
from moecheck.records.finding import Finding
from moecheck.records.result import Result
from moecheck.records.run_folder import Record
from tests.recording import NASTY, SMALL, record, report

CASES = [Case(16, 64, 64, 4, 2, seed=seed) for seed in range(10)]
PASSES = [Result(case, "pass", digest="0") for case in CASES]
TRACEBACK = "The process died.\nTraceback (most recent call last):\n  File kernel.py, line 3, in launch"


def visible(markdown):
    """The lines that show while every fold is closed."""
    lines, depth = [], 0
    for line in markdown.splitlines():
        if not depth and line and not line.startswith("```"):
            lines.append(line)
        depth += line.startswith("<details>") - line.startswith("</details>")
    return "\n".join(lines)


def finding(rows, tokens, reason, condition=""):
    shrunk = Result(replace(SMALL, tokens=tokens), rows[0].status, reason)
    return Finding(shrunk, rows[0].case, len(rows), condition=condition, members=tuple(row.case.id for row in rows))


def with_findings(folder, results, findings, **facts):
    with Record(record(folder, results, **facts)) as run:
        for each in findings:
            run.save_finding(each, "kernel.py:layer")
    return folder


def test_a_failing_comparison_fits_one_screen_and_lists_each_failure_once(tmp_path):
    wrong = [Result(case, "fail", "A large case is off.", "one cause") for case in CASES[:6]]
    crash = Result(CASES[6], "crash", TRACEBACK, "SIGSEGV")
    findings = [
        finding(wrong[:3], 1, "The old bug."),
        finding(wrong[3:], 2, "The new bug.", "fails only with adapters"),
        finding([crash], 3, TRACEBACK),
    ]
    facts = {"notes": ["Never judged: bias."], "target_notes": ["Built with -O3."]}
    facts |= {"precision": Precision().to_dict(), "configs": {"matmul": {"BLOCK=64": 7}}}
    after = with_findings(tmp_path / "after", [*wrong, crash, *PASSES[7:]], findings, **facts)
    made = report(after, record(tmp_path / "before", [*wrong[:4], *PASSES[4:]]))

    text, screen = made.markdown(), visible(made.markdown())
    assert [(each["cases"], each["newly_failing"]) for each in made.data["failures"] if not each["condition"]] == [
        (3, 0),
        (1, 1),
    ]
    assert len(screen.splitlines()) <= 25
    assert "**New failure** in 3 cases, 2 of them newly failing: `fails only with adapters`" in screen
    assert "Older failures, which the baseline has too: 1, in 3 cases" in screen
    for shown in ("The new bug.", "The process died.", "Never judged: bias.", str(Precision())):
        assert (text.count(shown), shown in screen) == (1, True)
    for folded in ("The old bug.", "line 3, in launch", "Built with -O3.", "BLOCK=64"):
        assert (text.count(folded), folded in screen, folded in made.html()) == (1, False, True)
    assert "A large case" not in text


def test_a_finding_that_lists_no_cases_gets_them_by_its_cause(tmp_path):
    wrong = [Result(case, "fail", "", "bias missing") for case in CASES[:2]]
    saved = Finding(Result(SMALL, "fail", "", "bias missing"), CASES[0], 2)
    after = with_findings(tmp_path / "after", [*wrong, *PASSES[2:]], [saved])
    for path in after.glob("failures/*.json"):
        old = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("members", "condition")}
        path.write_text(json.dumps(old))
    made = report(after, record(tmp_path / "before", [wrong[0], *PASSES[1:]]))
    assert [(each["label"], each["cases"]) for each in made.data["comparison"]["newly_failing"]] == [(str(SMALL), 1)]
    assert "**Contract:** not recorded" in made.markdown()


def test_a_newly_failing_case_is_shown_though_a_ledger_excuses_it(tmp_path):
    after = record(tmp_path / "after", [Result(CASES[0], "fail", "It is off.", known="a bug"), *PASSES[1:]])
    screen = visible(report(after, record(tmp_path / "before", PASSES)).markdown())
    assert "**New failure** in 1 case (in the ledger)" in screen


@pytest.mark.parametrize("several", [False, True])
def test_a_looser_contract_is_a_regression_and_a_tighter_one_is_not(several, tmp_path):
    def run(name, contract):
        both = {"other": Precision().to_dict(), NASTY: contract.to_dict()}
        return record(tmp_path / name, PASSES, **{"precisions": both} if several else {"precision": contract.to_dict()})

    tight, loose = run("tight", Precision()), run("loose", Precision(intermediates="bfloat16"))
    made = report(loose, tight)
    assert made.markdown().startswith("## moecheck: PASS, with a REGRESSION: a looser contract\n")
    assert re.search("Looser contract.*intermediates in bfloat16", visible(made.markdown()))
    assert "a looser contract" in made.junit()
    assert "<img" not in made.html()
    assert re.search("Contract.*intermediates in bfloat16", visible(report(loose).markdown()))
    assert report(tight, loose).data["comparison"]["status"] == "no regression"


def test_a_malformed_contract_names_its_file(tmp_path):
    with pytest.raises(InputError, match=r"run\.json: rounds must be"):
        report(record(tmp_path, PASSES, precision={"rounds": ["anywhere"]}))
