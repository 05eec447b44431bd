"""Other people's kernels as targets. Those of vLLM and triton_kernels run where those libraries are found."""

import importlib.util
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moecheck import Case, InputError, Split, Supports, build, judge, load_target, reference
from moecheck.core.layouts import padded, unpadded
from moecheck.core.pins import Pins
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import survey
from moecheck.harness.loading import registered_targets
from moecheck.harness.run_case import run_case
from moecheck.optimized.ogs import library as ogs_library
from moecheck.records.ledger import Ledger
from moecheck.runs.planning import plan
from moecheck.targets.vllm import library, source_tree
from tests.commands import ROOT

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM, or its source on PYTHONPATH")
LORA = Case(5, 64, 32, 2, 1, "float16", ranks=(8, 16), stage="lora")


@pytest.mark.parametrize("name", ["transformers", "transformers-grouped"])
def test_transformers_with_peft(name, device, budget):
    cases = [
        Case(9, 64, 32, 4, 2, ranks=(4, 8), disabled=(0,), shared_a=True, relations=True),
        Case(9, 32, 64, 4, 2, "float16", activation="swiglu_oai", bias=True, ranks=(8,), shared_a=True),
        Case(3, 32, 32, 1, 1, activation="swiglu_oai", ranks=(8,), shared_a=True),  # to PEFT, one expert is a Linear
        Case(3, 64, 32, 1, 1, ranks=(8,), shared_a=True),
    ]
    cases += [Case(6, 32, 32, 4, 2, ranks=(4,), shared_a=True, split=Split(2, 2))] * (name != "transformers")
    results = [run_case(case, load_target(name), device, budget) for case in cases]
    assert [f"{each.case}: {each.reason}" for each in results if each.status != "pass"] == []


def test_exclusions_are_drawn_around_and_not_into():
    excludes = {
        "top-1 only": {"weight_on_input": True, "top_k": {"min": 2}},
        "both in FP8": {"weight_format": "fp8-block", "fp8_activations": False},
    }
    supports = replace(Supports.everything(), excludes=excludes)
    drawn = [*survey(Space(supports), "small", 60), *plan(Pins(), "cpu", supports=supports).cases]
    assert {case.top_k for case in drawn if case.weight_on_input} == {1}
    assert {case.fp8_activations for case in drawn if case.weight_format == "fp8-block"} == {True}
    assert supports.refusal(Case(1, 32, 32, 2, 2, weight_on_input=True)) == "top-1 only"
    with pytest.raises(InputError, match="did you mean top_k"):
        Supports(excludes={"why": {"topk": 1}})


@pytest.mark.parametrize("weight_format", ["plain", "mxfp4", "fp8-channel", "fp8-block"])
def test_padding_changes_no_answer(weight_format):
    p = build(Case(3, 160, 96, 2, 1, weight_format=weight_format, activation="swiglu_oai", bias=True, ranks=(4,)))
    wide = padded(p, 128, 128)
    assert (wide.hidden, wide.intermediate) == (256, 128)
    assert torch.allclose(unpadded(reference.layer(wide), p), reference.layer(p), 0, 1e-12)


def test_every_shipped_ledger_reads_and_has_its_target_and_its_heading():
    page = (ROOT / "docs/bugs.md").read_text().lower()
    anchors = {"docs/bugs.md#" + line.lstrip("# ").replace(" ", "-") for line in page.splitlines() if line[:1] == "#"}
    named = [path.stem for path in (ROOT / "moecheck/targets/ledgers").glob("*.toml")]
    served = [f"vllm/int4/{path.stem}" for path in (ROOT / "moecheck/targets/ledgers/vllm").iterdir()]
    assert set(named) <= set(registered_targets())
    for name in (*named, *served):
        assert all(e.link.startswith("https:") or e.link in anchors for e in Ledger.named("shipped", name).entries)
    with pytest.raises(InputError, match="no ledger ships with optimized"):
        Ledger.named("shipped", "optimized")


