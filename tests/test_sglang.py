"""SGLang's paths as targets, their known bugs, and the survey and drafts that find and report those."""

import importlib.util
import json
import re
from dataclasses import replace

import pytest

from moecheck import Case, load_target
from moecheck.harness.run_case import run_case
from moecheck.records.ledger import SHIPPED, Ledger

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang, or its source")

BASE = Case(5, 64, 32, 3, 2)
WIDE = Case(3, 256, 128, 2, 1, weight_format="fp8-channel")
ADAPTED = replace(BASE, ranks=(8, 4), disabled=(1,))
WITH_HOOKS = [
    replace(ADAPTED, local_experts=(2, 0), shared_factors=True),
    replace(ADAPTED, activation="swiglu_oai", bias=True, shared_a=True, dtype="float16"),
]
CASES = {
    "sglang-experts": [
        replace(BASE, tokens=35, top_k=3, calls=(0,)),
        replace(BASE, activation="swiglu_oai"),
        replace(BASE, top_k=1, activation="relu2_no_mul", weight_on_input=True, calls=(0,)),
        replace(BASE, weight_format="int4", zero_points=True),
        replace(BASE, intermediate=1, weight_format="fp8-block", input_quantization="fp8-group"),
        *(replace(WIDE, input_quantization=rule) for rule in ("fp8-token", "fp8-static")),
        replace(WIDE, weight_format="int8", group_size=-1, input_quantization="int8-token"),
        replace(WIDE, weight_format="int8", group_size=128, input_quantization="int8-group-truncated"),
    ],
    "sglang-lora": WITH_HOOKS,
    "sglang-lora-virtual": WITH_HOOKS,
    "sglang-lora-runner": [BASE, WITH_HOOKS[0]],
    "sglang-align": [replace(BASE, negative_ids=True, local_experts=(2, 0)).at_stage("align")],
}


@pytest.mark.parametrize("name", CASES)
def test_each_path_passes(name, device):
    results = [run_case(case, load_target(name), device) for case in CASES[name]]
    assert [f"{each.case}: {each.reason}" for each in results if each.status != "pass"] == []


@pytest.mark.parametrize("name", ["sglang-lora", "sglang-lora-virtual"])
def test_each_known_bug_is_still_there(name, device):
    for entry in Ledger.named(SHIPPED, name).entries:
        assert entry.excuses(run_case(entry.case, load_target(name), device)), entry.name


@pytest.mark.slow
def test_a_draft_has_a_script_that_shows_the_bug_without_moecheck(moecheck, tmp_path):
    (tmp_path / "case.json").write_text(Ledger.named(SHIPPED, "sglang-lora").entries[1].case.to_json())
    assert moecheck("replay", "case.json", "--target=sglang-lora", "--out=run").returncode == 1
    assert "is a run of 'sglang-lora'" in moecheck("draft", "run", "--target=torch-loop").stderr
    drafted = moecheck("draft", "run", "--target=sglang-lora", "--ledger=shipped")
    assert "has a script that shows it" in drafted.stdout, drafted.stderr
    (folder,) = (tmp_path / "run/drafts").iterdir()
    assert not re.search("(from|import) moecheck", (folder / "reproduce.py").read_text())
    for words in ("MiniMax-M3", "WRONG: 1 of 1 tokens", "SGLang 1.0.1", '"activation": "swiglu_oai"'):
        assert words in (folder / "report.md").read_text()


@pytest.mark.slow
def test_a_survey_says_what_passes_and_what_cannot_run(moecheck, tmp_path, device):
    done = moecheck("survey", "sglang", "--only=*-align", "--max-time=1s", "--jobs=2", "--workers=1")
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line.startswith("sglang")}
    assert "passes" in rows["sglang-align"], done.stdout + done.stderr
    assert ("runs on cuda only" if device.type == "cpu" else "passes") in rows["sglang-lora-align"]
    assert json.loads((tmp_path / "runs/sglang/sglang-align/run.json").read_text())["counts"]["pass"] > 0
