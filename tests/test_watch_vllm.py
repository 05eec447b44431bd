"""`watch` on vLLM's own engine, wherever it can be imported."""

import importlib.util
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

from moecheck.engines.vllm import graphs
from tests import small_models
from tests.commands import ROOT

EXPECTED = {
    "not loaded": ("loader", "the engine holds no adapter."),
    "wrong scale": ("loader", "For down, the engine holds the adapter times 0.5."),
    "swapped": ("loader", "the weights with gate and up swapped"),
    "wrong kernel": ("kernel", "The activation is gelu"),
    "stale slot": ("loader", "/b."),
}


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("vllm", "xgrammar"))), reason="needs vLLM and its needs")
def test_faults_in_the_running_engine_are_traced_and_its_registry_gives_targets(tmp_path):
    command = [sys.executable, "-m", "tests.vllm_faults", *small_models.write("qwen3", tmp_path)]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr[-3000:]
    found = json.loads(next(line for line in ran.stdout.splitlines() if line.startswith('{"none"')))
    assert found["served"] == {
        **{scheme: ["TritonExperts", "pass", ""] for scheme in ("plain", "fp8-block", "int8-channel")},
        "int4": ["TritonWNA16Experts", "fail", "adapter missing"],
        "script": "WRONG: 2 of 3 tokens",
    }
    assert [status for _, status, *_ in found["none"]] == ["pass"] * 4
    assert any("replayed" in back_end for *_, back_end in found["none"]) == torch.cuda.is_available()
    for name, (side, words) in EXPECTED.items():
        assert [each[:3] for each in found[name]] == [[1, "pass", ""], [2, "fail", side]], found[name]
        assert words in found[name][1][3]


def test_a_graph_that_was_captured_unseen_is_reported_as_such():
    class Graph:
        def replay(self):
            pass

    handled, known, unknown = [], Graph(), Graph()
    graphs._IN_GRAPHS[known] = ["a call"]
    with mock.patch.object(torch.cuda, "CUDAGraph", Graph), graphs.after_each_replay(handled.append):
        known.replay()
        unknown.replay()
    assert handled == [["a call"], None]
