"""The activations and routing that a prompt brings to one layer's experts, taken from transformers on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError, import_extra
from moecheck.inputs.checkpoint import Checkpoint


class _Captured(Exception):
    """Ends the forward pass at the experts, and carries their arguments."""


def tokenize(checkpoint: Checkpoint, prompt: str) -> list[int]:
    transformers = _transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(_location(checkpoint), trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"a prompt needs the tokenizer of {checkpoint.model}, which did not load: {error}") from error
    if not (ids := tokenizer(prompt)["input_ids"]):
        raise InputError(f"the prompt is empty, or {checkpoint.model} lacks its tokenizer's files")
    return ids


@functools.lru_cache(maxsize=1)
def capture(model: str, layer: int, prompt: str) -> tuple[Tensor, Tensor, Tensor]:
    """`x`, `topk_ids` and `topk_weights` of every token. Layers after `layer` are never loaded."""
    checkpoint = Checkpoint(model)
    ids = tokenize(checkpoint, prompt)
    network = _load_through(checkpoint, layer)
    experts = next(
        (module for name, module in network.layers[layer].named_modules() if name.endswith(".experts")), None
    )
    if experts is None:
        raise InputError(f"transformers has no experts module in layer {layer} of {model}; try a newer release")

    def stop(_: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        raise _Captured(*args, *kwargs.values())

    experts.register_forward_pre_hook(stop, with_kwargs=True)
    try:
        with torch.no_grad():
            network(torch.tensor([ids]), use_cache=False)
    except _Captured as captured:
        x, topk_ids, topk_weights = (tensor.reshape(len(ids), -1) for tensor in captured.args[:3])
        return x, topk_ids.int(), topk_weights.float()
    raise InputError(f"the prompt never reached the experts of layer {layer} of {model}")


def _load_through(checkpoint: Checkpoint, layer: int) -> Any:
    transformers = _transformers()
    options = {}
    settings = checkpoint.config.get("quantization_config")
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method in ("mxfp4", "fp8"):
        kind = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    try:
        config = transformers.AutoConfig.from_pretrained(_location(checkpoint), trust_remote_code=False)
        config.num_hidden_layers = layer + 1
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: layer + 1]
        network, report = transformers.AutoModel.from_pretrained(
            _location(checkpoint),
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"transformers could not load {checkpoint.model}: {error}") from error
    # transformers fills what is missing with random values, and those would not be the model's activations.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{checkpoint.model} lacks {missing[0]}, which running the prompt needs")
    return network.eval()


def _location(checkpoint: Checkpoint) -> str:
    return str(checkpoint.folder or checkpoint.model)


def _transformers() -> Any:
    transformers = import_extra("transformers", "models")
    transformers.logging.set_verbosity_error()  # it would list every tensor of the layers left out
    transformers.logging.disable_progress_bar()
    return transformers
