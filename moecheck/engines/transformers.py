"""Listening to the experts of a transformers model, with or without PEFT's adapters."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError, import_extra
from moecheck.core.layouts import split_gate_up
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Projection
from moecheck.engines.calls import EngineCall, Held, Listener
from moecheck.inputs.capture import experts_modules

# PEFT adds B·A to the weight. A checkpoint's quantized weights are decoded to the model's dtype.
_PRECISION = Precision({*USUAL_PLACES, "merged_weight", "weight"})


@contextlib.contextmanager
def listening(model: Any, adapters: Sequence[str] | int, listener: Listener) -> Iterator[None]:
    """`adapters` are the model's names for the user's, or else their number: they are then the first that it loaded."""
    if not (modules := experts_modules(model)):
        raise InputError(f"{type(model).__name__} has no modules named experts in its layers")

    def on_call(layer: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        arguments = [*args, *kwargs.values()][:3]
        listener(layer, lambda: _call(layer, module, arguments, output, _meant_adapter(model, adapters)))

    with contextlib.ExitStack() as hooks:
        for layer, module in modules.items():
            # Inside PEFT's wrappers, where the weights are those that the kernel gets.
            inner = module.get_base_layer() if hasattr(module, "get_base_layer") else module
            hooks.enter_context(inner.register_forward_hook(functools.partial(on_call, layer), with_kwargs=True))
        yield


def _meant_adapter(model: Any, adapters: Sequence[str] | int) -> int:
    """A model that knows of no adapter is meant to have the one that was given: merged, or lost on the way."""
    if not (loaded := list(getattr(model, "peft_config", ()))):
        if (count := adapters if isinstance(adapters, int) else len(adapters)) > 1:
            raise InputError(f"the model has no PEFT adapters, so it cannot choose among {count}")
        return count - 1
    tuned = [each for each in model.modules() if hasattr(each, "get_base_layer")]
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if not active or (tuned and all(each.disable_adapters for each in tuned)):
        return -1
    if len(active) > 1:
        raise InputError(f"the adapters {', '.join(active)} are active together, and only one at a time can be judged")
    names = loaded[:adapters] if isinstance(adapters, int) else list(adapters)
    if active[0] not in names:
        raise InputError(f"the model's adapter {active[0]!r} is active, and its folder was not given")
    return names.index(active[0])


def _call(layer: int, module: Any, arguments: list[Any], output: Any, adapter: int) -> EngineCall:
    tensors = [each for each in (*arguments, output) if isinstance(each, Tensor)]
    if [each.is_floating_point() for each in tensors] != [True, False, True, True] or len(
        {len(t) for t in tensors}
    ) > 1:
        raise InputError(f"{type(module).__name__} is not called with x, top-k ids and top-k weights")
    x, topk_ids, topk_weights, output = (each.detach().flatten(0, -2) for each in tensors)
    if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype:
        raise InputError(f"under autocast the experts get {x.dtype}, and compute in another dtype")
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"
    is_readable = hasattr(module, "is_transposed") and not any("scale" in name for name in module.state_dict())
    return EngineCall(
        layer=layer,
        back_end=f"transformers' {implementation} experts",
        precision=_PRECISION,
        x=x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        adapters=torch.full((len(x),), adapter, device=x.device),
        output=output,
        held=functools.partial(_held, module) if is_readable else None,
    )


def _held(module: Any, experts: Sequence[int], _: int) -> Held:
    def projection(name: str) -> Projection:
        weight = getattr(module, name).detach()[list(experts)]
        bias = getattr(module, f"{name}_bias").detach()[list(experts)] if module.has_bias else None
        return Projection(weight.mT if module.is_transposed else weight, bias=bias)

    if not module.has_gate:
        return Held({"up": projection("up_proj"), "down": projection("down_proj")})
    both, interleaved = projection("gate_up_proj"), not module.is_concatenated
    biases = (None, None) if both.bias is None else split_gate_up(both.bias, interleaved)
    halves = zip(("gate", "up"), split_gate_up(both.weight, interleaved), biases, strict=True)
    first = {name: Projection(weight, bias=bias) for name, weight, bias in halves}
    return Held(first | {"down": projection("down_proj")})


def load(
    checkpoint: str, adapters: Sequence[str], dtype: torch.dtype, device: torch.device, back_end: str | None
) -> Any:
    """As a user would: transformers and PEFT read the files by themselves."""
    transformers = import_extra("transformers", "models")
    transformers.logging.disable_progress_bar()
    options = {"experts_implementation": back_end} if back_end else {}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=dtype, use_safetensors=True, trust_remote_code=False, **options
        )
        for number, path in enumerate(adapters):
            if number:
                model.load_adapter(path, f"adapter{number}")
            else:
                model = import_extra("peft", "models").PeftModel.from_pretrained(model, path, "adapter0")
    except InputError:
        raise
    except Exception as error:  # each family's code, and PEFT, has its own ways to fail
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        raise InputError(f"transformers could not load {checkpoint} with its adapters ({cause})") from error
    return model.to(device).eval()


@torch.no_grad()
def run(model: Any, prompts: Sequence[Sequence[int]]) -> None:
    """Each prompt and one step of decoding after it: with each adapter, and with none."""

    def generate() -> None:
        for ids in prompts:
            tokens = torch.tensor([ids], device=model.device)
            settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
            model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **settings)

    for name in getattr(model, "peft_config", ()):
        model.set_adapter(name)
        generate()
    with model.disable_adapter() if hasattr(model, "peft_config") else contextlib.nullcontext():
        generate()


@torch.no_grad()
def log_probs(model: Any, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Of every prompt's tokens after its first: with no adapter, and then with each."""

    def of_prompts() -> Tensor:
        found = []
        for ids in prompts:
            tokens = torch.tensor(ids, device=model.device)
            logits = model(input_ids=tokens[None]).logits[0, :-1].float()
            found.append(logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0].cpu())
        return torch.cat(found)

    with model.disable_adapter() if hasattr(model, "peft_config") else contextlib.nullcontext():
        results = [of_prompts()]
    for name in getattr(model, "peft_config", ()):
        model.set_adapter(name)
        results.append(of_prompts())
    return results
