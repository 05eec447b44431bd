"""A campaign's bookkeeping: findings, resuming, shards and the ledger."""

import gc
import hashlib
import itertools
from dataclasses import replace
from types import FunctionType

import pytest

from moecheck import Case, InputError
from moecheck.core.pins import Pins
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.merging import merge
from moecheck.fuzz.campaign.settings import Limits
from moecheck.fuzz.search import steering
from moecheck.fuzz.search.features import Coverage
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.run_folder import Record, read_findings, read_results
from tests.scripted import campaign, fails_if, passes

GELU = fails_if(gelu=lambda case: case.activation == "gelu")
KNOWN = '[[known]]\nlink = "https://example.org/1"\nwhen = { activation = "gelu" }'


@pytest.fixture(autouse=True)
def short_survey(monkeypatch):
    monkeypatch.setattr(steering, "SURVEYED", 4)


def numbered(folder):
    return sorted((result.index, result.case.id) for result in read_results(folder) if result.index is not None)


def test_three_bugs_are_three_findings_each_at_its_threshold(tmp_path):
    bugs = fails_if(many=lambda c: c.experts > 40, long=lambda c: c.tokens > 20, both=lambda c: c.bias and c.slots > 1)
    run = campaign(tmp_path, bugs, 120, workers=2)
    found = {each.result.signature: replace(each.result.case, seed=0) for each in read_findings(tmp_path)}
    assert found == {
        "many": Case(1, 32, 32, 41, 1),
        "long": Case(21, 32, 32, 1, 1),
        "both": Case(1, 32, 32, 1, 1, bias=True, ranks=(1, 1)),
    }
    assert sum(each.cases for each in run.account.findings.found) == run.account.tally.failures
    assert run.account.exit_status == 1


def test_two_bugs_with_no_known_cause_stay_apart(tmp_path):
    def outcome(case):
        return Result(case, "fail") if case.dtype == "float16" or case.negative_ids else passes(case)

    assert len(campaign(tmp_path, outcome, 80).account.findings.found) == 2


def test_a_flaky_failure_has_its_rate(tmp_path):
    calls = itertools.count()
    campaign(tmp_path, fails_if(race=lambda case: case.bias and next(calls) % 3 == 0))
    (finding,) = read_findings(tmp_path)
    assert finding.flaky
    assert 0.2 < finding.failed / finding.runs < 0.5
    assert finding.result.case.tokens == 1


def test_unsteered_cases_depend_on_neither_workers_nor_results_nor_shards(tmp_path):
    campaign(tmp_path / "one", steer=False)
    campaign(tmp_path / "three", GELU, workers=3, steer=False)
    shards = [tmp_path / f"shard{i}" for i in (1, 2, 3)]
    for i, folder in enumerate(shards, 1):
        campaign(folder, GELU, steer=False, shard=(i, 3))
    with Record(tmp_path / "all") as record:
        facts = merge(shards, record, Account(Ledger(), Limits()))
    assert numbered(tmp_path / "one") == numbered(tmp_path / "three") == numbered(tmp_path / "all")
    assert (facts["cases"], len(facts["findings"]), facts["exit_status"]) == (40, 1, 1)


def test_a_missing_or_foreign_shard_is_no_pass(tmp_path):
    campaign(tmp_path / "a", cases=4, steer=False, shard=(1, 2))
    campaign(tmp_path / "b", cases=4, steer=False, shard=(2, 2), seed=2)
    with Record(tmp_path / "all") as record:
        assert merge([tmp_path / "a"], record, Account(Ledger(), Limits()))["exit_status"] == 2
        with pytest.raises(InputError, match="differ in seed"):
            merge([tmp_path / "a", tmp_path / "b"], record, Account(Ledger(), Limits()))


def test_a_torn_last_line_is_set_aside_and_its_case_runs_again(tmp_path):
    campaign(tmp_path / "whole", GELU, steer=False)
    campaign(tmp_path / "torn", GELU, 20, steer=False)
    lines = tmp_path / "torn/results.jsonl"
    lines.write_bytes(lines.read_bytes()[:-100])
    run = campaign(tmp_path / "torn", GELU, steer=False)
    assert numbered(tmp_path / "torn") == numbered(tmp_path / "whole")
    assert (tmp_path / "torn/results.torn").read_text().startswith('{"case"')
    assert len(run.account.findings.found) == 1


def test_results_of_other_code_are_not_resumed_and_saved_failures_run_first(tmp_path):
    kernel, folder = tmp_path / "kernel.py", tmp_path / "run"

    def edited(text):
        kernel.write_text(text)
        return {str(kernel): hashlib.sha256(text.encode()).hexdigest()}

    campaign(folder, GELU, code=edited("wrong"))
    (finding,) = read_findings(folder)
    assert campaign(folder, cases=5, code=edited("fixed")).account.exit_status == 0
    results = list(read_results(folder))
    assert (len(results), results[0].case) == (6, finding.result.case)
    assert len(list(read_findings(folder / "earlier/1"))) == 1