def test_triton_kernels_is_told_from_its_namesake(tmp_path, monkeypatch):
    for name in ("triton_kernels", "vllm"):
        monkeypatch.delitem(sys.modules, name, raising=False)
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="an unrelated project of the same name"):
        ogs_library.locate()
    for place, matmul in (("vllm/third_party", "matmul_ogs"), (".", "matmul")):
        folder = tmp_path / place / "triton_kernels"
        (folder / f"{matmul}_details").mkdir(parents=True)
        assert ogs_library.locate()[0] == folder


@needs_vllm
def test_a_bug_edited_into_vllms_lora_kernel_is_caught_without_a_gpu(moecheck, tmp_path, monkeypatch):
    tree, kernels = tmp_path / "tree/vllm", Path("lora/ops/triton_ops")
    shutil.copytree(library.folder() / kernels, tree / kernels)
    (tree / "utils").mkdir()
    for name in ("__init__.py", "envs.py", "utils/math_utils.py"):
        shutil.copy(library.folder() / name, tree / name)
    monkeypatch.syspath_prepend(tree.parent)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "case.json").write_text(replace(LORA, dtype="bfloat16", projection="down").to_json())

    done = moecheck("replay", "case.json", "--target", "vllm-lora")
    assert done.returncode == 0, done.stdout + done.stderr
    assert source_tree.CANNOT_RUN in done.stdout
    assert "tries this one in the same way" in done.stdout
    source = tree / kernels / "fused_moe_lora_op.py"
    source.write_text(source.read_text().replace("accumulator * moe_weight[:, None]", "accumulator"))
    done = moecheck("replay", "case.json", "--target", "vllm-lora")
    assert done.returncode == 1
    assert "routing weight" in done.stdout
    source.write_text(source.read_text().replace("if ADD_INPUTS:", "if False:"))
    assert "does not add to" in moecheck("replay", "case.json", "--target", "vllm-lora").stdout


MXFP4 = Case(9, 160, 96, 4, 2, weight_format="mxfp4", activation="swiglu_oai", bias=True)
PLAIN = Case(9, 36, 96, 4, 2, bias=True, negative_ids=True, local_experts=(2, 0))


@needs_vllm
@pytest.mark.parametrize("case", [pytest.param(MXFP4, marks=pytest.mark.gpu), PLAIN], ids=str)
def test_triton_kernels_fused_and_unfused_agree_with_zero_adapters(case, device):
    p = build(replace(case, ranks=(8,)), device)
    zero = p.with_projections(lambda _, q: replace(q, lora_b=torch.zeros_like(q.lora_b)))
    fused, unfused = (load_target(name) for name in ("triton-kernels", "triton-kernels-unfused"))
    base = p.without_adapters()
    with_zeros = unfused.prepare(zero)(zero)
    assert torch.equal(with_zeros, unfused.prepare(base)(base))
    assert judge(base, with_zeros, unfused.precision)
    assert judge(base, fused.prepare(base)(base), fused.precision)
    assert judge(p, unfused.prepare(p)(p), unfused.precision)


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("vllm-triton", Case(2, 32, 32, 1, 1, ranks=(2,))),
        ("vllm-lora-align", Case(2, 1, 1, 1, 1, ranks=(1,), stage="align")),
        (
            "vllm-triton",
            Case(
                1,
                66,
                9,
                2,
                1,
                "float16",
                activation="swiglu_oai",
                ranks=(3,),
                shared_a=True,
                split=Split(tp=3, sharded_adapters=True),
            ),
        ),
        ("vllm-lora", replace(LORA, assignment="single")),
        ("vllm-triton", Case(2, 64, 64, 32, 1, ranks=(8,), relations=True)),
        ("vllm-unfused", Case(1, 32, 32, 1, 1, weight_format="mxfp4")),
        ("vllm-triton", Case(1, 32, 32, 1, 1, ranks=(1,))),
    ],
    ids=["last slot", "last slot alone", "float16", "float16 alone", "stale map", "scales", "rank 1"],
)
def test_what_fails_in_vllm_0_20_2_passes_in_0_35(name, case, moecheck, tmp_path):
    (tmp_path / "case.json").write_text(case.to_json())
    done = moecheck("replay", "case.json", "--target", name)
    assert done.returncode == (library.version() == "0.20.2"), done.stdout + done.stderr[-2000:]
