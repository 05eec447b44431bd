"""Before and after."""

import contextlib
import hashlib
import itertools
import os
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import yaml

from moecheck import Case, Supports, reference
from moecheck.core.target import FunctionTarget
from moecheck.fuzz.faults import FAULTS
from moecheck.harness.operations import OPERATIONS
from moecheck.harness.run_case import prepare_check, run_case
from moecheck.harness.timing import timed
from moecheck.records.result import Result
from moecheck.runs.revisions import _other_copies
from tests.commands import EXAMPLE, ROOT
from tests.recording import Kernel, Reordered, RoundsOnceMore, judged, record, report, some_cases


@pytest.fixture(scope="module")
def before():
    return judged(Kernel, some_cases())


@pytest.fixture
def compared(tmp_path):
    def compare(old, new, **facts):
        return report(record(tmp_path / "new", new, **facts), record(tmp_path / "old", old, commit="a"))

    return compare


def test_a_bug_is_newly_failing_with_its_cause_and_then_fixed(before, compared):
    after = judged(FAULTS["gate-and-up-swapped"].layer, some_cases()[:1])
    found = compared(before[:1], after).data["comparison"]
    assert (found["status"], found["newly_failing"][0]["cause"]) == ("regression", "gate and up swapped")
    assert "no regression: 1 fixed" in compared(after, before[:1]).markdown()


def test_one_more_rounding_is_less_accurate_and_one_fewer_is_no_regression(before, compared):
    after = judged(RoundsOnceMore, some_cases())
    assert compared(before, after).markdown().startswith("## moecheck: PASS, with a REGRESSION: less accurate")
    back = compared(after, before).data["comparison"]
    assert (back["status"], back["accuracy"][0]["change"]) == ("no regression", "more accurate")


def test_the_same_arithmetic_is_bit_identical(before, compared):
    made = compared(before, judged(Kernel, some_cases()), commit="b", code={"kernel.py": "1"})
    assert made.markdown().startswith("## moecheck: PASS, no regression: bit-identical")


def test_other_revisions_with_the_same_code_are_not_compared(before, compared):
    made = compared(before, before, commit="b")
    assert made.data["comparison"]["status"] == "not compared"
    assert "same hashes" in made.markdown().replace("\n", " ")
    assert "bit-identical" not in made.markdown()


def test_a_reordered_sum_is_no_regression_in_20_seeds(compared):
    for seed in range(20):
        checks = [prepare_check(case, OPERATIONS["layer"], "cpu") for case in some_cases(seed)[seed % 2 :: 2]]
        runs = []
        for kernel in (Kernel, Reordered):
            verdicts = [(each.case, each.run(FunctionTarget(lambda p, k=kernel: k(p)(p)))) for each in checks]
            runs.append([Result(case, v.status, accuracy=v.accuracy, digest=v.digest) for case, v in verdicts])
        assert compared(*runs).data["comparison"]["status"] == "no regression"
    assert runs[0][-1].digest != runs[1][-1].digest


def test_what_is_no_longer_judged_is_a_regression(before, compared):
    after = [*before[1:], Result(before[0].case, "skip", "not any more", declined=True)]
    assert "1 no longer judged" in compared(before, after).markdown().splitlines()[0]


def test_narrower_limits_are_a_regression_though_they_change_the_cases(before, compared):
    made = compared(before, before[2:3], supports=asdict(Supports(max_slots=0)))
    assert "3 no longer judged" in made.markdown().splitlines()[0]
    assert "bit-identical" not in compared(before, before[1:]).markdown().splitlines()[0]
    assert compared(before, before[2:3]).data["comparison"]["status"] == "not compared"


def test_a_run_of_one_target_pairs_with_a_run_of_several(before, compared):
    several = [replace(each, target=name) for each in before for name in ("kernel.py:layer", "other")]
    assert compared(several, before).data["comparison"]["counts"]["bit_identical"] == len(before)


