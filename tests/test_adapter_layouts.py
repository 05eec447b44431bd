"""The same factors stored as each writer stores them, and the settings of adapter_config.json."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from moecheck import AdapterFile, Case, InputError, Projection
from moecheck.inputs.adapters import StoredAdapter, with_stored_adapters

# With as many experts as ranks, a swapped pair of axes changes no shape.
E, R, H, I, ALPHA = 3, 3, 16, 24, 6
CASE = Case(5, H, I, E, 2)
SIZES = {"gate": (H, I), "up": (H, I), "gate_up": (H, 2 * I), "down": (I, H)}
BLOCK = "base_model.model.model.layers.1.mlp."
UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}


def factors(*projections):
    """For each, A of [E, R, in] and B of [E, out, R]."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    return {name: (random(E, R, SIZES[name][0]), random(E, SIZES[name][1], R)) for name in projections}


FUSED, SEPARATE = factors("gate_up", "down"), factors("gate", "up", "down")
# All experts share the factor on the side of H.
SHARED = {name: (a, b[:1]) if name == "down" else (a[:1], b) for name, (a, b) in SEPARATE.items()}


def module(name, a, b):
    return {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}


def peft(by_expert=()):
    tensors = {}
    for (projection, (a, b)), name in zip(FUSED.items(), ("experts.base_layer", "experts"), strict=True):
        columns = torch.cat(list(b), 1) if projection in by_expert else torch.stack(list(b), 2).flatten(1)
        tensors |= module(name, torch.cat(list(a)), columns)
    return tensors


def stacked(values, names):
    return {k: v for name, pair in zip(names, values.values(), strict=True) for k, v in module(name, *pair).items()}


def bridge_with_shared_factors():
    tensors = {}
    for name, pair in SHARED.items():
        for letter, factor in zip("AB", pair, strict=True):
            last = f"{name}_proj.lora_{letter}.weight"
            whole = {f"experts.{last}": factor}
            tensors |= whole if len(factor) == 1 else {f"experts.{e}.{last}": factor[e] for e in range(E)}
    return tensors


def unsloth_4_bit():
    modules = (module(f"experts.{name}_projs.{e}", a[e], b[e]) for name, (a, b) in FUSED.items() for e in range(E))
    return {name: tensor for each in modules for name, tensor in each.items()}


def nemo():
    pairs = zip(("gate_and_up", "down"), FUSED.values(), strict=True)
    return {f"experts.lora_{name}_{x}": t.mT for name, pair in pairs for x, t in zip("AB", pair, strict=True)}


