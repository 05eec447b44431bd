"""Adapter files that PEFT itself wrote, through our reader and reference, against PEFT's own output in float64."""

import json
import shutil
from dataclasses import fields, replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from moecheck import Activation, AdapterFile, Case, InputError, Problem, Projection, load_target, reference
from moecheck.core.pins import Pins
from moecheck.fuzz.faults import FAULTS
from moecheck.fuzz.faults.catalog import as_target
from moecheck.fuzz.investigating import findings_among
from moecheck.harness.run_case import run_case
from moecheck.inputs.adapter_settings import REFUSED
from moecheck.inputs.adapters import StoredAdapter, with_stored_adapters
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.experts import StoredExperts
from moecheck.inputs.generate import inputs
from moecheck.runs.planning import plan
from tests.commands import ROOT
from tests.families import E, H, I, moe_block, small_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
CPU, CONFIG, WEIGHTS = torch.device("cpu"), "adapter_config.json", "adapter_model.safetensors"
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def adapt(model, folder, **options):
    """Give `model` an adapter with both factors random, and have PEFT save it."""
    config = peft.LoraConfig(**({"r": 4, "lora_alpha": 6, "target_modules": []} | options))
    model = peft.get_peft_model(model, config).double()
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)


def with_file(case, base, folder, side=None):
    """A float64 problem whose every token takes the adapter in `folder`."""
    stored = [StoredAdapter(AdapterFile(str(folder), 1, side), case)]
    adapted = [with_stored_adapters(stored, case.owned_experts, torch.float64, *each) for each in base.items()]
    x, ids, weights = inputs(case, CPU)
    return Problem(x.double(), ids, weights, *adapted, Activation(case.activation), ids[:, 0] * 0, torch.tensor([True]))


def assert_same(p, experts):
    theirs, ours = experts(p.x, p.topk_ids.long(), p.topk_weights.double()), reference.layer(p)
    assert (ours - theirs).abs().max() < 1e-10
    assert (reference.layer(p.without_adapters()) - theirs).norm() > 0.01 * theirs.norm()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"target_parameters": BOTH, "use_rslora": True}),
        ("mixtral", {"target_parameters": BOTH, "target_modules": ["q_proj"]}),
        ("qwen3_moe", {"target_parameters": BOTH[:1]}),
        ("olmoe", {"target_parameters": BOTH[1:]}),
        ("granitemoe", {"target_parameters": BOTH, "rank_pattern": {BOTH[1]: 7}, "alpha_pattern": {"gate_up_proj": 1}}),
        ("deepseek_v3", {"target_parameters": BOTH}),
    ],
)
def test_fused_adapters_on_each_family(family, options, tmp_path):
    model = small_model(family, torch.float64)
    model.save_pretrained(tmp_path / "model")
    adapt(model, tmp_path / "adapter", **options)
    stored = StoredExperts.find(Checkpoint(str(tmp_path / "model")), 1)
    p = with_file(stored.case(9), stored.read(range(E), torch.float64, CPU), tmp_path / "adapter")
    assert_same(p, moe_block(model).experts)


class Experts(torch.nn.Module):
    """As transformers 4 has them: three linear layers for each expert, or two parameters of [E, in, out]."""

    def __init__(self, names, inner):
        super().__init__()
        self.names, shapes = names, ((H, inner), (H, inner), (inner, H))
        for e in range(E * bool(names)):
            linears = {name: torch.nn.Linear(*shape, bias=False) for name, shape in zip(names, shapes, strict=True)}
            self.add_module(str(e), torch.nn.ModuleDict(linears))
        if not names:
            self.gate_up_proj = torch.nn.Parameter(torch.randn(E, H, 2 * inner) / 8)
            self.down_proj = torch.nn.Parameter(torch.randn(E, inner, H) / 8)

    def base(self):
        if self.names:
            weights = [torch.stack([expert[name].weight.data for expert in self.children()]) for name in self.names]
        else:
            weights = [*self.gate_up_proj.data.mT.chunk(2, 1), self.down_proj.data.mT]
        return {name: Projection(weight.clone()) for name, weight in zip(("gate", "up", "down"), weights, strict=True)}

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for e in range(E):
            if self.names:
                gate, up, down = (self.get_submodule(f"{e}.{name}") for name in self.names)
                y = down(torch.nn.functional.silu(gate(x)) * up(x))
            else:
                gate, up = (x @ self.gate_up_proj[e]).chunk(2, 1)
                y = (torch.nn.functional.silu(gate) * up) @ self.down_proj[e]
            out += y * (weights * (ids == e)).sum(1, keepdim=True)
        return out