@pytest.mark.parametrize(
    "facts",
    [
        {"commit": "b", "target": "elsewhere/kernel.py:layer"},
        {"commit": "a", "dirty": True},
        {"commit": "b", "code": {"kernel.py": "1"}, "outside_revision": ["kernel.py"]},
        {"complaints": ["4 of the 40 cases accepted were judged."]},
    ],
)
def test_what_was_not_really_compared_is_not_called_no_regression(facts, before, compared):
    assert compared(before, before, **facts).data["comparison"]["status"] == "not compared"


def test_a_case_that_fails_in_a_new_way_is_newly_failing(before, compared):
    def status(old, new):
        return compared(*([*before[1:], Result(before[0].case, *each)] for each in (old, new))).data["comparison"][
            "status"
        ]

    assert status(("fail", "", "bias missing"), ("crash", "", "SIGSEGV")) == "regression"
    assert status(("crash", "", "KeyError at k.py:9"), ("crash", "", "KeyError at k.py:12")) == "no regression"


def test_a_bug_of_one_among_several_targets_is_still_old_on_a_new_case(before, compared):
    old = [
        replace(each, target="kernel.py:layer") for each in (*before[1:], Result(before[0].case, "fail", "", "bias"))
    ]
    new = [*before[1:], Result(replace(before[0].case, seed=99), "fail", "", "bias")]
    assert not compared([*old, replace(before[0], target="other")], new).data["comparison"]["newly_failing"]


def test_a_loss_in_one_case_is_not_diluted_and_one_on_few_tokens_is_not_dismissed(before, compared):
    def scaled(seed, factors):
        errors = [(1 + n / 100) * factor for n, factor in enumerate(factors)]
        return replace(
            before[0], case=replace(before[0].case, seed=seed), accuracy={"by_group": errors}, digest=str(errors)
        )

    old = [scaled(seed, [1] * 16) for seed in range(12)]
    new = [scaled(0, [2] * 16), *(scaled(seed, [1.01, 0.99] * 8) for seed in range(1, 12))]
    assert compared(old, new).data["comparison"]["status"] == "regression"
    assert compared([scaled(0, [1] * 5)], [scaled(0, [2] * 5)]).data["comparison"]["status"] == "not compared"


def test_a_call_that_only_repeats_its_first_answer_gets_no_time(before, device):
    answers = {}
    idle = FunctionTarget(lambda p: answers.setdefault("first", Kernel(p)(p)))
    assert timed(before[0], idle, device, contextlib.nullcontext).status == "fail"


def test_a_call_that_goes_wrong_while_it_is_timed_fails_its_case(before, device):
    calls = itertools.count()
    tiring = FunctionTarget(lambda p: Kernel(p)(p) * (next(calls) < 3))
    assert timed(before[0], tiring, device, contextlib.nullcontext).status == "fail"


def test_an_old_copy_of_a_changed_file_is_noticed(tmp_path):
    (tmp_path / "copy/kern").mkdir(parents=True)
    (tmp_path / "copy/kern/__init__.py").write_text("new")
    installed, changed = tmp_path / "site/kern/__init__.py", ["kern/__init__.py", "gone.py"]
    assert list(_other_copies({installed: "old"}, changed, tmp_path / "copy")) == [str(installed)]
    assert list(_other_copies({installed: hashlib.sha256(b"new").hexdigest()}, changed, tmp_path / "copy")) == []


def test_runs_that_differ_in_cases_or_device_say_so(before, compared):
    found = compared(before[:2], before[2:], device="H100").data["comparison"]
    assert found["status"] == "not compared"
    assert [each[:31] for each in found["warnings"][-2:]] == [
        "The runs differ in their cases:",
        "The runs differ in their device",
    ]


def test_speed_stands_beside_it_where_both_were_timed(before, compared):
    def at(*times):
        timings = [{"microseconds": each, "spread": 3, "in_graph": True} for each in times]
        return [replace(result, timing=timing) for result, timing in zip(before, timings, strict=False)]

    speed = compared(at(100, 100), at(104, 200)).data["comparison"]["speed"]
    assert [each["change"] for each in speed["cases"]] == ["within noise", "slower"]
    assert compared(before, at(104, 200)).data["comparison"]["speed"] is None


