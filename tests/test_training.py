"""The layer's backward pass, its place in a transformers model, and other people's trainers as targets."""

import copy
import importlib.util
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from moecheck import PRESETS, Case, InputError, Unsupported, build, load_target, optimized, suite
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.harness.run_case import run_case
from moecheck.optimized.training import layer as training
from tests import small_models
from tests.cards import CARDS, compiling_for
from tests.small_models import peft, transformers
from tests.test_compile import assembly, assert_all_fit, slow_unless

BASE = Case(5, 64, 32, 3, 2, "float16", ranks=(4,), backward=True)
ONE_ADAPTER = replace(BASE, assignment="single", shared_a=True)
CASES = [
    *(replace(BASE, activation=name, values="heavy_tails", bias=True) for name in ALL_ACTIVATIONS),
    *(replace(BASE, intermediate=64, weight_format=name) for name in ("mxfp4", "nvfp4", "nf4", "mxfp8")),
    replace(BASE, weight_format="int4", zero_points=True, dtype="bfloat16", ranks=()),
    replace(BASE, tokens=70, ranks=(20, 3, 8), disabled=(1,), local_experts=(2, 0), negative_ids=True, calls=(2,)),
    replace(BASE, weight_on_input=True, shared_intermediate=16, repeated_ids=True, strided_gradient=True, bias=True),
    replace(BASE, tokens=2, experts=300, ranks=(2,) * 8),
    replace(BASE, tokens=0),
    replace(BASE, local_experts=()),
]

test_cases_of_check = pytest.mark.slow(suite("optimized", backward=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_layers_gradients_pass(case, device):
    result = run_case(case, optimized.TARGET, device)
    assert result.status == "pass", result.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tokens"), [("qwen3-30b-a3b", 8192), ("gpt-oss-20b", 1024)])
def test_a_models_layer_passes(name, tokens, device, budget):
    result = run_case(
        replace(PRESETS[name].case(tokens, ranks=(16, 8)), backward=True), optimized.TARGET, device, budget
    )
    assert result.status == "pass", result.reason


def test_a_base_that_trains_is_refused(device):
    p = build(BASE, device)
    p.up.weight.requires_grad_()
    with pytest.raises(Unsupported, match="frozen base"):
        optimized.TrainableLayer(p)


@pytest.mark.parametrize(
    ("arch", "weight_format", "dtype", "load"),
    [
        slow_unless((arch, kinds[0], load) == ("sm_90", "plain", 256) and kinds[1] != "float32", arch, *kinds, load)
        for arch in CARDS
        for kinds in (("plain", "bfloat16"), ("mxfp4", "bfloat16"), ("nf4", "float16"), ("plain", "float32"))
        for load in ((1, 48, 256) if arch == "sm_90" else (256,))
    ],
)
def test_the_backward_pass_compiles_and_fits(arch, weight_format, dtype, load):
    p = build(Case(load, 256, 256, 2, 2, dtype, weight_format, "swiglu_oai", bias=True, ranks=(64,)))
    p.x.requires_grad_()
    with compiling_for(arch) as kernels:
        optimized.TrainableLayer(p)(p).backward(p.x.detach())
    assert_all_fit(kernels, arch)
    matmuls = [each for each in kernels if each.name in ("project_back_kernel", "factor_gradient_kernel")]
    assert len(matmuls) >= 4
    if arch == "sm_90" and dtype != "float32" and load > 16:
        assert all("wgmma.mma_async" in assembly(each) for each in matmuls)


def adapted(family, device, more=()):
    torch.manual_seed(0)
    config = small_models.CONFIGS[family]()
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    names = ["experts.gate_up_proj", "experts.down_proj", *more]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=[], target_parameters=names)
    ).to(device)


