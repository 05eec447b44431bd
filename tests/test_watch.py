"""Faults planted in a running transformers model are traced to their layer and their side."""

import json
import shutil

import pytest
import torch

from moecheck import InputError, judge, watch
from moecheck.core.saved_call import SavedCall
from moecheck.engines import files
from moecheck.engines import transformers as engine
from tests import small_models

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

PROMPT = torch.arange(3, 23)[None]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return {family: small_models.write(family, tmp_path_factory.mktemp(family)) for family in small_models.CONFIGS}


def loaded(folders, device, back_end=None):
    return engine.load(folders[0], folders[1:], torch.bfloat16, device, back_end)


def wrappers(model, layer):
    """PEFT's, by the parameter that each adapts."""
    named = model.named_modules()
    return {each.parameter_name: each for name, each in named if f".{layer}." in name and hasattr(each, "lora_B")}


@pytest.mark.parametrize(("family", "back_end"), [("qwen3", "eager"), ("qwen3", "grouped_mm"), ("gpt-oss", "eager")])
def test_a_right_model_passes_with_each_adapter_and_with_none(family, back_end, written, device, tmp_path):
    checkpoint, *adapters = written[family]
    model = loaded(written[family], device, back_end)
    with watch(model, checkpoint=checkpoint, adapters=adapters, out=tmp_path) as seen:
        engine.run(model, [PROMPT[0].tolist()])
    assert seen, str(seen)
    last = [(each.adapters, each.tokens) for each in seen.results if each.layer == 2]
    assert last == [(used, tokens) for used in ((adapters[0],), (adapters[1],), ()) for tokens in (20, 1)]
    assert back_end in seen.results[0].back_end
    assert json.loads((tmp_path / "audit.json").read_text())["summary"] == str(seen)


def not_loaded(model):
    for each in wrappers(model, 2).values():
        each.lora_B["adapter0"].weight.zero_()


def wrong_scale(model):
    wrappers(model, 2)["down_proj"].scaling["adapter0"] /= 2


def gate_and_up_swapped(model):
    weight = wrappers(model, 2)["gate_up_proj"].get_base_layer().gate_up_proj
    weight.copy_(weight.roll(weight.shape[1] // 2, 1))


def stale_slot(model):
    for each in wrappers(model, 2).values():
        each.set_adapter("adapter1")


def requantized(model):
    weight = wrappers(model, 2)["down_proj"].get_base_layer().down_proj
    weight.copy_(weight.to(torch.float8_e4m3fn))


def wrong_kernel(model):
    wrappers(model, 2)["down_proj"].get_base_layer().act_fn = torch.nn.GELU()


@pytest.mark.parametrize(
    ("plant", "side", "words"),
    [
        (not_loaded, "loader", "For gate, up and down, the engine holds no adapter."),
        (wrong_scale, "loader", "For down, the engine holds the adapter times 0.5."),
        (gate_and_up_swapped, "loader", "the weights with gate and up swapped"),
        (stale_slot, "loader", "/b."),
        (requantized, "loader", "3% off the checkpoint's, as after requantizing"),
        (wrong_kernel, "kernel", "The activation is gelu"),
    ],
)
def test_a_fault_is_traced_to_its_layer_and_side(plant, side, words, written, device, tmp_path):
    checkpoint, *adapters = written["qwen3"]
    model = loaded(written["qwen3"], device)
    with torch.no_grad(), watch(model, checkpoint=checkpoint, adapters=adapters, out=tmp_path) as seen:
        plant(model)
        model(input_ids=PROMPT.to(device))
    assert [(each.layer, each.status, each.side) for each in seen.results] == [(1, "pass", ""), (2, "fail", side)]
    assert words in seen.first_failure.reason
    assert str(seen).startswith("Layer 2 is the first to depart")
    saved = SavedCall.load(seen.first_failure.file)
    assert saved.problem.tokens <= 4
    assert judge(saved.problem, saved.output, saved.precision).status == "fail"


def test_a_merged_adapter_passes_and_a_forgotten_one_does_not(written, device):
    checkpoint, adapter, _ = written["qwen3"]
    for model, status in (
        (loaded([checkpoint, adapter], device).merge_and_unload(), "pass"),
        (loaded([checkpoint], device), "fail"),
    ):
        with watch(model, checkpoint, [adapter]) as seen:
            model(input_ids=PROMPT.to(device))
        assert [each.status for each in seen.results] == [status] * 2


def test_what_was_not_judged_is_no_pass(written, device):
    checkpoint, adapter, _ = written["qwen3"]
    model = loaded(written["qwen3"], device)
    with watch(model, checkpoint, [adapter]) as idle:
        pass
    model.set_adapter("adapter1")
    with watch(model, checkpoint, [adapter]) as unknown:
        model(input_ids=PROMPT.to(device))
    assert (bool(idle), bool(unknown)) == (False, False)
    assert "layers 1-2 could not be judged: the experts were never called" in str(idle)
    assert "'adapter1' is active, and its folder was not given" in str(unknown)
    with pytest.raises(InputError, match="adapts experts in layer 0"), watch(model, checkpoint, written["gpt-oss"][1:]):
        pass


def test_few_experts_are_read_at_once(written, device, monkeypatch):
    monkeypatch.setattr(files, "_MOST_WEIGHTS", 3 * 3 * 64 * 48)
    read, build = [], files.build
    monkeypatch.setattr(files, "build", lambda case, on: read.append(case.local_experts) or build(case, on))
    model = loaded(written["qwen3"][:1], device)
    with watch(model, written["qwen3"][0]) as seen:
        model(input_ids=PROMPT.to(device))
    assert seen
    assert max(map(len, read)) == 3


def test_audit_blames_the_loader_and_replay_needs_only_its_file(written, moecheck, tmp_path):
    """PEFT reads lora_B in its own order, whatever the adapter's config says."""
    checkpoint, adapter, _ = written["qwen3"]
    shutil.copytree(checkpoint, tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    other = shutil.copytree(adapter, tmp_path / "other")
    settings = json.loads((other / "adapter_config.json").read_text())
    (other / "adapter_config.json").write_text(json.dumps(settings | {"lora_B_layout": "grouped_by_expert"}))

    audited = moecheck("audit", "--model=model", "--adapter=other", "--prompt=w5 w9 w7 w30 w2", "--out=audit")
    assert audited.returncode == 1, audited.stderr
    assert "Layer 1 is the first to depart" in audited.stdout
    assert "its weights were loaded wrongly" in audited.stdout
    engine_distance, noise, _, _ = next(
        line for line in audited.stdout.splitlines() if line.endswith("  other")
    ).split()
    assert float(engine_distance) <= 2 * float(noise)  # transformers misreads it in float32 too
    shutil.rmtree(tmp_path / "model")
    replayed = moecheck("replay", "audit/layer-1.safetensors")
    assert (replayed.returncode, replayed.stdout[:39]) == (1, "FAIL  the recorded output of layer 1 in")
