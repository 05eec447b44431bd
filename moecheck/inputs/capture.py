"""The activations and routing that a prompt brings to one layer's experts, taken from transformers on the CPU."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError, import_extra
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.expert_tensors import is_of_language_model
from moecheck.inputs.quantization_config import QuantizationConfig


class _Captured(Exception):
    """Ends the forward pass at the experts, and carries their arguments."""


def tokenize(checkpoint: Checkpoint, prompt: str) -> list[int]:
    transformers = _transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(_location(checkpoint), trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"a prompt needs the tokenizer of {checkpoint.model}, which did not load: {error}") from error
    if not (ids := tokenizer(prompt)["input_ids"]):
        raise InputError(f"{checkpoint.model} lacks its tokenizer's files" if prompt.strip() else "the prompt is empty")
    return ids


@functools.lru_cache(maxsize=1)
def capture(model: str, layer: int, prompt: str) -> tuple[Tensor, Tensor, Tensor]:
    """`x`, `topk_ids` and `topk_weights` of every token. Layers after `layer` are never loaded."""
    checkpoint = Checkpoint(model)
    ids = tokenize(checkpoint, prompt)
    network = _load_through(checkpoint, layer)
    if (experts := experts_modules(network).get(layer)) is None:
        raise InputError(f"transformers has no experts module in layer {layer} of {model}, so leave out --prompt")

    def stop(_: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        raise _Captured(*args, *kwargs.values())

    experts.register_forward_pre_hook(stop, with_kwargs=True)
    try:
        with torch.no_grad():
            network(input_ids=torch.tensor([ids]), use_cache=False)
    except _Captured as captured:
        arguments = captured.args[:3]
    except Exception as error:  # each family's code has its own ways to fail
        raise InputError(f"transformers could not run the prompt through {model} on the CPU: {error!r:.300}") from error
    else:
        raise InputError(f"the prompt never reached the experts of layer {layer} of {model}")
    if [each.is_floating_point() for each in arguments] != [True, False, True]:
        raise InputError(f"transformers does not hand the experts of {model} their routing, so leave out --prompt")
    x, topk_ids, topk_weights = (tensor.reshape(len(ids), -1) for tensor in arguments)
    if not x.isfinite().all():
        raise InputError(f"the prompt's activations are not finite in layer {layer}: {model} may lack a tensor")
    if (topk_ids.sort(1).values.diff(dim=1) == 0).any():
        raise InputError(f"layer {layer} of {model} sends a token to one expert twice, so leave out --prompt")
    return x, topk_ids.int(), topk_weights.float()


def experts_modules(network: Any) -> dict[int, Any]:
    """Of the language model, by layer. If a decoder shares an encoder's, those of the encoder get the prompt."""
    found = [(layer_of(name), module) for name, module in network.named_modules() if name.endswith(".experts")]
    return {layer: module for layer, module in reversed(found) if layer is not None}


def _load_through(checkpoint: Checkpoint, layer: int) -> Any:
    transformers = _transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(_location(checkpoint), trust_remote_code=False)
        _keep_layers(config.get_text_config(), layer + 1)
        network, report = transformers.AutoModel.from_pretrained(
            _location(checkpoint),
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **_dequantizing(checkpoint),
        )
    except Exception as error:  # those of the config's validators, of the family's code and of its quantizer
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        raise InputError(f"transformers could not load {checkpoint.model}, which --prompt needs ({cause})") from error

    def is_run(name: str) -> bool:
        return layer_of(name) in range(layer if ".experts." in name else layer + 1)

    # transformers fills what is missing with random values, and passes over scales that it does not know. Neither would
    # give the model's activations.
    for name in sorted(report["missing_keys"]):
        if is_run(name):
            raise InputError(f"{checkpoint.model} lacks {name}, which running the prompt needs")
        network.state_dict()[name].fill_(torch.nan)  # such as the last norm, which the prompt should never reach
    for name in sorted(report["unexpected_keys"]):
        if re.search("weight_(scale|global_scale|zero_point)", name) and is_run(name):
            raise InputError(f"transformers does not apply {name} of {checkpoint.model}, so leave out --prompt")
    return network.eval()


def layer_of(name: str) -> int | None:
    found = re.search(r"\b(?:layers|blocks)\.(\d+)\.", name)
    return int(found[1]) if found and is_of_language_model(name) else None


def _keep_layers(config: Any, count: int) -> None:
    setattr(config, "num_layers" if "num_layers" in vars(config) else "num_hidden_layers", count)
    for name in ("layer_types", "mlp_layer_types"):
        if vars(config).get(name):
            setattr(config, name, getattr(config, name)[:count])


def _dequantizing(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options with which transformers decodes quantized weights as it loads them."""
    kinds = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config", "compressed-tensors": "CompressedTensorsConfig"}
    kind = kinds.get(QuantizationConfig.read(checkpoint, has_scales=False).method)
    return {"quantization_config": getattr(_transformers(), kind)(dequantize=True)} if kind else {}


def _location(checkpoint: Checkpoint) -> str:
    return str(checkpoint.folder or checkpoint.model)


def _transformers() -> Any:
    transformers = import_extra("transformers", "models")
    transformers.logging.set_verbosity_error()  # it would list every tensor of the layers left out
    transformers.logging.disable_progress_bar()
    return transformers
