"""Which of transformers' MoE families `--model` reads, and what it tells the others.

transformers builds each family small and saves it, in the layout of its published checkpoints and in its own. A family
counts as read if `moecheck.reference.layer` equals its experts in float64, in every layer and from both layouts.
Then `--prompt` is tried: what it captures must be what the whole model gives its last experts.

    python benchmarks/families.py [FAMILY ...]
"""

import dataclasses
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name

from moecheck import InputError, Problem, build, reference
from moecheck.core.pins import Pins
from moecheck.inputs.capture import tokenize
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.runs.planning import ALL_LAYERS, plan

E, K, H, I, LAYERS = 8, 2, 64, 48, 4
TOLERANCE = 1e-12  # of the largest output
WORDS = ["<pad>", "a", "kernel", "is", "right", "or", "wrong"]
PROMPT = "a kernel is right or a kernel is wrong"

_SMALL = {
    "hidden_size d_model embed_dim text_hidden_size out_hidden_size": H,
    "adapter_in_dim adapter_out_dim adapter_input_size": H,
    "moe_hidden_size q_lora_rank kv_lora_rank o_lora_rank": H // 2,
    "intermediate_size moe_intermediate_size ffn_hidden_size expert_ffn_hidden_size d_ff": I,
    "num_experts num_local_experts n_routed_experts moe_num_experts": E,
    "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_top_k moe_k": K,
    "num_hidden_layers num_layers n_layers encoder_layers decoder_layers": LAYERS,
    "num_attention_heads num_key_value_heads num_heads n_heads kv_n_heads zero_expert_num": 2,
    "encoder_attention_heads o_groups linear_num_heads": 2,
    "first_k_dense_replace n_shared_experts n_group topk_group num_expert_group depth index_num_heads": 1,
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 64,
    "pad_token_id bos_token_id eos_token_id": 0,
    "enable_moe_block is_moe": True,
    # Not the defaults, so that a reader which ignored them would be caught.
    "swiglu_limit mlp_gate_softcap": 3.0,
    "swiglu_alpha": 1.5,
    "mlp_up_softcap": 5.0,
    "swiglu_limits expert_swiglu_limit_list": [0, 2.0, 0, 3.0],
}
_SIZES = {name: value for names, value in _SMALL.items() for name in names.split()}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_compress_ratio": 2}


def _rope(*sections: int) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}


