import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks import families
from benchmarks.families import PROMPT, WORDS
from moecheck import PRESETS, InputError, build, optimized, reference
from moecheck.fuzz.investigating import findings_among
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.inputs.model_config import LayerConfig
from moecheck.inputs.model_formula import read_activation
from moecheck.runs.planning import ALL_LAYERS, Pins, plan
from moecheck.targets.stock import LINEAR
from tests.families import FAMILIES, E, H, I, moe_block, small_model


def save(family, folder, **options):
    model = small_model(family, torch.float32)
    families.save(model, folder, **options)
    return model


def only_case(folder, prompt=None, **fields):
    pins = Pins(() if prompt else (5,), slots=2, rank=4, fields={"dtype": "float32", **fields})
    (case,) = plan(pins, "cpu", str(folder), (1,), prompt).cases
    return case


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    save("mixtral", folder, max_shard_size="600KB")
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_and_captured_activations_give_the_models_own_output(family, tmp_path):
    model = save(family, tmp_path)
    seen = []
    moe_block(model).experts.register_forward_hook(lambda _, args, out: seen.append(out))
    with torch.no_grad():
        model(torch.tensor([[WORDS.index(word) for word in PROMPT.split()]]))
    p = build(only_case(tmp_path, PROMPT))
    assert (p.tokens, p.experts, p.hidden, p.intermediate, p.slots) == (9, E, H, I, 2)
    base = reference.layer(p.without_adapters())
    assert (base - seen[0]).norm() < 1e-4 * base.norm()
    assert 0.1 < (reference.layer(p) - base).norm() / base.norm() < 3