def losses(model, device):
    ids, found = torch.arange(9, device=device)[None] * 7 % 64, []
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.3)
    for _ in range(3):
        found.append(model(input_ids=ids, labels=ids).loss)
        found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with model.disable_adapter(), torch.no_grad():
        return torch.stack([*found, model(input_ids=ids, labels=ids).loss]).detach()


@pytest.mark.parametrize("family", small_models.CONFIGS)
def test_a_patched_model_trains_as_pefts_own_and_saves_the_same_file(family, device, tmp_path, monkeypatch):
    own = adapted(family, device)
    patched, calls = copy.deepcopy(own), []
    names = optimized.patch_experts(patched)
    monkeypatch.setattr(training, "_back", lambda *given, back=training._back: calls.append(1) or back(*given))
    expected = losses(own, device)
    gain = float(expected[0] - expected[2])
    assert gain > 1e-3
    torch.testing.assert_close(losses(patched, device), expected, rtol=0, atol=gain / 100)
    assert len(calls) == 3 * len(names) > 0
    for name, model in (("own", own), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("own", "patched")]
    torch.testing.assert_close(*files, rtol=1e-2, atol=1e-5)


def test_patched_experts_give_the_same_bits_under_torch_compile(device):
    model = adapted("qwen3", device)
    experts = model.get_submodule(optimized.patch_experts(model)[0])
    x = torch.randn(3, model.config.hidden_size, device=device)
    routing = torch.tensor([[0, 1]] * 3, device=device), torch.rand(3, 2, device=device)
    compiled = torch.compile(lambda x: experts(2 * x, *routing), backend="eager")
    assert torch.equal(compiled(x), experts(2 * x, *routing))


def test_what_the_patched_layer_would_pass_by_is_refused():
    with pytest.raises(Unsupported, match="an adapter on another parameter"):
        optimized.patch_experts(adapted("gpt-oss", "cpu", ["experts.down_proj_bias"]))
    model = adapted("qwen3", "cpu")
    first = model.get_submodule(optimized.patch_experts(model)[0])
    first.get_base_layer().register_forward_hook(lambda *_: None)
    with pytest.raises(Unsupported, match="have got hooks"):
        model(input_ids=torch.tensor([[1]]))


def test_experts_that_the_layer_cannot_run_are_named_and_none_is_changed():
    model = adapted("qwen3", "cpu")
    last = model.base_model.model.model.layers[2].mlp.experts.get_base_layer()
    last.act_fn = torch.nn.Softplus()
    with pytest.raises(Unsupported, match=r"layers\.2\.mlp\.experts has an activation that the kernels lack"):
        optimized.patch_experts(model)
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(InputError, match="no modules behind"):
        optimized.patch_experts(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("name", ["transformers", "transformers-grouped", "optimized-peft"])
def test_transformers_experts_pass_under_peft(name, device):
    cases = (ONE_ADAPTER, replace(BASE, shared_a=True, activation="swiglu_oai", bias=True, calls=(3,)))
    results = [run_case(case, load_target(name), device) for case in cases]
    assert [each.reason for each in results if each.status != "pass"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "package"), [("axolotl", "axolotl"), ("liger", "liger_kernel")])
def test_trainers_pass(name, package, moecheck, tmp_path):
    """In a process of its own, since a trainer may patch PEFT for good."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}, or its source")
    (tmp_path / "case.json").write_text(ONE_ADAPTER.to_json())
    done = moecheck("replay", "case.json", "--target", name)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
def test_bench_times_only_the_steps_that_pass(moecheck, tmp_path):
    names = ("optimized-peft", "transformers-grouped", "moecheck.fuzz.faults.targets:x-lacks-the-adapters")
    targets = [word for name in names for word in ("--target", name)]
    done = moecheck("bench", "--backward", "--model", "granite", "--tokens", 16, *targets, "--out", "timed")
    (saved,) = json.loads((tmp_path / "timed/bench.json").read_text())["cells"]
    assert [each["status"] for each in saved["entries"].values()] == ["pass", "pass", "fail"], done.stdout
