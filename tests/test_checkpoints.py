import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moecheck import InputError, build, optimized, reference
from moecheck.harness.run_case import run_case
from moecheck.runs.planning import Pins, plan
from tests.families import FAMILIES, E, H, I, moe_block, small_model

WORDS = ["<pad>", "a", "kernel", "is", "right", "or", "wrong"]
PROMPT = "a kernel is right or a kernel is wrong"


def save(family, folder, **options):
    model = small_model(family, torch.float32)
    model.save_pretrained(folder, **options)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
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
            lambda folder: edit_json(folder / "config.json", lambda c: c.update(model_type="other")),
            "'other' is not one of",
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