# By the config's class, where the sizes above do not make a valid model with experts.
_CHANGES: dict[str, dict[str, Any]] = {
    "DbrxAttentionConfig": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "DeepseekOcr2TextConfig": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "Dots3NoteVisionConfig": {"mlp_layer_types": ["dense"] * LAYERS},
    "Ernie4_5_VLMoeTextConfig": {"moe_intermediate_size": [I, I // 2], "rope_parameters": _rope(6, 6, 4)},
    "Glm4vMoeTextConfig": {"rope_parameters": _rope(2, 3, 3)},
    "HunYuanMoEV1Config": {"head_dim": 32},
    "InklingVisionConfig": {"patch_size": 2},
    "Kolibri1_1Config": {"kv_source_layers": list(range(LAYERS))},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "MiMoV2FlashConfig": {"num_key_value_heads": 1},
    "Qwen3OmniMoeConfig": {"enable_audio_output": False},
    "Qwen4ExpTextConfig": _INDEXER | {"indexer_head_dim": 256, "indexer_budget": 16},
    "Step3p7TextConfig": {"sliding_window": 16},
    "ZayaConfig": {"num_experts_per_tok": 1},
}
_ROUTED_EXPERTS = re.compile(r"(?!.*(?:vision|attention))(?:.*\.)?(?:layers|blocks)\.(\d+)\.(?:\w+\.)*experts")


def families() -> list[str]:
    """The model_type of each folder of transformers whose models have experts."""
    found = {}
    for model_type in CONFIG_MAPPING.keys():  # noqa: SIM118 (it is lazy, and no dict)
        folder = model_type_to_module_name(model_type)
        if _model_class(model_type) and (folder == model_type.replace("-", "_") or folder not in found):
            found[folder] = model_type
    root = Path(transformers.__file__).parent / "models"
    sources = {folder: "".join(map(Path.read_text, (root / folder).glob("[cm]o[nd]*.py"))) for folder in found}
    has_experts = re.compile(r"class \w*(Experts|MoE)\(|n_routed_experts: int|AutoConfig, model_type=.deepseek_v3")
    return sorted(found[folder] for folder, text in sources.items() if has_experts.search(text))


def _model_class(family: str) -> str | None:
    tasks = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_MULTIMODAL_LM_", "FOR_CAUSAL_LM_", "")
    names = (getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").get(family) for task in tasks)
    return next(filter(None, names), None)


def _small_settings(config: Any) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(config)}
    settings = {name: value for name, value in _SIZES.items() if name in names}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = _small_settings(part) | ({"model_type": part.model_type} if part.model_type else {})
    return settings | _CHANGES.get(type(config).__name__, {})


def small_model(family: str) -> Any:
    """With experts whose values reach every clamp."""
    torch.manual_seed(0)
    config_class = CONFIG_MAPPING[family]
    config = config_class(**_small_settings(config_class()))
    model = getattr(transformers, _model_class(family))._from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if re.search(r"\.experts\.|put_linear|\.mlp\.bias", name):
            parameter.data.normal_(std=0.3)
    return model.float().eval()


def save(model: Any, folder: Path, **options: Any) -> None:
    model.save_pretrained(folder, **options)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def experts_of(model: Any) -> dict[int, nn.Module]:
    """By layer. JetMoE has no module for its experts alone."""
    if model.config.model_type == "jetmoe":
        return {layer: each.mlp for layer, each in enumerate(model.model.layers)}
    # Backwards, so that an encoder's experts stand for those that its decoder shares.
    modules = reversed(list(model.named_modules()))
    return {int(found[1]): each for name, each in modules if (found := _ROUTED_EXPERTS.fullmatch(name))}


class _InFloat64(TorchFunctionMode):
    """Some experts cast to float32 inside, to gain precision over bfloat16. Here they get float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


def their_output(experts: Any, p: Problem) -> Tensor:
    x, ids, weights = p.x.double(), p.topk_ids.long(), p.topk_weights.double()
    if type(experts).__name__ == "Llama4TextExperts":  # every expert gets every token, times its weight or zero
        scores = x.new_zeros(p.tokens, p.experts).scatter(1, ids, weights)
        return experts((scores.T[:, :, None] * x).flatten(0, 1)).view(p.experts, *x.shape).sum(0)
    if type(experts).__name__ == "JetMoeMoE":  # its router sorts the pairs by expert. A bias follows the sum
        order, counts = ids.flatten().argsort(), ids.flatten().bincount(minlength=p.experts).tolist()
        experts.router.forward = lambda _: (None, order // p.top_k, weights.flatten()[order], counts, None)
        return experts(x[None])[0] - experts.bias
    return experts(x[None] if type(experts).__name__ == "DbrxExperts" else x, ids, weights).view(x.shape)


@torch.no_grad()
def largest_error(model: Any, folder: Path) -> float:
    """Of the reference on the saved weights, over all layers. The model is left in float64."""
    cases = plan(Pins((24,), slots=0, fields={"dtype": "float32"}), "cpu", str(folder), ALL_LAYERS).cases
    experts = experts_of(model)
    if [case.source.layer for case in cases] != sorted(experts):
        return torch.inf
    errors = []
    for case in cases:
        p = build(case)
        with _InFloat64():
            theirs = their_output(experts[case.source.layer].double(), p)
        errors.append((reference.layer(p) - theirs).abs().max() / theirs.abs().max())
    return float(torch.stack(errors).max())


@torch.no_grad()
def prompt_outcome(model: Any, folder: Path) -> str:
    layer, experts = max(experts_of(model).items())
    pins = Pins(slots=0, fields={"dtype": "float32"})
    try:
        p = build(plan(pins, "cpu", str(folder), (layer,), PROMPT).cases[0])
    except InputError as error:
        return f"refused: {error}"
    seen = []
    hook = experts.register_forward_hook(lambda _, args, output: seen.append(output))
    model(input_ids=torch.tensor([tokenize(Checkpoint(str(folder)), PROMPT)]), use_cache=False)
    hook.remove()
    theirs = seen[0].flatten(0, -2)
    return "captured" if (reference.layer(p) - theirs).norm() < 1e-4 * theirs.norm() else "WRONG"


def outcome(family: str, scratch: Path, with_prompt: bool = True) -> tuple[str, str]:
    """ "read", "refused" or "WRONG", and the details."""
    model, folders = small_model(family), (scratch / "published", scratch / "own")
    save(model, folders[0])
    save(model, folders[1], save_original_format=False)
    try:
        plan(Pins(), "cpu", str(folders[0]))
        prompt = prompt_outcome(model, folders[0]) if with_prompt else "not tried"
        errors = [largest_error(model, folder) for folder in folders]
    except InputError as error:
        return "refused", str(error).replace(f"{scratch}/", "")
    status = "read" if all(error < TOLERANCE for error in errors) and prompt != "WRONG" else "WRONG"
    return status, f"error {max(errors):.0e}; prompt {prompt}".replace(f"{scratch}/", "")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for family in sys.argv[1:] or families():
        with tempfile.TemporaryDirectory() as scratch:
            status, details = outcome(family, Path(scratch))
        counts.update([status] + ["prompts captured"] * details.endswith("captured"))
        print(f"{family:24}{status:9}{details}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    sys.exit(counts["WRONG"] > 0)


if __name__ == "__main__":
    main()
