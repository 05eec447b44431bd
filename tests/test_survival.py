"""Real campaigns, on targets and machines that go wrong."""

import json
import resource
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from moecheck import Case
from moecheck.core.case_parts import Split
from moecheck.harness.worker import Worker
from tests.commands import BAD, ROOT, results, start

QUICK = ("--no-steer", "--workers", 1, "--hidden", 32, "--intermediate", 32, "--experts", 4, "--out", "run")
SMALL = Case(2, 32, 32, 2, 1)


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def findings(folder):
    return [json.loads(path.read_text()) for path in folder.glob("failures/*.json")]


@pytest.mark.slow
def test_three_faults_in_one_target_are_three_findings(moecheck, tmp_path):
    done = moecheck(
        "fuzz",
        *QUICK,
        "--tokens",
        "0,9",
        "--max-cases",
        48,
        "--device",
        "cpu",
        "--shrink-time",
        300,
        "--target",
        f"{BAD}:three_faults",
    )
    found = findings(tmp_path / "run")
    assert done.returncode == 1
    assert sorted(each["signature"].split(" at ")[0] for each in found) == [
        "ZeroDivisionError",
        "activation",
        "down adapter missing",
    ]
    assert all(each["case"]["tokens"] <= 4 and each["case"]["experts"] <= 4 for each in found)


@pytest.mark.slow
def test_a_segfault_is_shrunk_and_its_regression_test_fails(moecheck, tmp_path):
    target = f"{BAD}:segfaults_with_adapters"
    seconds = 90  # each crash costs a new process, and on a GPU a new context
    done = moecheck(
        "fuzz", *QUICK, "--slots", 1, "--tokens", 1, "--max-cases", 1, "--shrink-time", seconds, "--target", target
    )
    (finding,) = findings(tmp_path / "run")
    assert done.returncode == 1
    assert "SIGSEGV at bad_targets.py" in finding["reason"]
    assert finding["case"]["experts"] == 1
    (tmp_path / "test_pasted.py").write_text(finding["pytest"])
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tmp_path / "test_pasted.py"]
    assert (
        "AssertionError: crash" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    )


def test_endless_printing_is_a_timeout_and_is_dropped(capfd):
    with Worker(f"{BAD}:prints_for_ever", timeout=1, echo=1000) as worker:
        assert worker.run(SMALL).status == "timeout"
    assert 1000 < len(capfd.readouterr().err) < 1100


@pytest.mark.parametrize("split", [None, Split(1, 2, transport="all-reduce")], ids=["worker", "ranks"])
def test_a_segfault_beside_a_forked_helper_is_a_crash_with_the_targets_traceback(split):
    with Worker(f"{BAD}:forks_a_helper_and_segfaults", "cpu", timeout=30, echo=0) as worker:
        result = worker.run(Case(2, 32, 32, 2, 1, split=split))
    first, *rest = result.reason.splitlines()
    assert (result.status, "SIGSEGV" in first) == ("crash", True)
    if not split:  # two ranks write their tracebacks at once
        functions = [line.rpartition(" in ")[2] for line in rest if line.startswith("  File")]
        assert functions == ["forks_a_helper_and_segfaults", "read_address_zero", "string_at"]


def test_a_restart_sets_the_clock_back_and_does_not_stop_it():
    with Worker(f"{BAD}:restarts_its_clock", "cpu", timeout=1.5) as worker:
        assert [worker.run(Case(tokens, 32, 32, 2, 1)).status for tokens in (5, 1)] == ["pass", "timeout"]


def test_a_worker_that_leaks_is_replaced():
    with Worker(f"{BAD}:leaks", memory="512MiB") as worker:
        outcomes = [worker.run(SMALL) for _ in range(5)]
    assert [each.status for each in outcomes] == ["pass"] * 5
    first = next(n for n, each in enumerate(outcomes) if each.leaked_bytes)
    assert outcomes[first].leaked_bytes > 2**27
    assert not outcomes[first + 1].leaked_bytes


def test_a_leak_within_a_case_is_stopped_at_the_budget():
    with Worker(f"{BAD}:leaks_without_end", "cpu", memory="256MiB") as worker:
        assert worker.run(SMALL).status == "oom"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_campaign_leaves_no_process_and_resumes(how, moecheck, tmp_path):
    arguments = ("fuzz", *QUICK, "--max-cases", 8, "--min-judged", "50%", "--target", f"{BAD}:hangs_with_a_child")
    (tmp_path / "hang").touch()
    with start(tmp_path, *arguments) as process:
        wait_for((tmp_path / "hanging").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        process.communicate()
    wait_for(lambda: all(map(is_gone, children)))
    assert (process.returncode, len(children)) == (130 if how == signal.SIGINT else -how, 3)
    before, running = results(tmp_path / "run"), json.loads((tmp_path / "run/running/0.json").read_text())

    assert moecheck(*arguments).returncode == 0
    after = results(tmp_path / "run")
    assert [line["index"] for line in after] == list(range(8))
    assert (after[: len(before)], after[len(before)]["case"]) == (before, running["case"])


def test_a_full_disk_stops_the_campaign_and_it_resumes(moecheck, tmp_path):
    def fill_up():  # past this size a write fails, as it does on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    arguments = ("fuzz", *QUICK, "--device", "cpu", "--tokens", 2, "--max-cases", 20, "--target", f"{BAD}:right")
    done = moecheck(*arguments, preexec_fn=fill_up)
    assert done.returncode == 2
    assert "cannot write to run" in done.stderr
    assert "Traceback" not in done.stderr
    assert moecheck(*arguments).returncode == 0
    assert [line["index"] for line in results(tmp_path / "run")] == list(range(20))


def test_a_required_kernel_must_have_run(moecheck, tmp_path):
    arguments = ("--require-kernel", "project_kernel", "--require-kernel", "shrink_kernel", "--slots", 0, "--tokens", 2)
    plain = ("--weight-format", "plain", "--input-quantization", "none")
    done = moecheck("fuzz", *QUICK, "--max-cases", 2, *plain, *arguments)
    assert done.returncode == 2
    assert [line.strip()[:50] for line in done.stdout.splitlines() if "No judged" in line] == [
        "No judged case launched the kernel shrink_kernel. "
    ]
    assert "project_kernel" in results(tmp_path / "run")[0]["kernels"]


@pytest.mark.slow
def test_ray_outlives_a_worker_killed_midway(tmp_path, monkeypatch, request):
    pytest.importorskip("ray")
    short = tempfile.TemporaryDirectory()  # Ray's sockets go there, and their paths have a limit
    request.addfinalizer(short.cleanup)
    monkeypatch.setenv("RAY_TMPDIR", short.name)
    (tmp_path / "hang").touch()
    arguments = (
        "fuzz",
        *QUICK,
        "--max-cases",
        8,
        "--min-judged",
        "50%",
        "--target",
        f"{BAD}:hangs_with_a_child",
        "--ray",
    )
    with start(tmp_path, *arguments) as process:
        wait_for(lambda: (tmp_path / "hanging").exists() or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        (actor,) = (each for each in family if each.name().startswith("ray::_Actor"))
        actor.kill()
        stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stdout + stderr
    assert [line["index"] for line in results(tmp_path / "run")] == list(range(8))
    wait_for(lambda: all(map(is_gone, family)))
