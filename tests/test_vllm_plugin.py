"""The plugin that serves with our layer inside vLLM."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
import typer

from moecheck.cli import audit
from moecheck.engines.calls import CallResult
from moecheck.engines.watching import Seen
from tests import small_models
from tests.commands import ROOT


def test_without_its_setting_the_plugin_imports_nothing():
    plugins = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    code = f"import pkgutil, sys; pkgutil.resolve_name({plugins['moecheck']!r})(); print(*sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name != "MOECHECK_VLLM"}
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment, text=True).split()
    assert "moecheck.serving" in loaded
    assert not {"torch", "vllm"} & set(loaded)


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("vllm", "xgrammar"))), reason="needs vLLM and its needs")
@pytest.mark.slow
def test_the_plugin_serves_each_format_and_passes_the_audit(tmp_path):
    folders = small_models.write("gpt-oss", tmp_path)
    small_models.to_mxfp4(tmp_path / "model")
    command, environment = [sys.executable, "-m", "tests.vllm_plugin", *folders], dict(os.environ)
    environment |= {"MOECHECK_VLLM": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr[-3000:]
    found = json.loads(next(line for line in ran.stdout.splitlines() if line.startswith('{"engine"')))
    calls = found.pop("engine")
    assert len(calls) >= 15  # three layers: with both adapters, with each alone, and with each in the other's slot
    assert found.pop("evicted for") == {"1": 3, "2": 4}  # ids 1 and 4 are the first adapter
    assert all(status == "pass" and "MoecheckExperts" in back_end for status, back_end, _ in calls), calls
    assert (found.pop("weights left in vLLM"), found.pop("slots left in vLLM")) == (0, 1)
    kernel, status, _ = found.pop("left to vLLM")
    assert (kernel == "MoecheckExperts", status) == (False, "pass")
    assert "to vLLM, since it does not read the weights of CompressedTensorsW8A8Int8" in ran.stdout + ran.stderr
    assert found == {name: ["MoecheckExperts", "pass", ""] for name in found}
    assert len(found) == 10


@pytest.mark.parametrize(("experts", "status"), [("MoecheckExperts", 0), ("TritonExperts", 2)])
def test_an_audit_of_the_plugin_does_not_pass_on_vllms_own_experts(experts, status, tmp_path, monkeypatch):
    monkeypatch.setenv("MOECHECK_VLLM", "1")
    for name in ("engines.files.ModelFiles", "engines.vllm.serving.load", "engines.vllm.serving.run"):
        monkeypatch.setattr(f"moecheck.{name}", mock.Mock())
    monkeypatch.setattr("moecheck.inputs.checkpoint.Checkpoint", mock.Mock())
    monkeypatch.setattr("moecheck.inputs.capture.tokenize", lambda *_: [1, 2])
    seen = Seen([CallResult(0, "pass", back_end=f"vLLM's {experts}")], calls=1)
    monkeypatch.setattr("moecheck.engines.watching.watch", lambda *_, **__: contextlib.nullcontext(seen))
    with pytest.raises(typer.Exit) as ended:
        audit.audit("model", engine="vllm", log_probs=False, out=tmp_path)
    assert ended.value.exit_code == status
