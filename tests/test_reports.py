"""What a report says of one run, and that outside text stays text in every format."""

import json
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import moecheck
from moecheck import Case, InputError, Report, build, expect, reference
from moecheck.fuzz.faults import CORRECT
from moecheck.records.finding import Finding
from moecheck.records.result import Result
from moecheck.records.run_folder import Record
from moecheck.reports.markdown import GITHUB_LIMIT
from tests.recording import NASTY, SMALL, Kernel, judged, nasty_run, record, report, some_cases


@pytest.fixture(scope="module")
def passes():
    return judged(Kernel, some_cases())


def test_the_figures_are_those_of_the_output():
    p = build(Case(20, 64, 32, 4, 2, ranks=(8,)))
    output, truth = Kernel(p)(p), reference.layer(p)
    figures, error = moecheck.judge(p, output).accuracy, output - truth
    assert figures["absolute"] == pytest.approx(float(error.abs().max()), 1e-3)
    assert figures["relative"] == pytest.approx(
        float((error.norm(dim=1) / truth.norm(dim=1)).square().mean() ** 0.5), 1e-3
    )
    assert 0.45 < moecheck.judge(p, truth.bfloat16()).accuracy["ulps"] <= 0.5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_adapter_error_that_is_said_to_be_seen_is_seen_and_half_of_it_is_not(dtype):
    p = build(Case(24, 128, 64, 4, 2, dtype, ranks=(8,)))
    expectation = expect(p)
    roughly, seen = (
        expectation.judge(expectation.truth.to(p.x.dtype), all_witnesses=each).accuracy["adapter_error_seen"]
        for each in (False, True)
    )
    assert seen < roughly < 2 * seen

    def statuses(share):
        wide = p.map(lambda t: t.double() if t.dtype == p.x.dtype else t)
        wrong = (replace(wide, **{n: replace(q, lora_b=q.lora_b * (1 + share))}) for n, q in wide.projections.items())
        return {expectation.judge(reference.layer(each).to(p.x.dtype), diagnose=False).status for each in wrong}

    assert statuses(1.15 * seen) == statuses(-1.15 * seen) == {"fail"}
    assert "pass" in statuses(seen / 2)


def test_pasted_tolerances_pass_correct_kernels_and_name_what_they_miss(passes, tmp_path):
    entries = report(record(tmp_path, passes), planted=True, atol=0.5, rtol=0.5).data["tolerances"]
    for case in some_cases(seed=7):
        (entry,), p = (each for each in entries if each["precision"] == case.dtype), build(case)
        truth = reference.layer(p).to(p.x.dtype)
        for kernel in CORRECT.values():
            torch.testing.assert_close(kernel(p)(p), truth, atol=entry["atol"], rtol=entry["rtol"])
    ours, theirs = (
        {fault["name"] for fault in each["faults"]["missed"]} for each in (entries[0], entries[0]["present"])
    )
    assert "adapter-one-percent-large" in ours < theirs
    assert "gate-and-up-swapped" not in ours
    assert entries[0]["atol"] < 10 * entries[0]["atol_used"]
    assert "may reject a correct kernel" in report(tmp_path, atol=1e-6, rtol=0).markdown()


def test_tolerances_follow_your_own_inputs():
    p = build(Case(8, 64, 64, 4, 2, ranks=(8,)))
    usual, faint = moecheck.tolerances(p), moecheck.tolerances(replace(p, x=p.x / 32), atol=1e-2, rtol=1e-2)
    assert faint.atol < usual.atol / 100
    assert "gate-and-up-swapped" in set(faint.present_missed) - set(faint.missed)


