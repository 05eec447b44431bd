import json
import subprocess
import sys
import threading

import pytest
import torch

from moecheck import PRESETS, InputError, optimized
from moecheck.harness.run_case import run_case
from moecheck.system.host import free_host_bytes, parse_bytes
from moecheck.system.memory import MemoryBudget, TooLarge


@pytest.fixture
def small(tmp_path):
    return MemoryBudget(100, tmp_path / "ledger.json")


def test_what_does_not_fit_beside_others_waits_its_turn(small):
    entered = threading.Event()

    def large():
        with small.reserve(60):
            entered.set()

    thread = threading.Thread(target=large)
    with small.reserve(30), small.reserve(30):
        thread.start()
        assert not entered.wait(0.3)
    assert entered.wait(30)
    thread.join()


def test_a_dead_process_holds_nothing(small):
    process = subprocess.Popen([sys.executable, "-c", ""])
    process.wait()
    small.ledger.write_text(json.dumps({"ticket": [process.pid, 100]}))
    with small.reserve(100):
        assert "ticket" not in small.ledger.read_text()


def test_what_can_never_fit_is_skipped_with_its_bytes(small):
    with pytest.raises(TooLarge), small.reserve(101):
        pass
    result = run_case(PRESETS["kimi-k2"].case(1), optimized.TARGET, torch.device("cpu"), small)
    assert (result.status, result.declined) == ("skip", False)
    assert "GiB; the memory budget is 100 B" in result.reason
    assert result.code == "too large"


def test_sizes_are_parsed():
    assert [parse_bytes(text) for text in ("2GiB", "1.5 mb", "7")] == [2**31, 3 * 2**19, 7]
    with pytest.raises(InputError, match="not a size"):
        parse_bytes("-1G")


def test_the_limit_of_a_cgroup_above_ours_counts(tmp_path):
    job = tmp_path / "sys/fs/cgroup/job"
    files = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 600\ninactive_file 50\n"}
    for path, text in {job / name: text for name, text in (files | {"step/memory.max": "max"}).items()}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    assert free_host_bytes(tmp_path) == 350
