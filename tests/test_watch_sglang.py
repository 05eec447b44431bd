"""`audit` and `watch` on SGLang's own loaders, LoRA manager and MoE layers."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests import small_models
from tests.commands import ROOT

EXPECTED = {
    "wrong scale": ("loader", "For down, the engine holds the adapter times 0.5."),
    "swapped": ("loader", "the weights with gate and up swapped"),
    "wrong kernel": ("kernel", "The activation is gelu"),
    "stale slot": ("loader", "For down, the engine holds"),
}


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("sglang", "zmq"))), reason="needs SGLang and its needs")
def test_faults_in_sglangs_layers_are_traced(tmp_path):
    checkpoint, fused, _ = small_models.write("qwen3, all sparse", tmp_path)
    adapters = [small_models.write_by_expert(tmp_path / f"rank {rank}", rank) for rank in (8, 4)]
    command = [sys.executable, "-m", "tests.sglang_faults", checkpoint, fused, *adapters]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr[-3000:]
    found = json.loads(ran.stdout.splitlines()[-1])
    assert found["status"] == 0
    assert found["slots"][-1] == found["slots"][0][::-1]  # each took the other's
    assert "All 3 MoE layers are right; 15 of 18 calls were judged. They ran in SGLang's triton" in ran.stdout
    assert [each[1] for each in found["routed scaling"]] == ["pass"] * 3
    for name, (side, words) in EXPECTED.items():
        assert [each[:3] for each in found[name]] == [[0, "pass", ""], [1, "pass", ""], [2, "fail", side]], found[name]
        assert words in found[name][2][3]
    # A known bug: SGLang's loader skips the tensors that PEFT writes for fused experts.
    assert all("the engine holds no adapter" in reason for *_, reason in found["fused"])


def test_sglang_takes_no_prompt(moecheck):
    assert "takes no --prompt" in moecheck("audit", "--engine=sglang", "--model=any", "--prompt=Hello").stderr