def test_gpt_oss_in_mxfp4(tmp_path, device, budget):
    model = save("gpt_oss", tmp_path)
    tensors, experts = load_file(tmp_path / "model.safetensors"), moe_block(model).experts
    for name in ("gate_up_proj", "down_proj"):
        key = f"model.layers.1.mlp.experts.{name}"
        _, inputs, outputs = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (E, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        getattr(experts, name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    save_file(tensors, tmp_path / "model.safetensors")
    case = only_case(tmp_path)
    p = build(case).without_adapters()
    theirs = experts(p.x, p.topk_ids.long(), p.topk_weights)
    assert p.gate.format == "mxfp4"
    assert (reference.layer(p) - theirs).norm() < 1e-5 * theirs.norm()
    assert run_case(replace(case, dtype="bfloat16"), optimized.TARGET, device, budget).status == "pass"


@pytest.mark.parametrize("fused", [False, True])
def test_deepseek_in_block_fp8(fused, tmp_path):
    model = small_model("deepseek_v3", torch.float32, hidden_size=160, moe_intermediate_size=256, n_routed_experts=8)
    model.save_pretrained(tmp_path, save_original_format=not fused)
    tensors, experts = load_file(tmp_path / "model.safetensors"), moe_block(model).experts
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        *others, out, inputs = tensors[name].shape
        scales = tensors[f"{name}_scale_inv"] = (1 + torch.rand(*others, -(-out // 128), -(-inputs // 128))) / 256
        dense = tensors[name].float() * torch.kron(scales, torch.ones(128, 128))[..., :out, :inputs]
        *_, e, part, _ = name.split(".")
        if fused:
            experts.get_parameter(name.split(".")[-1]).data = dense
        elif part == "down_proj":
            experts.down_proj.data[int(e)] = dense
        else:
            experts.gate_up_proj.data[int(e)].chunk(2)[part == "up_proj"].copy_(dense)
    save_file(tensors, tmp_path / "model.safetensors")
    p = build(only_case(tmp_path)).without_adapters()
    theirs = experts(p.x, p.topk_ids.long(), p.topk_weights)
    assert p.gate.format == "fp8"
    assert (reference.layer(p) - theirs).norm() < 1e-5 * theirs.norm()


def test_only_the_chosen_experts_files_are_opened(mixtral, tmp_path):
    whole = build(only_case(mixtral))
    shutil.copytree(mixtral, tmp_path, dirs_exist_ok=True)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(files.values()) - {file for name, file in files.items() if "layers.1." in name and "experts" in name}
    assert unneeded
    for file in unneeded:
        (tmp_path / file).unlink()
    part = build(only_case(tmp_path / "config.json", local_experts=(9, 2)))
    assert torch.equal(part.up.weight, whole.up.weight[[9, 2]])


def shard_of_experts(folder):
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return folder / next(file for name, file in files.items() if "layers.1." in name and "experts" in name)


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shard_of_experts(folder).unlink(), r"has no model-\d+-of"),
        (lambda folder: shard_of_experts(folder).write_bytes(shard_of_experts(folder).read_bytes()[:-9]), "cut short"),
        (lambda folder: shard_of_experts(folder).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "Pickled weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (
            lambda folder: edit_json(folder / "config.json", lambda c: c.pop("num_experts_per_tok")),
            "num_experts_per_tok",
        ),
        (
            lambda folder: edit_json(
                folder / "model.safetensors.index.json",
                lambda index: index["weight_map"].update({"model.layers.1.block_sparse_moe.experts.0.w1.zeros": "x"}),
            ),
            "cannot use .*w1.zeros",
        ),
    ],
)
def test_a_damaged_checkpoint_gets_its_cause_named(damage, message, mixtral, tmp_path):
    shutil.copytree(mixtral, tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        build(only_case(tmp_path))


def test_options_that_the_checkpoint_cannot_meet(mixtral):
    with pytest.raises(InputError, match="layer 7 has no experts"):
        plan(Pins(), "cpu", str(mixtral), (7,))
    with pytest.raises(InputError, match="the prompt has 9 tokens"):
        plan(Pins((10,)), "cpu", str(mixtral), (), PROMPT)
    with pytest.raises(InputError, match="hidden is 64 in"):
        build(only_case(mixtral, hidden=32))


def test_a_folder_counts_before_the_preset_of_its_name(mixtral, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mixtral").mkdir()
    assert plan(Pins(), "cpu", "mixtral").cases[0].hidden == 4096
    shutil.copytree(mixtral, "mixtral", dirs_exist_ok=True)
    assert only_case("mixtral").hidden == H


def test_a_single_file_counts_before_the_shards_of_an_earlier_save(mixtral, tmp_path):
    shutil.copytree(mixtral, tmp_path, dirs_exist_ok=True)
    save_file({name: 2 * t for name, t in load_sharded(mixtral).items()}, tmp_path / "model.safetensors")
    assert torch.equal(build(only_case(tmp_path)).up.weight, 2 * build(only_case(mixtral)).up.weight)


def load_sharded(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def test_one_shard_without_its_index_is_not_all_layers(mixtral, tmp_path):
    shard = shard_of_experts(shutil.copytree(mixtral, tmp_path / "model"))
    assert len(plan(Pins((1,)), "cpu", str(shard), ALL_LAYERS).cases) == 2
    shard.with_name("model.safetensors.index.json").unlink()
    with pytest.raises(InputError, match="one shard of several"):
        plan(Pins(), "cpu", str(shard), ALL_LAYERS)


def test_a_layer_that_has_lost_its_experts_is_not_passed_over(mixtral, tmp_path):
    shutil.copy(mixtral / "config.json", tmp_path)
    kept = {name: t for name, t in load_sharded(mixtral).items() if not (".layers.0." in name and "experts" in name)}
    save_file(kept, tmp_path / "model.safetensors")
    assert only_case(tmp_path).source.layer == 1
    with pytest.raises(InputError, match=r"layers\.0\.\w+\.gate\.weight, but no experts"):
        plan(Pins(), "cpu", str(tmp_path), ALL_LAYERS)


@pytest.mark.parametrize("prompt", [None, PROMPT])
def test_a_failure_on_a_checkpoint_is_looked_into_with_cases_that_fit_it(prompt, mixtral):
    def without_down_adapter(p):
        return LINEAR(replace(p, down=p.down.without_adapters()))

    def run(case, detail="cause"):
        return run_case(case, target, torch.device("cpu"), detail=detail)

    target = as_target(without_down_adapter)
    (finding,) = findings_among([run(only_case(mixtral, prompt))], run, target.supports, 600)
    assert (finding.cause, finding.condition) == ("down adapter missing", "fails only with adapters")


def configured(mixtral, folder, **changes):
    shutil.copytree(mixtral, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", lambda config: config.update(changes))
    return folder


def test_an_unknown_family_is_read_by_its_tensors_and_the_assumption_is_said(mixtral, tmp_path):
    planned = plan(Pins(), "cpu", str(configured(mixtral, tmp_path, model_type="next", hidden_act="gelu")), ALL_LAYERS)
    assert {(case.source.layer, case.activation) for case in planned.cases} == {(0, "gelu"), (1, "gelu")}
    assert any("'next' is not known: the formula is taken to be gelu" in note for note in planned.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limit": 7}, "swiglu_limit = 7, which may change"),
        ({"swiglu_limits": [0, 7]}, "swiglu_limits = 7, which may change"),
        ({"model_type": "next", "expert_output_norm": True}, "expert_output_norm = True"),
        ({"clamp_limit": 7}, "clamp_limit = 7, which may change"),
        ({"ffn_activation": "gelu"}, "ffn_activation = 'gelu', which may change"),
        ({"moe_actfn": "gelu"}, "moe_actfn = 'gelu', which may change"),
        ({"hidden_activation": "gelu"}, "hidden_activation = 'gelu' and hidden_act = 'silu'"),
        ({"hidden_act": "xielu"}, "hidden_act = 'xielu', which is not one of"),
        ({"hidden_act": "situ"}, "above 0 for activation_situ_beta"),
        ({"model_type": "deepseek_v4", "swiglu_limit": "10"}, "a number from 0 up for swiglu_limit"),
        ({"model_type": "nemotron_h"}, "have a gate projection"),
        ({"num_local_experts": 3}, "num_local_experts = 3, but .* 16 experts"),
        ({"quantization_config": {"transform_config": {"u": 1}}}, "transform_config"),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(changes, message, mixtral, tmp_path):
    with pytest.raises(InputError, match=message):
        only_case(configured(mixtral, tmp_path, **changes))


def test_keys_outside_the_text_config_count_too(mixtral, tmp_path):
    text = json.loads((mixtral / "config.json").read_text())
    assert only_case(configured(mixtral, tmp_path, text_config=text, mlp_act="silu")).activation == "silu"
    with pytest.raises(InputError, match="swiglu_limit = 7"):
        only_case(configured(mixtral, tmp_path, text_config=text, swiglu_limit=7))


def require_family(family):
    if family not in families.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")


@pytest.mark.parametrize(
    "family", ["dbrx", "deepseek_v4", "gemma4", "inkling2", "jetmoe", "llama4", "nemotron_h", "step3p7"]
)
def test_the_reference_equals_a_familys_own_experts(family, tmp_path):
    require_family(family)
    status, details = families.outcome(family, tmp_path, with_prompt=family == "gemma4")
    assert status == "read", details
    assert details.endswith("captured") == (family == "gemma4")


def test_a_prompt_is_captured_in_the_encoder_of_a_model_whose_decoder_shares_its_experts(tmp_path):
    require_family("diffusion_gemma")
    status, details = families.outcome("diffusion_gemma", tmp_path)
    assert (status, details.rpartition("; ")[2]) == ("read", "prompt captured")


def test_a_family_with_another_formula_is_told_why(tmp_path):
    require_family("ergo")
    status, details = families.outcome("ergo", tmp_path)
    assert (status, "normalize their output" in details) == ("refused", True)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("deepseek-v4-flash", "deepseek_v4"),
        ("glm-5", "glm_moe_dsa"),
        ("glm-5.3-flash", "glm5_next"),
        ("minimax-m2", "minimax_m2"),
        ("minimax-m3", "minimax_m3_vl"),
        ("qwen3-next-80b-a3b", "qwen3_next"),
        ("qwen3.5-35b-a3b", "qwen3_5_moe"),
    ],
)
def test_a_preset_has_the_defaults_of_transformers_config(name, family):
    settings = AutoConfig.for_model(family).get_text_config().to_dict()
    config, case = LayerConfig(name, 0, family, settings), PRESETS[name].case(1)
    activation = read_activation(config, gated=True)
    assert (case.hidden, case.top_k, [case.experts]) == (
        settings["hidden_size"],
        config.top_k,
        [*config.expert_counts.values()],
    )
    assert case.intermediate == settings.get("moe_intermediate_size", settings.get("intermediate_size"))
    assert (case.activation, case.activation_parameters) == (activation.name, activation.case_parameters)
    assert PRESETS[name].router.scale == settings.get("routed_scaling_factor", 1)