def older_model(names=(), inner=I):
    torch.manual_seed(0)
    blocks = [torch.nn.ModuleDict({"experts": Experts(names, inner), "gate": torch.nn.Linear(H, E)}) for _ in range(2)]
    layers = torch.nn.ModuleList(torch.nn.ModuleDict({"mlp": block}) for block in blocks)
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"layers": layers})}).double()
    return model, blocks[1], Case(40, H, inner, E, 3), blocks[1].experts.base()


SEPARATE = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (SEPARATE, {"target_modules": [*SEPARATE, "gate"], "use_rslora": True}),
        (("w1", "w3", "w2"), {"target_modules": ["w1", "w2"], "rank_pattern": {"3.w1": 9}, "alpha_pattern": {"w2": 1}}),
        (SEPARATE, {"target_modules": r".*layers\.1\..*experts\.[257]\.up_proj"}),
        ((), {"target_parameters": BOTH}),
    ],
    ids=["all", "patterns", "some experts", "lora_A on the output side"],
)
def test_the_layouts_of_older_models(names, options, tmp_path):
    model, block, case, base = older_model(names)
    adapt(model, tmp_path, **options)
    assert_same(with_file(case, base, tmp_path), block.experts)


def test_a_square_projection_takes_its_side_from_the_other_or_from_a_flag(tmp_path):
    model, block, case, base = older_model(inner=H)
    adapt(model, tmp_path / "both", target_parameters=BOTH)
    assert_same(with_file(case, base, tmp_path / "both"), block.experts)
    model, block, case, base = older_model(inner=H)
    adapt(model, tmp_path / "down", target_parameters=BOTH[1:])
    with pytest.raises(InputError, match="Give --lora-a-side"):
        with_file(case, base, tmp_path / "down")
    assert_same(with_file(case, base, tmp_path / "down", "output"), block.experts)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A gpt-oss whose down projection is square, as the real one's is, and an adapter for it."""
    folder = tmp_path_factory.mktemp("files")
    model = small_model("gpt_oss", torch.float32, intermediate_size=H)
    model.save_pretrained(folder / "model")
    adapt(model, folder / "adapter", target_parameters=BOTH, target_modules=["q_proj"], use_rslora=True)
    return folder


def planned(files, adapter, **more):
    return plan(Pins((12,)), "cpu", str(files / "model"), (1,), adapters=[str(adapter)], **more)


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.needs == "files"])
def test_a_loader_with_a_planted_fault_is_caught(name, files, device, budget):
    (case,), fault = planned(files, files / "adapter").cases, FAULTS[name]
    assert run_case(case, as_target(fault.layer.twin), device, budget).status == "pass"
    result = run_case(case, fault.target, device, budget)
    assert result.status == "fail"
    assert result.signature in ("", *fault.causes)
    assert "base tokens are right" in result.reason


def test_check_says_what_it_used_and_how_much_it_matters(files, moecheck, tmp_path):
    faint = shutil.copytree(files / "adapter", tmp_path / "faint")
    edit_config(faint, lora_alpha=1e-4)
    adapters = ("--adapter", files / "adapter" / WEIGHTS, "--adapter", faint)
    done = moecheck("check", "--target", "torch-loop", "--model", files / "model", *adapters, "--tokens", 6)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 tensors of layer 0" in done.stdout
    assert "Not used: 2 of attention, 6 of other layers" in done.stdout
    strong, weak = (line for line in done.stdout.splitlines() if "times the rounding noise" in line)
    assert ("only a gross error" in strong, "only a gross error" in weak) == (False, True)


def test_an_untrained_adapter_gives_no_pass(files, moecheck, tmp_path):
    untrained = shutil.copytree(files / "adapter", tmp_path / "untrained")
    tensors = load_file(untrained / WEIGHTS)
    save_file({name: t * ("lora_B" not in name) for name, t in tensors.items()}, untrained / WEIGHTS)
    done = moecheck("check", "--target", "torch-loop", "--model", files / "model", "--adapter", untrained)
    assert (done.returncode, "The adapters change no output" in done.stdout) == (2, True), done.stdout + done.stderr


