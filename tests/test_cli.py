"""The commands, run as a user runs them."""

import hashlib
import json
import subprocess
import sys

import pytest

from moecheck import Case, Supports
from tests.commands import BAD, EXAMPLE, ROOT, results

# A preset at a small size: one case for each of --tokens.
SMALL = ("--model", "olmoe", "--hidden", 64, "--intermediate", 32, "--experts", 8, "--slots", 2)


def test_the_example_passes_and_leaves_a_record(moecheck, tmp_path, device):
    done = moecheck("check", "--target", f"{EXAMPLE}:my_layer", "--out", "run")
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("interpreter" in done.stdout) == (device.type == "cpu")
    lines, run = results(tmp_path / "run"), json.loads((tmp_path / "run/run.json").read_text())
    declined = [Supports().refusal(Case.from_dict(line["case"])) for line in lines]
    assert [line["status"] for line in lines] == ["skip" if each else "pass" for each in declined]
    assert declined.count(None) >= 24
    assert len(lines) == run["cases"]
    assert {"tokens", "hidden", "intermediate", "experts", "top_k"} <= set(lines[0]["case"])
    assert {"target", "versions", "device", "commit", "dirty", "seed", "version"} <= set(run)
    assert run["code"][str(EXAMPLE)] == hashlib.sha256(EXAMPLE.read_bytes()).hexdigest()


def test_a_dropped_down_adapter_fails_shrinks_and_replays(moecheck, tmp_path):
    target = f"{EXAMPLE}:forgets_the_down_adapter"
    done = moecheck("check", *SMALL, "--tokens", 3, "--target", target, "--out", "run")
    assert done.returncode == 1
    assert "Tokens 0-1 " in done.stdout
    assert "missing down adapter term" in done.stdout
    (failure,) = (tmp_path / "run/failures").iterdir()
    assert json.loads(failure.read_text())["case"]["tokens"] == 1
    assert moecheck("replay", failure, "--target", target).returncode == 1
    assert moecheck("replay", failure, "--out", "run").returncode == 0
    assert results(tmp_path / "run/earlier/1")[0]["status"] == "fail"


def test_zeros_fail(moecheck):
    done = moecheck("check", *SMALL, "--tokens", 5, "--target", f"{BAD}:zeros")
    assert done.returncode == 1
    assert "Tokens 0-4 " in done.stdout


def test_a_target_that_raises_segfaults_exits_or_hangs_is_a_finding(moecheck, tmp_path):
    arguments = ("--tokens", "1,2,3,4,5", "--case-timeout", 8, "--shrink-time", 0, "--out", "run")
    done = moecheck("check", *SMALL, *arguments, "--target", f"{BAD}:dies_by_token_count")
    lines = results(tmp_path / "run")
    assert done.returncode == 1
    assert [line["status"] for line in lines] == ["crash", "crash", "crash", "timeout", "pass"]
    for line, words in zip(lines, ("KeyError at bad_targets.py", "SIGSEGV", "status 0"), strict=False):
        assert words in line["reason"]
    assert len(list((tmp_path / "run/failures").iterdir())) == 4


@pytest.mark.slow
def test_a_targets_limits_move_the_standard_cases_and_do_not_remove_them(moecheck):
    done = moecheck(
        "check", "--target", f"{BAD}:tiled_without_bias", "--shrink-time", 0, "--dtype", "fp16", "--slots", 0
    )
    assert done.returncode == 1
    assert "missing bias term" in done.stdout


def test_skips_are_never_passes(moecheck):
    done = moecheck("check", *SMALL, "--target", f"{BAD}:refuses_everything")
    assert done.returncode == 2
    assert "nothing [bold]today\\x1b[2J" in done.stdout
    some = ("check", *SMALL, "--target", f"{BAD}:refuses_one_token", "--tokens")
    assert moecheck(*some, "1,2", "--min-judged", "50%").returncode == 0
    done = moecheck(*some, "2,9000000", "--memory", "1GiB")
    assert done.returncode == 2
    assert "1 of the 2 cases" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("check", "--target", "absent.py:f"), "absent.py does not exist"),
        (("check", "--tokens", "1,x"), "--tokens takes whole numbers"),
        (("check", "--tokens", 10**12), "tokens must be an integer from"),
        (("check", "--rank", 257), "from 1 to 256"),
        (("check", "--device", "cuda:99"), "cuda:99 was asked for"),
        (("check", "--model", "gpt-oss"), "is no folder, hub id"),
        (("fuzz", "--tokens", 10**12), "tokens must be an integer from"),
        (("fuzz", "--max-time", "soon"), "--max-time takes a time"),
        (("fuzz", "--shard", "3/2"), "--shard i/n needs"),
        (("fuzz", "--memory", "lots"), "--memory: 'lots'"),
        (("fuzz", "--ledger", "absent.toml"), "cannot read absent.toml"),
        (("fuzz", "--tokens", 2**24, "--hidden", 2**17, "--workers", 1), "no case has the pinned values"),
        (("merge", ".", "--out", "all"), "cannot read run.json"),
        (("replay", "absent.json"), "cannot read absent.json"),
        (("report", "."), "holds no run"),
        (("report", ".", "--fail-on-regression"), "needs --baseline"),
        (("report", ".", "--atol", 1), "atol and rtol go together"),
        (("compare", "main"), "needs a git repository"),
        (("faults", "--fault", "gremlin"), "there is no fault 'gremlin'"),
        (("bench", "--slots", 0, "--rank", 16), "leaves no adapter"),
        (("bench", "--device", "cpu"), "bench needs a GPU"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(arguments, message, moecheck):
    done = moecheck(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_doctor_runs_each_target(moecheck):
    done = moecheck("doctor")
    assert done.returncode == 0
    said = dict(line.split(None, 1) for line in done.stdout.partition("small case:\n")[2].splitlines())
    assert all(said[name].startswith("pass") for name in ("optimized", "optimized-lora", "torch-loop", "transformers"))
    assert said["vllm-marlin"].startswith(("pass", "cannot run: vLLM"))


def test_faults_compares_the_rules(moecheck):
    arguments = ("--no-standard", "--cases", 4, "--correct-cases", 4, "--workers", 1)
    done = moecheck("faults", "--fault", "gate-and-up-swapped", *arguments)
    assert done.returncode == 0, done.stderr
    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith("gate-and-up-swapped"))
    assert row[1:3] == ["4", "100.0%"]
    assert "FlashAttention" in done.stdout


@pytest.mark.slow
def test_faults_compares_the_rules_for_gradients(moecheck):
    arguments = ("--no-standard", "--cases", 2, "--correct-cases", 0, "--workers", 1)
    done = moecheck("faults", "--backward", "--fault", "routing-weight-left-out", *arguments)
    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith("routing-weight-left-out"))
    assert (done.returncode, row[1:3], row[-1]) == (0, ["2", "100.0%"], "0.0%")


def test_the_command_line_loads_without_torch():
    code = "import sys; from moecheck.cli import bench, check, doctor, exchange, faults, fuzz, report; "
    code += "import moecheck.reports.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
