"""What release 0.1.0 (commit 7370d06) offered and stored keeps working. It wrote the files in release/: change none."""

import hashlib
import inspect
import json
import pkgutil
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file

import moecheck
from moecheck import Case, Report, Stage, Supports, Verdict, build, judge, reference
from moecheck.cli import _app
from moecheck.core.target import FunctionTarget
from moecheck.core.tensors import named_tensors
from moecheck.fuzz.faults import CORRECT, FAULTS, gradients
from moecheck.harness.loading import registered_targets
from moecheck.harness.operations import OPERATIONS
from moecheck.harness.run_case import run_case
from moecheck.records.run_folder import read_case
from tests.commands import results

RELEASE = Path(__file__).parent / "release"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
TARGET = ("--target", "kernel.py:layer", "--device", "cpu")


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    return tmp_path


def takes(function, arguments):
    """`arguments` is as in `a b= *c=`: required, with a default, and by keyword only."""
    parameters = inspect.signature(function).parameters
    positional = [name.rstrip("=") for name in arguments if not name.startswith("*")]
    required = {name.lstrip("*") for name in arguments if not name.endswith("=")}
    now_required = {
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    in_order = list(parameters)[: len(positional)] == positional
    return in_order and now_required <= required and all(name.strip("*=") in parameters for name in arguments)


def test_its_names_take_the_same_arguments():
    found = {name: pkgutil.resolve_name(name) for name in INTERFACE["names"]}
    assert [name for name, each in INTERFACE["names"].items() if each and not takes(found[name], each.split())] == []


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_its_commands_take_the_same_flags(command):
    parameters = typer.main.get_command(_app([command])).commands[command].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(INTERFACE["flags"][command].split()) <= flags


def test_its_targets_have_the_same_names():
    for name in set(INTERFACE["targets"]) - set(registered_targets()):
        assert isinstance(moecheck.load_target(name), moecheck.Target)


def test_no_kernel_for_gradients_takes_the_target_name_of_another():
    assert not {*FAULTS, *CORRECT} & {*gradients.FAULTS, *gradients.CORRECT}


def test_an_own_stage_may_keep_a_name_that_is_now_built_in():
    path = RELEASE / "own_block.json"
    case, _ = read_case(path)
    assert (case.id, case.tp_size) == (json.loads(path.read_text())["id"], 2)
    assert Case.from_json(case.to_json()) == case

    def judge_count(inputs, output, precision):
        return Verdict("pass" if output == len(inputs[0]) else "fail")

    stage = Stage("block", lambda case, device: (build(case, device).x,), judge_count)
    target = FunctionTarget(lambda inputs: len(inputs[0]), stage=stage)
    assert run_case(case, target, torch.device("cpu")).status == "pass"

    built_in = Case(3, 32, 32, 2, 1, stage="block")
    assert Case.from_dict(built_in.to_dict()) == Case.from_dict(built_in.to_dict(brief=True)) == built_in


def test_the_cause_in_the_ledger_of_its_manual_is_still_named():
    p = build(Case(17, 33, 32, 1, 1, "float16", bias=True))
    with_no_whole_tile = replace(p, down=replace(p.down, weight=torch.zeros_like(p.down.weight)))
    assert judge(p, reference.layer(with_no_whole_tile).half()).cause == "inputs missing"


def test_its_cases_keep_their_ids_and_tensors():
    for line in map(json.loads, (RELEASE / "cases.jsonl").read_text().splitlines()):
        case = Case.from_dict(line["case"])
        problem = OPERATIONS[case.stage].problem(case, torch.device("cpu"))
        digest = hashlib.sha256()
        for name, tensor in sorted(named_tensors(problem)):
            digest.update(name.encode())
            if tensor.numel():
                digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
                digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
        assert (case.id, digest.hexdigest()[:16]) == (line["id"], line["tensors"]), case


def test_its_run_gives_the_report_that_it_gave(stored, monkeypatch):
    def holds_all_of(new, old):
        if isinstance(old, dict):
            return all(name in new and holds_all_of(new[name], value) for name, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds_all_of, new, old))
        return new == old

    monkeypatch.chdir(stored)
    report = Report.of("campaign", planted=False)
    assert holds_all_of(json.loads(report.json()), json.loads((stored / "report.json").read_text()))
    assert all("FAIL" in each for each in (report.markdown(), report.html()))


def test_its_run_merges_and_serves_as_a_baseline(moecheck, stored):
    assert moecheck("merge", "campaign", "--out", "merged").returncode == 1
    assert len(results(stored / "merged")) == len(results(stored / "campaign"))
    assert len(list((stored / "merged/failures").iterdir())) == 1
    comparison = Report.of(stored / "merged", stored / "campaign", planted=False).data["comparison"]
    assert (comparison["status"], comparison["counts"]["still_failing"]) == ("no regression", 7)


def test_a_run_that_repeats_few_of_its_cases_is_not_compared(stored):
    """The same limits are now written with more fields."""
    shutil.copytree(stored / "campaign", stored / "later")
    facts = json.loads((stored / "later/run.json").read_text())
    (stored / "later/run.json").write_text(json.dumps(facts | {"supports": asdict(Supports()), "cases": 1}))
    passing = next(each for each in results(stored / "campaign") if each["status"] == "pass")
    (stored / "later/results.jsonl").write_text(json.dumps(passing) + "\n")
    comparison = Report.of(stored / "later", stored / "campaign", planted=False).data["comparison"]
    assert comparison["status"] == "not compared"
    assert "Only 1 of the baseline's 10 cases ran again." in comparison["warnings"]


def test_its_failure_runs_first_and_its_ledger_excuses_it(moecheck, stored):
    (failure,) = (stored / "campaign/failures").iterdir()
    options = ("--ledger", "ledger.toml", "--max-cases", 6, "--no-steer", "--slots", 0, "--workers", 1)
    done = moecheck("fuzz", *TARGET, *options, "--out", "campaign")
    assert done.returncode == 0, done.stdout + done.stderr
    first = results(stored / "campaign")[0]
    assert (first["id"], first["status"], first["known"]) == (failure.stem, "fail", "down's adapter in float16")
    assert len(results(stored / "campaign/earlier/1")) == 10


def test_its_export_holds_the_same_tensors_and_is_judged(moecheck, stored):
    p = build(Case(3, 32, 32, 2, 1, weight_format="mxfp4", bias=True, ranks=(2,)))
    tensors = load_file(stored / "export.safetensors")
    assert all(torch.equal(tensor, p.named_tensors()[name]) for name, tensor in tensors.items())
    save_file({"output": reference.layer(p).bfloat16()}, stored / "output.safetensors")
    assert moecheck("judge", "export.safetensors", "output.safetensors").returncode == 0
