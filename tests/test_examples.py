"""Axolotl's kernels, run in the interpreter wherever their source is on PYTHONPATH."""

import importlib.util
import sys
from dataclasses import replace

import pytest
import torch
from triton.runtime.autotuner import Autotuner

from moecheck import Case, InputError, SourceTree, Unsupported, load_target
from moecheck.harness.run_case import run_case
from tests.commands import ROOT

BASE = Case(5, 48, 32, 3, 2)


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}'s source on PYTHONPATH")


def not_passed(name, cases):
    target = load_target(f"{ROOT}/examples/{name}")
    with pytest.MonkeyPatch.context() as patch:  # Axolotl has a hundred configs, and a case would run them all
        prune = Autotuner.prune_configs
        patch.setattr(Autotuner, "prune_configs", lambda tuner, arguments: prune(tuner, arguments)[::50])
        results = [run_case(case, target, torch.device("cpu")) for case in cases]
    return [f"{each.case}: {each.reason}" for each in results if each.status != "pass"]


@needs("axolotl")
@pytest.mark.parametrize(("name", "bias"), [("FUSED", True), ("MANY_ADAPTERS", False)])
def test_axolotls_scattermoe_lora(name, bias):
    cases = [
        replace(BASE, ranks=(4, 8), disabled=(0,), bias=bias),
        replace(BASE, dtype="float16", activation="relu2_no_mul", ranks=(16,)),
    ]
    assert not_passed(f"axolotl_scattermoe.py:{name}", cases) == []


def test_a_source_tree_runs_only_the_files_asked_for_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/__init__.py").write_text("raise RuntimeError('no GPU')")
    (tmp_path / "engine/kernels.py").write_text(
        "from engine.native import launch\ndef width():\n    from engine.native import WIDTH\n    return WIDTH"
    )
    with pytest.raises(InputError, match="engine was not found"):
        SourceTree(["engine.kernels"], {})
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"engine\.native"):
        SourceTree(["engine.kernels"], {})

    tree = SourceTree(["engine.kernels"], {"engine.native": {"WIDTH": 64}})
    with tree.importable():
        assert tree.modules[0].width() == 64
    with pytest.raises(Unsupported, match=r"engine\.native\.launch"):
        tree.modules[0].launch()
    assert not [name for name in sys.modules if name.startswith("engine")]
