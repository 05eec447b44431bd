"""The plugin that serves with our layer inside vLLM."""

import importlib.util
import json
import os
import subprocess
import sys
import tomllib

import pytest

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
def test_the_plugin_serves_each_format_and_passes_the_audit(tmp_path):
    folders = small_models.write("gpt-oss", tmp_path)
    small_models.to_mxfp4(tmp_path / "model")
    command, environment = [sys.executable, "-m", "tests.vllm_plugin", *folders], dict(os.environ)
    environment |= {"MOECHECK_VLLM": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr[-3000:]
    found = json.loads(next(line for line in ran.stdout.splitlines() if line.startswith('{"engine"')))
    calls = found.pop("engine")
    assert len(calls) >= 9  # three layers: with both adapters, and with each in the other's slot
    assert all(status == "pass" and "MoecheckExperts" in back_end for status, back_end, _ in calls), calls
    assert (found.pop("weights left in vLLM"), found.pop("slots left in vLLM")) == (0, 1)
    kernel, status, _ = found.pop("left to vLLM")
    assert (kernel == "MoecheckExperts", status) == (False, "pass")
    assert "to vLLM, since it does not read the weights of CompressedTensorsW8A8Int8" in ran.stdout + ran.stderr
    assert found == {name: ["MoecheckExperts", "pass", ""] for name in found}
    assert len(found) == 10