def test_the_ledger_keeps_a_known_failure_green_but_no_other(tmp_path):
    run = campaign(tmp_path / "known", GELU, ledger=KNOWN)
    assert (run.account.exit_status, run.account.findings.found) == (0, [])
    assert run.account.tally.known["https://example.org/1"] > 0
    assert campaign(tmp_path / "other", fails_if(bias=lambda case: case.bias), ledger=KNOWN).account.exit_status == 1


@pytest.mark.parametrize(
    ("example", "cases"),
    [
        ("", 80),
        ('\ncase = { tokens = 1, hidden = 32, intermediate = 32, experts = 1, top_k = 1, activation = "gelu" }', 1),
    ],
)
def test_the_ledger_complains_once_a_bug_is_fixed(example, cases, tmp_path):
    account = campaign(tmp_path, cases=cases, ledger=KNOWN + example).account
    assert account.exit_status == 2
    assert "looks fixed" in account.complaints()[0]


def test_steering_goes_to_a_required_kernel_and_to_new_pairs(tmp_path):
    def outcome(case):
        return replace(passes(case), kernels=("rare",) * (case.dtype == "float32" and case.weight_format == "mxfp4"))

    free, plain = (
        campaign(tmp_path / "a", outcome, 100).account,
        campaign(tmp_path / "b", outcome, 100, steer=False).account,
    )
    required = campaign(tmp_path / "c", outcome, 100, kernels=["rare", "absent"]).account
    assert free.coverage.summary()["pairs_judged"] > plain.coverage.summary()["pairs_judged"]
    assert required.tally.kernels["rare"] > 2 * free.tally.kernels["rare"]
    assert required.exit_status == 2
    assert required.complaints() == ["No judged case launched the kernel absent. Those launched: rare."]


def test_running_out_of_memory_is_no_pass_and_no_bug_and_lowers_trust(tmp_path):
    run = campaign(tmp_path, lambda case: Result(case, "oom") if case.bias else passes(case))
    assert (run.account.exit_status, run.account.findings.found) == (2, [])
    assert run.scheduler.margin > 1


def test_passes_on_empty_cases_alone_are_no_pass(tmp_path):
    def outcome(case):
        return Result(case, "skip", declined=True) if case.tokens else passes(case)

    account = campaign(tmp_path, outcome, 120).account
    assert (account.tally.judged > 0, account.exit_status) == (True, 2)


def test_ten_times_the_cases_take_the_same_memory(tmp_path):
    def held(cases):
        run = campaign(tmp_path / str(cases), GELU, cases)
        seen, waiting = set(), [run]
        while waiting:
            thing = waiting.pop()
            # Coverage has a counter for each pair of features, and there are only so many.
            if id(thing) not in seen and not isinstance(thing, type | FunctionType | Coverage):
                seen.add(id(thing))
                waiting += gc.get_referents(thing)
        return len(seen)

    assert held(300) < 1.2 * held(30)


def test_two_commands_cannot_share_a_folder(tmp_path):
    with Record(tmp_path), pytest.raises(InputError, match="another moecheck"):
        campaign(tmp_path)


def test_another_file_under_the_same_name_is_neither_resumed_nor_merged(tmp_path):
    codes = []
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(name)
        codes.append({str(tmp_path / f"{name}.py"): hashlib.sha256(name.encode()).hexdigest()})
    campaign(tmp_path / "1", code=codes[0], shard=(1, 2))
    campaign(tmp_path / "2", code=codes[1], shard=(2, 2))
    with Record(tmp_path / "all") as record, pytest.raises(InputError, match="the target's code"):
        merge([tmp_path / "1", tmp_path / "2"], record, Account(Ledger(), Limits()))
    assert campaign(tmp_path / "1", GELU, code=codes[1], shard=(1, 2)).account.exit_status == 1


def test_a_run_that_stopped_while_shrinking_does_not_merge_and_is_shrunk_on_resuming(tmp_path):
    calls = itertools.count()

    def fails_and_then_breaks(case):
        if next(calls):
            raise OSError
        return Result(case, "fail", "wrong", "always")

    with pytest.raises(OSError):  # noqa: PT011
        campaign(tmp_path / "run", fails_and_then_breaks)
    with Record(tmp_path / "all") as record:
        assert "did not finish" in merge([tmp_path / "run"], record, Account(Ledger(), Limits()))["complaints"][0]
    campaign(tmp_path / "run", fails_if(always=lambda case: True), cases=1)
    (finding,) = read_findings(tmp_path / "run")
    assert (finding.investigated, finding.result.case.experts, finding.result.case.slots) == (True, 1, 0)


def test_running_out_of_memory_at_a_pinned_size_does_not_end_the_campaign(tmp_path):
    pins = Pins((1, 4096), fields={"hidden": 1024, "intermediate": 1024})

    def outcome(case):
        return Result(case, "oom") if case.tokens > 1 else passes(case)

    assert campaign(tmp_path, outcome, 20, pins=pins, memory="1300MiB").account.tally.total == 20
