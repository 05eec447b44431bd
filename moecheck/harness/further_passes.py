"""What a training loop brings that a first pass does not: other strides, frozen inputs, a step, and new adapters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moecheck.core.backward import OF_TOKENS, BackwardProblem
from moecheck.harness.further_calls import with_factors
from moecheck.harness.guards import Guarded
from moecheck.inputs.generate import strided

_STEP = {"lora_a": -1.0, "lora_b": 0.5}  # what each factor is multiplied by. Neither can overflow
_STRIDES = "It is right on a contiguous one."
_NEEDS_INPUT_GRAD = "It is right while they require a gradient. In the first adapted layer of a model they do not."
_OLD_COPY = "It keeps an old copy of them."


@dataclass(frozen=True)
class Pass:
    name: str  # completes "The first pass was right, but not one …"
    given: BackwardProblem  # in guarded memory
    judged_as: BackwardProblem
    cause: str
    explanation: str
    frozen: tuple[str, ...] = ()  # the tensors that are owed no gradient
    new_adapters: bool = False


def further_passes(b: BackwardProblem, guarded: Guarded[BackwardProblem]) -> Iterator[Pass]:
    """`guarded` holds a copy of `b`, whose adapters the last two passes change."""
    own, incoming = guarded.problem, b.grad_output
    ones = incoming.new_ones(1, 1).expand_as(incoming)
    layouts = {
        "that is transposed": (incoming.T.contiguous().T, b),
        "whose rows lie further apart than H": (strided(incoming), b),
        "with strides of zero, as after `output.sum()`": (ones, replace(b, grad_output=ones.contiguous())),
    }
    for words, (values, judged_as) in layouts.items():
        given = replace(own, grad_output=guarded.add("grad_output", values))
        yield Pass(f"on an incoming gradient {words}", given, judged_as, "gradient strides", _STRIDES)

    if own.leaves.keys() - set(OF_TOKENS):
        p = own.layer
        given = replace(own, layer=replace(p, x=p.x.detach(), topk_weights=p.topk_weights.detach()))
        yield Pass("with x and the routing weights frozen", given, b, "frozen inputs", _NEEDS_INPUT_GRAD, OF_TOKENS)

    if factors := {name: _STEP[part] for name in own.leaves if (part := name.rpartition(".")[2]) in _STEP}:
        for name, factor in factors.items():
            guarded.scale(own.leaves[name], factor)
        name = "after A and B were changed in place, as an optimizer does"
        stepped = with_factors(b.layer, lambda lora_a, lora_b: (_STEP["lora_a"] * lora_a, _STEP["lora_b"] * lora_b))
        yield Pass(name, own, replace(b, layer=stepped), "stale state", _OLD_COPY, new_adapters=True)

        for lora_b in (own.leaves[each] for each in factors if each.endswith("lora_b")):
            guarded.scale(lora_b, 0)
        name = "with B at zero, as before the first step"
        untrained = with_factors(stepped, lambda lora_a, lora_b: (lora_a, 0 * lora_b))
        yield Pass(name, own, replace(b, layer=untrained), "stale state", _OLD_COPY, new_adapters=True)
