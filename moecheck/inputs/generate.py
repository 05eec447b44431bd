"""From a case to its tensors. Stored cases depend on every constant here: change none, add fields instead.

Every gain is a power of two, so a smaller case has the larger one's digits and MXFP4 can express the gain.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.backward import BackwardProblem
from moecheck.core.case import Case
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.formats.base import Request
from moecheck.core.input_quantization import CODES, RULES, InputQuantization
from moecheck.core.parallel import expert_map, tensor_shard
from moecheck.core.problem import Problem, Projection, SharedExpert
from moecheck.core.random_stream import Stream
from moecheck.inputs.families import exact_probe, reshaped, unit_exponent

# Under a clamped activation, one gate row and one up row in 16 are louder, and so pass the limit.
_LOUD_PERIOD = 16
_LOUD_ROW = {"gate": 0, "up": 1}
# Static scales are as if calibrated to these largest values of x and of the hidden, which a few values pass.
_CALIBRATED = (2.9, 7.3)
_CALIBRATION_GAINS = {"faint": 2.0**-7, "outliers": 4.0, "heavy_tails": 4.0, "cancelling": 8.0}

Adapt = Callable[[str, Projection], Projection]  # gives a base projection its adapters, in place of generated ones


def generate(case: Case, device: torch.device | str = "cpu", adapt: Adapt | None = None) -> Problem:
    """The problem that `case` describes, with the same bits on every device."""
    if case.source is not None or (case.adapters and adapt is None):
        raise InputError("this case takes tensors from files: use moecheck.build(case)")
    device = torch.device(device)
    base = _base_projections(case, device, case.owned_experts)
    tokens = inputs(case, device)
    if case.values == "exact":
        base, tokens = exact_probe(case, base, tokens)
    return assemble(case, base, Activation.with_parameters(case.activation, case.activation_parameters), tokens, adapt)


def assemble(
    case: Case,
    base: dict[str, Projection],
    activation: Activation,
    tokens: tuple[Tensor, Tensor, Tensor],
    adapt: Adapt | None = None,
) -> Problem:
    """Put the case's adapters and parallel split on top of base projections and `(x, topk_ids, topk_weights)`."""
    x, topk_ids, topk_weights = tokens
    adapted = {name: adapt(name, q) if adapt else _with_adapters(case, name, q, x.device) for name, q in base.items()}
    enabled = [slot not in case.disabled for slot in range(case.slots)]
    whole = Problem(
        *(x, _irregular(case, topk_ids), topk_weights, adapted.get("gate"), adapted["up"], adapted["down"], activation),
        token_slot=_token_slots(case, x.device),
        slot_enabled=torch.tensor(enabled, dtype=torch.bool, device=x.device),
        expert_map=None if case.local_experts is None else expert_map(case.experts, case.local_experts, x.device),
        fp8_activations=case.fp8_activations,
        weight_on_input=case.weight_on_input,
        shared=_shared_expert(case, x.device),
        shared_a=case.shared_a,
        shared_factors=case.shared_factors,
        adapter_files=case.adapters,
    )
    if case.input_quantization in RULES:
        whole = whole.with_input_quantization(*calibrated(case.input_quantization, case.values))
    return _laid_out(tensor_shard(reshaped(whole, case.values), case.tp_rank, case.tp_size), case)


def later_call(case: Case, p: Problem, number: int) -> Problem:
    """The layer of `p` on the fresh tokens of `case.calls[number]`, which take the slots in another order."""
    fresh = replace(case, tokens=case.calls[number], seed=(case.seed + (number + 1) * 2**48) % 2**63)
    x, topk_ids, topk_weights = inputs(fresh, p.x.device)
    slots = _token_slots(fresh, p.x.device).roll(number + 1)
    ids = _irregular(fresh, topk_ids)
    return _laid_out(replace(p, x=x, topk_ids=ids, topk_weights=topk_weights, token_slot=slots, padding=None), case)


def backward_problem(case: Case, p: Problem, call: int = 0) -> BackwardProblem:
    """`p` with the gradient of its output. Values of one sign get such a gradient, so that errors add up."""
    values = Stream(case.seed, f"grad_output.{call}", p.x.device).bell(*p.x.shape, std=1.0, dtype=p.x.dtype)
    if case.values in ("constant", "positive"):
        values = values.abs() if case.values == "positive" else torch.full_like(values, 0.75)
    return BackwardProblem(p, values.T.contiguous().T if case.strided_gradient else values, case.base_gradients)