def test_an_adapter_with_layers_that_the_model_lacks_is_doubted(files, tmp_path):
    deeper = shutil.copytree(files / "adapter", tmp_path / "deeper")
    tensors = load_file(deeper / WEIGHTS)
    save_file({name.replace("layers.0.", "layers.5."): t for name, t in tensors.items()}, deeper / WEIGHTS)
    assert any("experts in layer 5, and" in note for note in planned(files, deeper).notes)
    with pytest.raises(InputError, match="it may be for another model"):
        plan(Pins(), "cpu", str(files / "model"), "all", adapters=[str(deeper)])


def test_a_failure_with_an_adapters_file_is_looked_into_with_cases_that_fit_it(files):
    def run(case, detail="cause"):
        return run_case(case, target, CPU, detail=detail)

    target = load_target(f"{ROOT}/examples/my_layer.py:forgets_the_down_adapter")
    case = replace(planned(files, files / "adapter").cases[0], source=None)
    (finding,) = findings_among([run(case)], run, target.supports, 600)
    assert finding.cause == "down adapter missing"


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def test_a_byte_order_mark_crlf_and_unknown_keys_change_nothing(files, tmp_path):
    (case,) = planned(files, files / "adapter").cases
    shutil.copytree(files / "adapter", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / CONFIG).read_text()) | {"from_the_future": [1]}
    (tmp_path / CONFIG).write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    base = {name: Projection(torch.zeros(E, H, H, dtype=torch.float64)) for name in ("gate", "up", "down")}
    first, second = (with_file(case, base, path).named_tensors() for path in (files / "adapter", tmp_path / WEIGHTS))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert Case.from_json(case.to_json()) == case


EXPERTS = "base_model.model.model.layers.1.mlp.experts"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]), "cut short"),
        (lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"), "Pickled weights"),
        (lambda f: (f / CONFIG).unlink(), "has no adapter_config.json"),
        (lambda f: edit_config(f, use_dora=True), "uses DoRA"),
        (lambda f: edit_config(f, peft_type="IA3"), "only LoRA"),
        (lambda f: edit_config(f, lora_alpha="big"), "needs a number for lora_alpha"),
        (lambda f: edit_config(f, rank_pattern={"(": 1}), "no regular expression"),
        (lambda f: edit_config(f, r=2), "is for another model"),
        (
            lambda f: edit_tensors(f, lambda t: {n: v[:, :9].contiguous() if "A" in n else v for n, v in t.items()}),
            "another model",
        ),
        (lambda f: edit_tensors(f, lambda t: {n: v for n, v in t.items() if "lora_B" not in n}), "without the other"),
        (lambda f: edit_tensors(f, lambda t: {n: v for n, v in t.items() if "experts" not in n}), "no routed expert"),
        (lambda f: edit_tensors(f, lambda t: {n: v for n, v in t.items() if ".1." not in n}), "only in 0"),
        (lambda f: edit_tensors(f, lambda t: t | {f"{EXPERTS}.down_proj_bias": torch.ones(1)}), "changes the experts"),
    ],
)
def test_a_damaged_adapter_gets_its_cause_named(damage, message, files, tmp_path):
    shutil.copytree(files / "adapter", tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        planned(files, tmp_path)


def test_a_split_case_takes_its_share_of_the_files(files, device, budget):
    (case,) = plan(Pins((6,), ep=2, tp=2), "cpu", str(files / "model"), adapters=[str(files / "adapter")]).cases
    model = as_target(FAULTS["rslora-ignored"].layer.twin.__base__)
    assert run_case(case, model, device, budget).status == "pass"
    with pytest.raises(InputError, match="in the adapters' files"):
        run_case(replace(case, ranks=(5,)), model, device, budget)


APPLIED = "peft_type auto_mapping r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights"
SHOWN_BY_THE_TENSORS = (
    "target_modules target_parameters exclude_modules layers_to_transform layers_pattern bias modules_to_save "
    "trainable_token_indices ensure_weight_tying"
)
# The settings of a refused method are among these.
NOT_OF_THE_FORWARD_PASS = (
    "task_type peft_version base_model_name_or_path revision inference_mode lora_dropout fan_in_fan_out runtime_config "
    "megatron_config megatron_core loftq_config eva_config corda_config astra_config lora_ga_config velora_config "
    "monteclora_config qalora_group_size"
)


def test_every_setting_of_peft_is_accounted_for():
    known = {*REFUSED, *f"{APPLIED} {SHOWN_BY_THE_TENSORS} {NOT_OF_THE_FORWARD_PASS}".split()}
    assert {each.name for each in fields(peft.LoraConfig)} - known == set()