def test_order_within_an_aligned_group_is_free(device):
    def backwards(p):
        ids, experts, count = reference.align(p)
        return ids[[1, 0, *range(2, len(ids))]], experts, count

    case = Case(5, 1, 1, 1, 1, stage="align")
    first, second = (run_case(case, FunctionTarget(f, stage="align"), device) for f in (reference.align, backwards))
    assert (second.status, second.digest) == ("pass", first.digest)


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, name, *texts):
    git(folder, "init", "-q")
    for text in texts:
        (folder / name).write_text(text)
        git(folder, "add", name)
        git(folder, "commit", "-qm", "change")


def test_the_workflow_finds_a_bug_and_leaves_the_work_tree_alone(tmp_path):
    origin, work, tools = tmp_path / "origin", tmp_path / "work", tmp_path / "tools"
    right = EXAMPLE.read_text() + "\nmy_layer.supports = moecheck.Supports(max_slots=1, max_experts=2, max_rank=8)\n"
    origin.mkdir()
    commit(origin, "my_kernel.py", "", right, right.replace("out += q.bias[e]", "pass"))
    git(tmp_path, "clone", "-q", "--depth", "2", f"file://{origin}", "work")
    (work / "my_kernel.py").write_text("unsaved work")
    tools.mkdir()
    few = "--tokens 2 --hidden 32 --intermediate 32 --dtype fp16 --workers 1 --shrink-time 0 --no-planted --time"
    for name, body in {
        "gh": 'cp "$5" "$POSTED"',
        "moecheck": f'exec "{sys.executable}" -m moecheck "$@" {few}',
    }.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)

    workflow = yaml.safe_load((ROOT / "examples/github-workflow.yml").read_text())
    env = (
        os.environ
        | workflow["env"]
        | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary"), "POSTED": str(tmp_path / "posted")}
    )
    env |= {"PATH": f"{tools}:{env['PATH']}", "PYTHONPATH": str(ROOT), "PR": "1"}
    commands = [
        step["run"] for step in workflow["jobs"]["compare"]["steps"] if "run" in step and step["name"] != "Install"
    ]
    assert [subprocess.call(["bash", "-ec", command], cwd=work, env=env) for command in commands] == [1, 0, 0]
    posted = (tmp_path / "posted").read_text()
    assert posted == (tmp_path / "summary").read_text()
    for words in ("**New failure** in ", "the time, as a geometric mean", git(work, "rev-parse", "HEAD^")[:12]):
        assert words in posted
    assert (work / "my_kernel.py").read_text() == "unsaved work"
    assert git(work, "status", "--porcelain").split() == ["M", "my_kernel.py", "??", "moecheck-report/"]


def test_a_kernel_that_is_loaded_from_the_work_tree_is_not_called_bit_identical(moecheck, tmp_path):
    commit(tmp_path, "kernel.py", EXAMPLE.read_text(), EXAMPLE.read_text() + "\n# tidied\n")
    wrapper = f"import sys, built\nsys.path.insert(0, {str(tmp_path)!r})\nfrom kernel import my_layer\n"
    (tmp_path / "wrapper.py").write_text(wrapper)
    options = ("--fuzz", 2, "--workers", 1, "--tokens", 2, "--no-planted", "--fail-on-regression")
    done = moecheck("compare", "HEAD~", "--target", "wrapper.py:my_layer", "--setup", "touch built.py", *options)
    assert done.returncode == 2, done.stdout + done.stderr
    assert ("same hashes" in done.stdout.replace("\n", " "), "bit-identical" in done.stdout) == (True, False)
    assert not (tmp_path / "built.py").exists()
    for arguments, message in (
        (["nowhere"], "no revision"),
        (["HEAD"], "both revisions are"),
        (["HEAD~", "--setup", "exit 3"], "--setup exited with status 3"),
    ):
        assert message in moecheck("compare", *arguments).stderr
    assert not (tmp_path / "runs/compare/report.md").exists()
