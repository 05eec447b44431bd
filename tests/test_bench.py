"""`moecheck bench`: its summary and plot anywhere, and the command on a GPU."""

import json
from xml.etree import ElementTree

import pytest

from moecheck import Case
from moecheck.runs.speed_plot import plot
from moecheck.runs.speeds import Cell, Entry, summary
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


def test_the_plot_has_a_point_for_each_ratio_and_keeps_names_as_text():
    picture = ElementTree.fromstring(plot({"<model>": CELLS}, "a & b"))
    heights = [float(each.get("cy")) for each in picture.findall(".//{*}g/{*}circle")]
    assert len(heights) == 3
    assert heights[0] < heights[1] < heights[2]
    assert {"<model>", "a & b"} <= set(picture.itertext())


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
