"""Runs that checked nothing, or less than it seems, do not end in a plain pass."""

import json
from dataclasses import replace

import pytest
import torch
import triton

from moecheck import Case, InputError, Precision, assert_correct, assert_passes, build, judge
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.merging import merge
from moecheck.fuzz.campaign.settings import Limits
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import is_refused, run_case
from moecheck.harness.undeclared import UndeclaredLimits
from moecheck.harness.worker import Worker
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.run_folder import Record
from moecheck.records.tally import Tally
from tests import bad_targets, ordinary_targets
from tests.commands import ORDINARY, results
from tests.scripted import campaign, fails_if

SMALL = ("--model", "olmoe", "--hidden", 64, "--intermediate", 32, "--experts", 8, "--slots", 2, "--rank", 4)
CASE = Case(5, 64, 32, 4, 2)
CPU = torch.device("cpu")


def result_of(function, case=CASE, device=CPU):
    return run_case(case, as_target(function), device)


def limits_for(function, case):
    target = as_target(function)
    return UndeclaredLimits(target.supports, lambda each: is_refused(each, target, CPU)).explaining(case)


@pytest.mark.parametrize(
    ("changes", "limits"),
    [
        ({"dtype": "float32"}, {"dtypes": ("bfloat16", "float16")}),
        ({"hidden": 96}, {"hidden_multiple": 64}),
        ({"ranks": (4, 100), "bias": True}, {"max_rank": 24, "bias": False}),
    ],
)
def test_a_refusal_is_traced_to_its_limit(changes, limits):
    assert limits_for(ordinary_targets.keeps_quiet_about_its_limits, replace(CASE, **changes)) == limits


@pytest.mark.parametrize("function", [ordinary_targets.refuses_a_combination, ordinary_targets.refuses_batches])
def test_no_limit_explains_a_combination_or_a_batch_size(function):
    case = replace(CASE, bias=True, ranks=(8,))
    assert not result_of(function, case).declined
    assert limits_for(function, case) == {}


def test_check_keeps_to_undeclared_limits_and_prints_them(moecheck, tmp_path):
    target = f"{ORDINARY}:keeps_quiet_about_its_limits"
    pins = ("--tokens", 3, "--weight-format", "plain", "--activation", "silu", "--workers", 1)
    done = moecheck("check", "--target", target, *pins, "--out", "run")
    assert done.returncode == 0, done.stdout
    line = done.stdout.partition("Supports(")[2].partition("\n")[0]
    assert all(
        each in line for each in ("hidden_multiple=64", "max_rank=24", "bias=False", "dtypes=['bfloat16', 'float16']")
    )
    passed = [line["case"] for line in results(tmp_path / "run") if line["status"] == "pass"]
    assert max(max(case["ranks"], default=0) for case in passed) == 24


def test_other_refusals_count_against_the_share_judged(moecheck):
    done = moecheck("check", *SMALL, "--tokens", "1,2,3", "--target", f"{ORDINARY}:refuses_batches")
    assert done.returncode == 2
    assert "1 of the 3 cases" in done.stdout


def test_a_launch_counts_only_if_it_finished(moecheck):
    arguments = ("check", *SMALL, "--tokens", 2, "--target")
    done = moecheck(*arguments, f"{ORDINARY}:falls_back", "--require-kernel", "odd_kernel")
    assert done.returncode == 2
    assert "No judged case launched the kernel odd_kernel" in done.stdout
    assert "the target carried on without it" in done.stdout


def test_a_stray_store_fails_although_the_target_catches_it():
    result = result_of(ordinary_targets.catches_its_stray_store)
    assert (result.status, result.signature) == ("fail", "out of bounds")


def test_a_target_that_calls_the_reference_is_named():
    assert "moecheck.reference.layer" in result_of(bad_targets.right).remarks[0]
    assert result_of(ordinary_targets.right).remarks == ()


def test_a_target_that_torch_compiles_is_judged(device):
    doubled = torch.compile(lambda x: x + x, backend="eager", fullgraph=True)
    assert result_of(lambda p: doubled(ordinary_targets.right(p)) / 2, device=device).status == "pass"


def test_what_the_interpreter_cannot_run_is_a_skip_that_is_not_excused():
    result = result_of(ordinary_targets.uses_ptx)
    assert (result.status, result.declined) == ("skip", False)
    assert "inline PTX" in result.reason


def test_a_crash_shows_the_targets_own_frames():
    reason = result_of(ordinary_targets.crashes_in_its_kernel).reason
    assert reason.index("in crashes_in_its_kernel") < reason.index("in odd_kernel")
    assert "harness/" not in reason


def test_every_autotune_config_is_judged_and_a_bad_one_is_named(device):
    good = result_of(ordinary_targets.autotuned, device=device)
    assert good.status == "pass"
    assert [label.split(",")[0] for label in good.configs["copy_kernel"]] == ["BLOCK=256", "BLOCK=512"]
    assert result_of(ordinary_targets.one_bad_config, device=device).status == "fail"
    assert "copy_kernel with BLOCK=128" in result_of(ordinary_targets.one_bad_config).reason