def calibrated(name: str, values: str = "unit") -> tuple[InputQuantization, InputQuantization]:
    """The rule of that name for x and for the hidden values, each with the scale that it needs."""
    rule, gain = RULES[name], _CALIBRATION_GAINS.get(values, 1.0)
    if not rule.has_given_scale:
        return rule, rule
    largest = rule.grid.largest * (CODES["fp8"].largest if rule.scaling == "e4m3" else 1)
    scales = torch.tensor([_CALIBRATED[0] * gain / largest, _CALIBRATED[1] * gain**2 / largest], dtype=torch.float32)
    return replace(rule, scale=float(scales[0])), replace(rule, scale=float(scales[1]))


def _irregular(case: Case, topk_ids: Tensor) -> Tensor:
    if case.repeated_ids:  # a third of the pairs have their token's first expert, as have all of the first token's
        again = Stream(case.seed, "repeats", topk_ids.device).words(*topk_ids.shape) % 3 == 0
        again[:1] = True
        topk_ids = torch.where(again, topk_ids[:, :1], topk_ids)
    if case.negative_ids:  # a quarter of the pairs have no expert, as have the very first and all of token 2
        gaps = Stream(case.seed, "gaps", topk_ids.device).words(*topk_ids.shape) % 4 == 0
        gaps[:1, :1] = gaps[2:3] = True
        topk_ids = topk_ids.masked_fill(gaps, -1)
    return topk_ids


def strided(tensor: Tensor) -> Tensor:
    """The first columns of a wider tensor, whose others hold other tokens' values."""
    return torch.cat([tensor, tensor.roll(1, 0)], 1)[:, : tensor.shape[1]]