def write(folder, tensors, **config):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": R, "lora_alpha": ALPHA} | config))
    save_file(
        {BLOCK + name: t.contiguous().clone() for name, t in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return AdapterFile(str(folder), 1)


def assert_read_as(file, values, case=CASE, experts=(0, 1, 2)):
    wanted = {name: ALPHA / R * b @ a for name, (a, b) in values.items()}
    if (both := wanted.pop("gate_up", None)) is not None:
        is_oai = case.activation == "swiglu_oai"
        wanted["gate"], wanted["up"] = (both[:, ::2], both[:, 1::2]) if is_oai else both.chunk(2, 1)
    stored = [StoredAdapter(file, case)]
    for name, update in wanted.items():
        base = Projection(torch.zeros(len(experts), *update.shape[1:]))
        q = with_stored_adapters(stored, experts, torch.float64, name, base)
        assert torch.allclose(q.lora_b[0] @ q.lora_a[0], update[list(experts)], rtol=0, atol=1e-12), name


TINKER = ("experts.w1", "experts.w3", "experts.w2")
ONE_OF_EACH = {"gate_up_proj": {"lora_B_layout": "grouped_by_expert"}, "down_proj": {"lora_B_layout": "rank_major"}}
WRITERS = {
    "PEFT": (peft(), FUSED, {}),
    "Unsloth, by expert": (peft(FUSED), FUSED, UNSLOTH | {"lora_B_layout": "grouped_by_expert"}),
    "Unsloth, as PEFT": (peft(), FUSED, UNSLOTH | {"lora_B_layout": "rank_major"}),
    "Unsloth, mixed": (peft(["gate_up"]), FUSED, {"unsloth_fused_expert_lora": {"parameters": ONE_OF_EACH}}),
    "Unsloth, in auto_mapping": (peft(FUSED), FUSED, {"auto_mapping": {"lora_B_layout": "grouped_by_expert"}}),
    "Unsloth, 4-bit": (unsloth_4_bit(), FUSED, {}),
    "Tinker": (stacked(SEPARATE, TINKER), SEPARATE, {}),
    "Tinker, shared": (stacked(SHARED, TINKER), SHARED, {}),
    "Megatron-Bridge": (stacked(FUSED, ("experts.gate_up_proj", "experts.down_proj")), FUSED, {}),
    "Megatron-Bridge, shared": (bridge_with_shared_factors(), SHARED, {}),
    "NeMo AutoModel": (nemo(), FUSED, {}),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writers_layout_gives_the_same_update(writer, tmp_path):
    tensors, values, config = WRITERS[writer]
    file = write(tmp_path, tensors, **config)
    assert_read_as(file, values)
    assert_read_as(file, values, replace(CASE, activation="swiglu_oai"), experts=(2, 0))
    for other in (replace(CASE, experts=2), replace(CASE, hidden=32)):
        with pytest.raises(InputError, match="is for another model"):
            StoredAdapter(file, other)


def test_an_unsloth_file_that_does_not_record_its_order_needs_the_flag(tmp_path):
    file = write(tmp_path, peft(FUSED), **UNSLOTH)
    with pytest.raises(InputError, match="Give --lora-b-layout by-expert"):
        StoredAdapter(file, CASE)
    assert_read_as(replace(file, lora_b_layout="by-expert"), FUSED)
    assert "lora_B by expert" in StoredAdapter(replace(file, lora_b_layout="by-expert"), CASE).describe()
    file = write(tmp_path, peft(), lora_B_layout="rank_major")
    with pytest.raises(InputError, match="records a lora_B that is interleaved"):
        StoredAdapter(replace(file, lora_b_layout="by-expert"), CASE)


def test_experts_without_a_gate(tmp_path):
    case, values = replace(CASE, activation="relu2_no_mul"), factors("up", "down")
    tensors = stacked(values, ("experts.w1", "experts.w2"))
    assert_read_as(write(tmp_path, tensors | module("experts.w3", torch.empty(0), torch.empty(0))), values, case)
    with pytest.raises(InputError, match="these experts have none"):
        StoredAdapter(write(tmp_path, stacked(SEPARATE, TINKER)), case)


def test_nemo_automodel_may_give_experts_a_lower_rank(tmp_path):
    file = write(tmp_path, nemo(), r=2 * R)
    with pytest.raises(InputError, match="at rank 6"):
        StoredAdapter(file, CASE)
    (tmp_path / "automodel_peft_config.json").write_text('{"moe_rank_scaling": true}')
    assert_read_as(file, FUSED)


@pytest.mark.parametrize(
    "setting",
    [
        *({"init_lora_weights": method} for method in ("pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "new")),
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [7]},
        {"kasa_config": {}},
        {"arrow_config": {"top_k": 3}},
        {"use_rslora": "false"},
        {"lora_B_layout": "mixed"},
    ],
    ids=str,
)
def test_a_setting_that_changes_the_layer_is_refused_by_name(setting, tmp_path):
    with pytest.raises(InputError, match=next(iter(setting))):
        StoredAdapter(write(tmp_path, peft(), **setting), CASE)


def test_settings_that_leave_the_layer_alone(tmp_path):
    unset = {"layer_replication": None, "alora_invocation_tokens": None, "loftq_config": {}, "use_dora": False}
    assert_read_as(write(tmp_path, peft(), init_lora_weights="gaussian", lora_dropout=0.1, **unset), FUSED)


def test_a_case_with_an_adapter_file_keeps_its_released_id():
    def case(*more):
        return Case(5, 64, 32, 4, 2, ranks=(4,), adapters=(AdapterFile("my-adapter", 1, *more),))

    assert (case().id, case("output").id) == ("0396d455ed", "448625244c")
    assert case(None, "by-expert").id != case().id
    assert Case.from_json(case(None, "by-expert").to_json()) == case(None, "by-expert")