def test_a_kernel_that_adds_to_its_output_must_be_reset_between_trial_launches(device):
    configs = [triton.Config({"BLOCK": block}) for block in (256, 512)]
    assert result_of(ordinary_targets.adding(configs, reset_to_zero=["out"]), device=device).status == "pass"
    forgetful = result_of(ordinary_targets.adding(configs), device=device)
    assert forgetful.status == "fail"
    assert ("needs reset_to_zero" in forgetful.reason) == (device.type == "cpu")


def test_configs_that_differ_only_in_their_hook_are_both_judged(device):
    configs = [triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 256}, pre_hook=lambda args: args["out"].zero_())]
    assert result_of(ordinary_targets.adding(configs, start=1.0, restore_value=["out"]), device=device).status == "fail"


def test_configs_that_met_few_cases_are_noted():
    tally = Tally()
    for labels in (["A", "B"], ["A"], ["A"]):
        tally.add(Result(CASE, "pass", configs={"kernel": labels}))
    assert "2 autotune configs of kernel were judged on only 1 of its 3 cases" in tally.notes()[0]


def test_the_interpreter_rotates_a_long_list_of_configs_once_it_has_judged_all():
    with Worker(f"{ORDINARY}:many_configs", "cpu", rotate_configs=True) as worker:
        counts = [len(worker.run(replace(CASE, seed=seed)).configs["copy_kernel"]) for seed in (0, 1)]
        counts.append(len(worker.run(CASE, detail="status").configs["copy_kernel"]))
    assert (counts[0], counts[1] <= 3, counts[2]) == (12, True, 12)


def test_a_case_past_a_limit_asks_for_a_refusal():
    result = result_of(ordinary_targets.ignores_adapters, replace(CASE, ranks=(4,), past_limit=True))
    assert (result.status, result.signature) == ("fail", "past a limit")
    assert "raise moecheck.Unsupported" in result.reason
    assert "missing adapter" not in result.reason


def test_the_contract_stands_beside_the_verdict(moecheck, tmp_path):
    target = f"{ORDINARY}:declares_bfloat16"
    done = moecheck("check", *SMALL, "--tokens", 2, "--dtype", "fp32", "--target", target, "--out", "run")
    assert "intermediates in bfloat16" in done.stdout.partition("PASS")[2]
    assert json.loads((tmp_path / "run/run.json").read_text())["precision"]["intermediates"] == "bfloat16"
    with pytest.raises(AssertionError, match="contract: the default"):
        assert_passes(bad_targets.zeros, CASE)
    assert Precision(intermediates="bfloat16").looser_than(Precision()) == ["intermediates in bfloat16"]
    assert Precision(fp8_group_span=256).looser_than(Precision()) == ["FP8 sums of 256 products of inputs in groups"]
    assert Precision(rounds=()).looser_than(Precision()) == []


def test_no_tokens_are_no_pass_but_a_saved_case_of_none_replays(moecheck, tmp_path):
    target = ("--target", f"{ORDINARY}:right")
    done = moecheck("check", *SMALL, "--tokens", 0, *target)
    assert (done.returncode, "nothing to compute" in done.stdout) == (2, True)
    (tmp_path / "case.json").write_text(replace(CASE, tokens=0).to_json())
    assert moecheck("replay", "case.json", *target).returncode == 0


def test_a_ledger_that_excuses_everything_is_no_pass(tmp_path):
    ledger = '[[known]]\nlink = "https://example.org/1"\nwhen = { tokens = { min = 0 } }'
    account = campaign(tmp_path, lambda case: Result(case, "crash"), 10, ledger=ledger).account
    assert account.exit_status == 2
    assert "the ledger excuses all" in account.complaints()[0]


def test_a_shard_that_lost_its_failing_lines_still_fails_the_merge(tmp_path):
    campaign(tmp_path / "run", fails_if(gelu=lambda case: case.activation == "gelu"), steer=False)
    lines = tmp_path / "run/results.jsonl"
    lines.write_text(next(line for line in lines.open() if '"status": "pass"' in line))
    with Record(tmp_path / "all") as record:
        facts = merge([tmp_path / "run"], record, Account(Ledger(), Limits()))
    assert (facts["exit_status"], len(facts["findings"])) == (1, 1)
    assert "results.jsonl holds 1" in facts["complaints"][0]


def test_a_folder_of_the_users_own_is_refused_and_left_alone(tmp_path):
    (tmp_path / "failures").mkdir()
    for name in ("failures/notes.txt", "run.part"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="failures is no part of a run"):
        campaign(tmp_path)
    (tmp_path / "failures/notes.txt").unlink()
    (tmp_path / "failures/case.json").write_text(CASE.to_json())
    assert campaign(tmp_path, cases=2).account.tally.total == 3
    assert (tmp_path / "run.part").read_text() == "mine"


def test_underflow_is_named_with_its_remedy(device):
    p = build(replace(CASE, dtype="float16"), device)
    p = replace(p, x=p.x * 2**-14)
    assert judge(p, torch.zeros_like(p.x)).status == "inconclusive"
    with pytest.raises(AssertionError, match=r"underflows in float16.*Scale up x"):
        assert_correct(torch.zeros_like(p.x), p)