@pytest.mark.parametrize(
    ("statuses", "facts", "verdict"),
    [
        (["pass", "skip"], {}, "pass"),
        (["pass", "timeout"], {"exit_status": 0}, "fail"),
        (["skip", "inconclusive"], {}, "no pass"),
        ([], {}, "no pass"),
        (["pass"], {"cases": 2}, "no pass"),
        (["pass"], {"finished": False}, "no pass"),
        (["pass"], {"exit_status": 2, "complaints": ["No judged case launched it."]}, "no pass"),
    ],
)
def test_only_a_whole_run_that_judged_enough_is_a_pass(statuses, facts, verdict, tmp_path):
    made = report(record(tmp_path, [Result(SMALL, status) for status in statuses], **facts))
    assert made.markdown().startswith(f"## moecheck: {verdict.upper()}\n")
    suite = ElementTree.fromstring(made.junit())[0]
    assert (suite.get("failures") == suite.get("errors") == "0") == (verdict == "pass")
    assert int(suite.get("tests")) == len(suite) == len(statuses) + 1


def test_a_failure_has_its_diagnosis_and_a_command_whether_saved_or_not(tmp_path):
    saved, lost = Result(SMALL, "fail", "It is off.", "off"), Result(replace(SMALL, tokens=3), "crash", "Boom.", "boom")
    with Record(record(tmp_path, [saved, lost])) as run:
        path = run.save_finding(Finding(saved, SMALL), "kernel.py:layer")
    first, second = report(tmp_path).data["failures"]
    assert (first["reason"], shlex.split(first["replay"])[2]) == ("It is off.", str(path))
    assert Case.from_json(shlex.split(second["replay"])[3].removesuffix(")")) == lost.case


@pytest.mark.parametrize("text", [NASTY, "`", "\n\n<b>", " "])
def test_outside_text_stays_text(text, passes, tmp_path):
    made = report(nasty_run(tmp_path / "run", text), record(tmp_path / "base", passes))
    tokens = MarkdownIt("commonmark").enable("table").parse(made.markdown())
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline <= {"text", "code_inline", "strong_open", "strong_close"}
    assert all(
        token.content.startswith(("<details><summary>", "</details>")) for token in tokens if token.type == "html_block"
    )
    assert not any(
        "@all" in child.content for token in tokens for child in token.children or () if child.type == "text"
    )
    assert ElementTree.fromstring(made.junit()).find(".//error").get("message").startswith(f"crash: {text[:20]}")
    assert (made.html().count("</script>"), made.html().count("<img")) == (2, 0)
    assert not {"\x1b", "\0"} & set(made.markdown() + made.html() + made.junit() + made.json())
    assert made.data["run"]["target"] == text


@pytest.mark.parametrize("letter", ["x", "`", "\U0001f600", "\x1b"])
def test_sizes_are_bounded_whatever_the_run_holds(letter, passes, tmp_path):
    made = Report.of(nasty_run(tmp_path / "run", letter * 3000, 150), record(tmp_path / "base", passes), planted=False)
    assert len(made.markdown().encode()) < GITHUB_LIMIT
    assert made.markdown().count("<details>") == made.markdown().count("</details>")
    assert len(made.html().encode()) < 5_000_000


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=7,
)


@settings(max_examples=150)
@given(data=st.data(), value=ANYTHING)
def test_a_damaged_record_gives_a_report_or_an_input_error(data, value, passes, tmp_path_factory):
    folder = record(tmp_path_factory.mktemp("run"), passes[:1])
    line, facts = (json.loads((folder / name).read_text()) for name in ("results.jsonl", "run.json"))
    holder = data.draw(st.sampled_from([line, line["case"], line["accuracy"], facts]))
    holder[
        data.draw(
            st.sampled_from([*holder, *["coverage", "versions", "notes", "precisions", "configs"] * (holder is facts)])
        )
    ] = value
    (folder / "results.jsonl").write_text(json.dumps(line) + "\n")
    (folder / "run.json").write_text(json.dumps(facts))
    try:
        made = Report.of(folder, folder, planted=False)
        assert all((made.markdown(), made.html(), made.junit(), made.json()))
    except InputError:
        pass


def test_the_command_writes_each_format(moecheck, passes, tmp_path):
    record(tmp_path / "run", passes)
    done = moecheck("report", "run/run.json", "--no-planted", "--out", "all", "--json", "-")
    assert (done.returncode, json.loads(done.stdout)["verdict"]["status"]) == (0, "pass")
    assert {path.name for path in (tmp_path / "all").iterdir()} == {"report.md", "report.html", "junit.xml"}