def _laid_out(p: Problem, case: Case) -> Problem:
    if case.padded_tokens:  # the last quarter, rounded up, but never the only token
        padding = torch.arange(p.tokens, device=p.x.device) >= max(1, p.tokens * 3 // 4)
        p = replace(p, x=p.x.masked_fill(padding[:, None], torch.nan), padding=padding)
    if case.strided_x:
        p = replace(p, x=strided(p.x))
    if case.indices == "int64":
        return replace(p, topk_ids=p.topk_ids.long(), token_slot=p.token_slot.long())
    if case.indices == "strided":
        return replace(p, topk_ids=strided(p.topk_ids), topk_weights=strided(p.topk_weights))
    return p


def inputs(case: Case, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """`x`, `topk_ids` and `topk_weights`."""
    x = Stream(case.seed, "x", device).bell(case.tokens, case.hidden, std=1.0, dtype=torch.float32)
    if case.values == "outliers":  # as in real models, a few channels are 16 times the rest
        x *= torch.where(torch.arange(case.hidden, device=device) % 64 == 3, 8.0, 0.5)
    elif case.values == "heavy_tails":  # each doubling of an element is a quarter as likely as the last
        x *= Stream(case.seed, "tails", device).fill(
            x.shape, torch.float32, lambda words: 2 ** torch.stack([words < 2**32 // 4**n for n in range(1, 6)]).sum(0)
        )
    elif case.values == "loud_token":  # as in real models too, the first token is 6,000 times the rest
        x[:1] *= 6000
    elif case.values == "faint":  # puts the activation's result among float16's subnormals
        x *= 2.0**-7
    elif case.values == "zeros":  # as an engine pads a batch. A scale that is taken from this token is zero
        x[3:4] = 0

    scores = Stream(case.seed, "scores", device).words(case.tokens, case.experts)
    if case.routing == "skewed":  # every eighth expert draws three times and keeps its best
        for draw in ("second", "third"):
            again = Stream(case.seed, f"scores.{draw}", device).words(case.tokens, range(0, case.experts, 8))
            scores[:, ::8] = torch.maximum(scores[:, ::8], again)
    elif case.routing == "hot":  # every token takes the last expert
        scores[:, -1] = 2**32
    elif case.routing == "sparse":  # two experts in three get nothing, unless top-k needs them
        scores[:, 1::3] += 2**32
    # The expert's id in the low bits leaves no ties for a device to break in its own way.
    scores.mul_(2**16).add_(torch.arange(case.experts, device=device))
    topk_ids = scores.topk(case.top_k, dim=1).indices.int()

    # From ½ to 1½ times 1/√k, not normalised: with k = 1 a weight of one would hide a forgotten multiplication.
    draws = Stream(case.seed, "topk_weights", device).words(case.tokens, case.top_k) >> 9
    topk_weights = (draws + 2**22).float() * 2.0 ** (unit_exponent(case.top_k) - 23)
    if case.values == "zeros":
        topk_weights[4:5, :1] = 0
    return x.to(TORCH_DTYPES[case.dtype]), topk_ids, topk_weights


def _base_projections(case: Case, device: torch.device, experts: tuple[int, ...]) -> dict[str, Projection]:
    base = {name: _base_projection(case, name, device, experts) for name in ("gate", "up", "down")[not case.gated :]}
    if case.equal_global_scales and case.gated:
        base["up"] = replace(base["up"], global_scales=base["gate"].global_scales)
    return base


def _shared_expert(case: Case, device: torch.device) -> SharedExpert | None:
    """Only the rank that owns expert 0 has it. Its values are those of an expert past the last possible one."""
    if not case.shared_intermediate or 0 not in case.owned_experts:
        return None
    base = _base_projections(replace(case, intermediate=case.shared_intermediate, bias=False), device, (2**16,))
    return SharedExpert(base.get("gate"), base["up"], base["down"])


def _base_projection(case: Case, name: str, device: torch.device, experts: tuple[int, ...]) -> Projection:
    out, n = (case.hidden, case.intermediate) if name == "down" else (case.intermediate, case.hidden)
    dtype, exponent = TORCH_DTYPES[case.dtype], unit_exponent(n)
    loud = slice(0)
    if Activation(case.activation).formula.clamps:
        if name == "down":
            exponent -= 1
        else:
            loud = slice(_LOUD_ROW[name], None, _LOUD_PERIOD)
    request = Request(
        codes=Stream(case.seed, f"{name}.weight", device),
        scales=Stream(case.seed, f"{name}.scales", device),
        zeros=Stream(case.seed, f"{name}.zeros", device),
        experts=experts,
        out=out,
        inputs=n,
        exponent=exponent,
        loud=loud,
        dtype=dtype,
        extreme_zeros=case.values == "zeros",
    )
    bias = Stream(case.seed, f"{name}.bias", device).bell(experts, out, std=0.5, dtype=dtype) if case.bias else None
    return Projection(**case.storage.generate(request), bias=bias)


def _with_adapters(case: Case, name: str, base: Projection, device: torch.device) -> Projection:
    """Adapters whose term is about half the base product. Disabled slots hold real values too."""
    if not case.ranks:
        return base
    _, out, n = base.shape
    experts, dtype, R = case.owned_experts, TORCH_DTYPES[case.dtype], case.rank
    gain = -1 + (0 if case.source is None else _weight_exponent(base))
    a = torch.zeros(case.slots, len(experts), R, n, dtype=dtype, device=device)
    b = torch.zeros(case.slots, len(experts), out, R, dtype=dtype, device=device)
    a_name = "gate" if name == "up" and case.shared_a else name
    a_experts, b_experts = (
        (0,) * len(experts) if case.shared_factors and shared else experts
        for shared in (name != "down", name == "down")
    )
    for slot, rank in enumerate(case.ranks):
        a_values, b_values = (Stream(case.seed, f"{factor}.{slot}", device) for factor in (f"{a_name}.a", f"{name}.b"))
        a[slot, :, :rank] = a_values.bell(a_experts, rank, n, std=2.0 ** unit_exponent(n), dtype=dtype)
        b[slot, :, :, :rank] = b_values.bell(b_experts, out, rank, std=2.0 ** (unit_exponent(rank) + gain), dtype=dtype)
    return replace(base, lora_a=a, lora_b=b)


def _weight_exponent(base: Projection) -> int:
    """The power of two by which a checkpoint's projection scales a vector, from an order statistic of it."""
    E, _, n = base.shape
    typical = float(base.dense(0).abs().median()) if E else 0.0
    return math.frexp(typical)[1] - unit_exponent(n) if 0 < typical < math.inf else 0


def _token_slots(case: Case, device: torch.device) -> Tensor:
    if not case.ranks or case.assignment in ("single", "base"):
        slot = 0 if case.ranks and case.assignment == "single" else -1
        return torch.full((case.tokens,), slot, dtype=torch.int32, device=device)
    if case.assignment == "last":  # the last slot and the base model in turn, with all other slots idle
        return torch.where(torch.arange(case.tokens, device=device) % 2 == 0, case.slots - 1, -1).int()
    # The first L + 1 tokens take each slot and then the base model, so that small cases hold every kind.
    token = torch.arange(case.tokens, device=device)
    draws = Stream(case.seed, "token_slot", device).words(case.tokens)
    return (torch.where(token <= case.slots, token + 1, draws) % (case.slots + 1) - 1).int()
