"""`moecheck bench`: its summary and plot anywhere, and the command on a GPU."""

import functools
import importlib.util
import json
import sys
import types
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from moecheck import Case, judge
from moecheck.core.target import FunctionTarget
from moecheck.harness.loading import load_target
from moecheck.inputs.building import build
from moecheck.runs import bench_grid, benchmark
from moecheck.runs.speed_plot import plot
from moecheck.runs.speeds import Cell, Entry, summary
from moecheck.runs.tile_tables import table_name, tables_for, twins
from moecheck.runs.timing import Ceilings
from tests.commands import BAD


def cell(tokens, *microseconds, ranks=(16,)):
    entries = [Entry("pass", "", each, 0, 10 * each) if each else Entry("fail") for each in microseconds]
    return Cell(Case(tokens, 8, 8, 2, 1, ranks=ranks), 1.0, dict(zip("abc", entries, strict=False)))


CELLS = [cell(1, 10, 90, 40), cell(16, 20, None, 20), cell(128, None, 5), cell(1, 10, 9, ranks=())]


def test_the_summary_is_against_the_fastest_peer_that_passed_and_counts_what_is_missing():
    adapted, base, workspace = summary(CELLS)
    assert all(words in adapted for words in ("with adapters: 2.00×", "2 of 3 cells", "from 1.00× to 4.00×"))
    assert base.startswith("without adapters: 0.90×")
    assert "from 0.25× to 1.11×" in workspace


def test_a_tactic_of_the_subject_is_timed_and_is_no_peer():
    assert list(bench_grid.contenders(["optimized-cuda"], {}).targets)[1] == "optimized-cuda (batch-invariant)"
    own, tactic, peer = cell(1, 10, 5, 30).entries.values()
    timed = replace(CELLS[0], entries={"a": own, "a (other)": tactic, "ab (other)": peer})
    assert (timed.speedup, timed.workspace_ratio) == (3, 1 / 3)


def test_an_h100_borrows_only_the_tables_that_an_engine_lacks_for_it():
    shipped = ["E=8,device_name=NVIDIA_H100_80GB_HBM3.json"]
    name = functools.partial(table_name, shipped, "E={},device_name={}{}.json".format)
    assert name(8, "NVIDIA_H100_80GB_HBM3", "_down") == "E=8,device_name=NVIDIA_H100_80GB_HBM3_down.json"
    assert name(9, "NVIDIA_H100_80GB_HBM3", "") == "E=9,device_name=NVIDIA_H200.json"
    assert name(9, "NVIDIA_L40S", "") == "E=9,device_name=NVIDIA_L40S.json"


def test_only_the_twin_of_a_target_gets_borrowed_tables(monkeypatch, tmp_path):
    engine = types.SimpleNamespace(__file__=tmp_path / "moe.py", get_config_file_name=lambda: "NVIDIA_H100_80GB_HBM3")
    engine.get_moe_configs = functools.cache(lambda: engine.get_config_file_name())
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.fused_moe.fused_moe", engine)
    targets = dict.fromkeys(["optimized", "vllm-triton", "vllm-marlin"])
    assert not twins(targets, "NVIDIA H100 PCIe")
    (twin,) = twins(targets, "NVIDIA H100 80GB HBM3")
    read = []
    for name in ("vllm-triton", twin, "vllm-triton"):
        with tables_for(name):
            read.append(engine.get_moe_configs())
    assert read == ["NVIDIA_H100_80GB_HBM3", "NVIDIA_H200", "NVIDIA_H100_80GB_HBM3"]


def test_each_format_has_its_own_lines():
    other = replace(CELLS[0], case=replace(CELLS[0].case, hidden=32, intermediate=32, weight_format="int4"))
    titles = [line.partition("×")[0] for line in summary([*CELLS, other])]
    assert titles[:3] == ["plain with adapters: 2.00", "plain without adapters: 0.90", "int4 with adapters: 4.00"]


def test_the_grid_has_each_format_as_it_is_served_and_no_idle_slots():
    rows, adapters, _ = bench_grid.GRIDS["full"]
    cases = [row.case(4, each) for row in rows for each in adapters]
    assert len({str(row) for row in rows}) == len(rows)
    kinds = {(case.weight_format, case.input_quantization) for case in cases}
    assert kinds == {("fp8-block", "fp8-group"), *((name, "none") for name in ("plain", "mxfp4", "int4", "nvfp4"))}
    assert {case.slots for case in cases if case.assignment == "single"} == {1}
    assert not any(map(load_target("optimized").supports.refusal, cases))


