"""What a survey makes of a campaign's ending."""

import json
import signal
import subprocess

import pytest

from moecheck.runs import surveying
from moecheck.runs.surveying import BackEnd, surveyed
from tests.commands import BAD

OPTIONS = ["--max-cases=2", "--shrink-time=0", "--workers=1", "--size=small", "--hidden=32", "--intermediate=32"]


def killed_after(command, monkeypatch):
    def killed(*arguments):
        if arguments[0] == "fuzz":
            command(*arguments)
        return subprocess.CompletedProcess(arguments, -signal.SIGKILL, "", "CUDA error: in a warning")

    monkeypatch.setattr(surveying, "_command", killed)


@pytest.mark.parametrize(("function", "status"), [("right", "no pass"), ("zeros", "fails")])
def test_a_campaign_that_is_killed_has_run_and_is_no_pass(function, status, tmp_path, monkeypatch):
    killed_after(surveying._command, monkeypatch)
    outcome = surveyed(BackEnd("it", f"{BAD}:{function}"), tmp_path, OPTIONS)
    assert outcome.status == status
    assert sum(outcome.counts.values()) == 2


def test_an_earlier_run_does_not_speak_for_one_that_never_starts(tmp_path, monkeypatch):
    (tmp_path / "it").mkdir()
    (tmp_path / "it/run.json").write_text(json.dumps({"version": 1, "counts": {"pass": 9}}))
    killed_after(lambda *_: None, monkeypatch)
    outcome = surveyed(BackEnd("it", f"{BAD}:right"), tmp_path, OPTIONS)
    assert (outcome.status, outcome.counts, outcome.remarks) == ("no pass", {}, ("it was ended by SIGKILL",))
