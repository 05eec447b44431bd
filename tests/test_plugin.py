"""The pytest plugin, from another repository."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.commands import BAD, ROOT, results
from tests.recording import report

IS_INSTALLED = bool(importlib.metadata.entry_points(group="pytest11", name="moecheck"))


@pytest.fixture
def run_pytest(tmp_path):
    shutil.copy(BAD, tmp_path / "kernels.py")
    (tmp_path / "tests").mkdir()

    def run(source, *arguments):
        (tmp_path / "tests/test_kernel.py").write_text(source)
        plugin = [] if IS_INSTALLED else ["-p", "moecheck.plugin.hooks"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        command, env = [sys.executable, "-m", "pytest", *plugin, *arguments], env | {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    return run


def test_the_manuals_suite_is_collected_with_stable_ids_and_without_torch(run_pytest):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.DOTALL)[1]
    assert len(source.splitlines()) <= 5
    done = run_pytest(f"{source}\nimport sys\nassert 'torch' not in sys.modules", "--collect-only", "-q")
    assert done.returncode == 0, done.stdout
    assert re.findall(r"\[(\S+-00+)\]", done.stdout) == ["standard-00", "fuzz-000"]


def test_an_unrelated_run_loads_only_the_hooks(run_pytest):
    source = (
        "import sys\ndef test_it():\n    print(sorted(m for m in sys.modules if m.startswith(('torch', 'moecheck'))))"
    )
    done = run_pytest(source, "-s")
    assert "['moecheck', 'moecheck.plugin', 'moecheck.plugin.hooks']" in done.stdout
    assert (done.returncode, "= moecheck =" in done.stdout) == (0, False)


SUITES = """
import moecheck
cases = [moecheck.Case(tokens, 32, 32, 1, 1) for tokens in (1, 2, 3, 4, 5)]
test_first = moecheck.suite("kernels.py:{}", cases=cases, standard=False)
"""


def test_workers_outlive_a_crash_and_write_one_run(run_pytest, tmp_path):
    source = SUITES.format("poisons_its_process_at_two_tokens")
    source += "test_second = moecheck.suite('kernels.py:refuses_one_token', fuzz=2, standard=False, tokens=2, slots=0)"
    done = run_pytest(source, "-n", "2", "--moecheck-report", "run", "--moecheck-shrink-time", "0")
    assert done.returncode == 1
    assert "1 failed, 5 passed, 1 skipped" in done.stdout
    assert "skip ×1: one token is too few" in done.stdout
    assert len(results(tmp_path / "run")) == 7
    (failure,) = report(tmp_path / "run").data["failures"]
    assert (failure["case"]["tokens"], failure["target"]) == (2, "kernels.py:poisons_its_process_at_two_tokens")
    assert failure["replay"].split("/failures/")[1] in done.stdout


def test_a_suite_that_judges_nothing_fails_the_session(run_pytest):
    done = run_pytest(SUITES.format("refuses_everything"))
    assert (done.returncode, "5 skipped" in done.stdout, "NO PASS" in done.stdout) == (1, True, True)
    assert "\x1b" not in done.stdout


def test_a_target_is_named_by_its_object_too():
    from moecheck.plugin.suites import _name_of
    from tests import bad_targets

    assert _name_of(bad_targets.zeros) == "tests.bad_targets:zeros"
    with pytest.raises(ValueError, match="top level of a module"):
        _name_of(lambda p: p.x)


def test_an_object_whose_name_was_given_to_another_is_not_judged_as_that_one(run_pytest):
    source = (
        "import moecheck\nlayer = lambda p: None\ntest_it = moecheck.suite(layer, fuzz=1, standard=False)\nlayer = 0"
    )
    done = run_pytest(source)
    assert (done.returncode, "given to another object" in done.stdout) == (1, True)


def test_another_test_that_fails_under_the_name_moecheck_is_not_taken_for_a_suites(run_pytest):
    done = run_pytest("def test_it():\n    assert False\ntest_it.moecheck = 1")
    assert (done.returncode, "= moecheck =" in done.stdout) == (1, False)