def test_a_peer_that_cannot_run_is_named_with_its_reason():
    found = bench_grid.contenders(
        ["optimized"], {"torch-loop": "torch", "absent": "no_such_package", "nameless": "torch"}
    )
    assert list(found.targets) == ["optimized", "torch-loop"]
    assert found.left_out.keys() == {"absent", "nameless"}
    assert found.left_out["absent"] == "no_such_package is not installed"


def test_a_peer_that_misses_some_of_its_cells_is_named_too():
    takes_all = load_target("torch-loop")
    takes_none = replace(takes_all, supports=replace(takes_all.supports, hidden_multiple=16))
    cells = [cell(1, 10, 5, 5), cell(16, 20, None, 20)]
    found = bench_grid.Contenders(dict.fromkeys("abc", takes_all), {"d": "absent"}).without_time(cells)
    assert found == {"d": "absent", "b": "fail in 1 of the 2 cells that it takes: "}
    assert list(bench_grid.Contenders({"a": takes_all, "c": takes_none}, {}).without_time(cells)) == ["c"]


def test_a_peer_that_takes_no_cell_gives_its_reason_for_a_format_that_it_has():
    target = load_target("torch-loop")
    peer = replace(target, supports=replace(target.supports, weight_formats=("int4",), max_slots=0))
    cases = [Case(1, 32, 32, 2, 1, ranks=(8,), weight_format=name) for name in ("plain", "int4")]
    cells = [Cell(case, 1.0, {"a": Entry("pass"), "b": Entry("skip", peer.supports.refusal(case))}) for case in cases]
    assert bench_grid.Contenders({"a": target, "b": peer}, {}).without_time(cells) == {"b": "the limit on slots is 0"}


@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang, or its source")
def test_what_is_timed_of_sglang_follows_its_input_with_each_tactic(device):
    targets = bench_grid.contenders([], {"sglang-lora": "sglang", "sglang-lora-runner": "sglang"}).targets
    assert "sglang-lora-runner (prefill)" in targets
    for target in targets.values():
        p = build(Case(3, 64, 32, 3, 2, ranks=(8,)), device)
        x, call, finish = target.prepare(p).bound(p)
        call()
        x.neg_()
        assert judge(p, finish(call()), target.precision)


def test_the_plot_has_a_point_for_each_ratio_and_keeps_names_as_text():
    picture = ElementTree.fromstring(plot({"<model>": CELLS}, "a & b"))
    heights = [float(each.get("cy")) for each in picture.findall(".//{*}g/{*}circle")]
    assert len(heights) == 3
    assert heights[0] < heights[1] < heights[2]
    assert {"<model>", "a & b"} <= set(picture.itertext())


def test_every_batch_is_judged_and_the_first_failure_is_diagnosed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(benchmark, "requested_bytes", lambda when: 0)
    right = load_target("torch-loop")

    def zero_but_for_eight(p):
        return right.prepare(p)(p) * (p.tokens == 8)

    targets = {"right": right, "wrong": FunctionTarget(zero_but_for_eight)}
    case, cpu = Case(16, 32, 32, 4, 2), torch.device("cpu")
    cells = list(benchmark.measure(case, (4, 8, 16), targets, cpu, Ceilings(1e12, 1e12)))
    assert all(each.own.microseconds for each in cells)
    first, between, later = (each.entries["wrong"] for each in cells)
    assert (first.status, between.status, later.status) == ("fail", "pass", "fail")
    assert "The output there is zero" in first.reason
    assert "as it was for a smaller batch" in later.reason
    assert later.microseconds is None


@pytest.mark.gpu
def test_bench_times_only_what_passes(moecheck, tmp_path):
    targets = [word for name in ("optimized", "torch-loop", f"{BAD}:zeros") for word in ("--target", name)]
    done = moecheck("bench", "--model", "granite", "--tokens", 16, *targets, "--out", "timed")
    assert done.returncode == 1, done.stderr
    (saved,) = json.loads((tmp_path / "timed" / "bench.json").read_text())["cells"]
    found = [(each["status"], each["in_graph"], each["microseconds"] is None) for each in saved["entries"].values()]
    assert found == [("pass", True, False), ("pass", False, False), ("fail", False, True)]
    assert "optimized, with adapters" in done.stdout
    assert (tmp_path / "timed" / "bench.svg").exists()
