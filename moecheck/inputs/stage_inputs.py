"""From a case to the problem of its stage. Its tensors are cut from a generated layer."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.alignment import AlignProblem
from moecheck.core.block import BlockProblem
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.masked import MaskedProblem
from moecheck.core.problem import Problem, Projection
from moecheck.core.random_stream import Stream
from moecheck.core.router import ROUTERS, Router
from moecheck.core.stages import ActivateProblem, CombineProblem, LoraProblem, ProjectProblem, RouteProblem
from moecheck.inputs.families import unit_exponent
from moecheck.inputs.generate import generate, inputs, later_call, strided

_VOCABULARY, _LEAD = 251, 3
_VANISHING_LOGIT = -110  # its sigmoid and its softplus are zero in float32


def route_problem(case: Case, device: torch.device) -> RouteProblem:
    """With `relations`, the middle token's logits are NaN. With an `eps`, the last of several has no score at all."""
    logits = 2 * _layer(case, device, hidden=case.experts, experts=1, top_k=1).x
    if _router(case).eps and case.tokens > 2:
        logits[-1] = _VANISHING_LOGIT
    if case.relations and case.tokens > 1:
        logits[case.tokens // 2] = torch.nan
    return _routing(case, logits)


def _routing(case: Case, logits: Tensor) -> RouteProblem:
    kind, device, E = ROUTERS[case.router], logits.device, case.experts
    if case.logit_shift:
        logits = logits + case.logit_shift
    tensors = {}
    if kind.has_bias:
        tensors["bias"] = Stream(case.seed, "router.bias", device).bell(E, std=0.125, dtype=torch.float32)
    if kind.has_expert_scales:
        tensors["expert_scales"] = 1 + Stream(case.seed, "router.scales", device).bell(E, std=0.25, dtype=torch.float32)
    if kind.is_hashed:  # the first token takes the table's last row
        table = case.at_stage("route", tokens=_VOCABULARY, seed=case.seed ^ 1 << 62)
        tensors["expert_table"] = inputs(table, device)[1]
        token_ids = Stream(case.seed, "router.token_ids", device).words(len(logits)) % _VOCABULARY
        token_ids[:1] = _VOCABULARY - 1
        tensors["token_ids"] = token_ids.int()
    return RouteProblem(_router(case), strided(logits) if case.strided_x else logits, **tensors)


def _router(case: Case) -> Router:
    """On the input a routed scaling factor would not scale the output, and no model has both."""
    kind = ROUTERS[case.router]
    settings = kind.settings | {"scale": 1.0} if case.weight_on_input else kind.settings
    for groups in (8, 4, 2) if kind.has_groups else ():
        with contextlib.suppress(InputError):  # the most groups that these sizes allow
            router = Router(case.top_k, **settings, groups=groups, top_groups=groups // 2)
            router.check(case.experts, kind.has_bias)
            return router
    return Router(case.top_k, **settings)


def align_problem(case: Case, device: torch.device) -> AlignProblem:
    p = _layer(case, device, ranks=(1,) * case.slots)
    token_slot, slot_enabled = (p.token_slot, p.slot_enabled) if case.slots else (None, None)
    return AlignProblem(p.topk_ids, token_slot, slot_enabled, case.experts, case.block_size, p.expert_map)


def project_problem(case: Case, device: torch.device) -> ProjectProblem:
    p, v, slices, weights = _matmul(case, device)
    return ProjectProblem(v, slices, p.topk_ids, weights, p.expert_map, p.fp8_activations)


def lora_problem(case: Case, device: torch.device) -> LoraProblem:
    p, v, slices, weights = _matmul(case, device)
    a, b = (tuple(getattr(q, factor) for q in slices) for factor in ("lora_a", "lora_b"))
    return LoraProblem(v, a, b, p.topk_ids, weights, p.token_slot, p.slot_enabled, p.expert_map)


def activate_problem(case: Case, device: torch.device) -> ActivateProblem:
    """Inputs are four times unit scale, so that many pass gpt-oss's clamp."""
    gate, up = (
        4 * _layer(case, device, hidden=case.intermediate, intermediate=1, seed=case.seed ^ half << 62).x
        for half in (0, 1)
    )
    activation = Activation.with_parameters(case.activation, case.activation_parameters)
    return ActivateProblem(activation, gate if case.gated else None, up)


def combine_problem(case: Case, device: torch.device) -> CombineProblem:
    p, outputs = _with_a_row_for_each_pair(case, device)
    remote = p.topk_ids < 0 if p.expert_map is None else (p.topk_ids < 0) | (p.expert_map[p.topk_ids] < 0)
    outputs = outputs.masked_fill(remote[:, :, None], torch.nan)
    return CombineProblem(outputs, p.topk_ids, p.topk_weights, case.experts, p.expert_map)


def block_problem(case: Case, device: torch.device) -> BlockProblem:
    layer, gate = _layer(case, device), None
    if case.shared_gate and layer.shared is not None:
        stream = Stream(case.seed, "shared.gate", device)
        gate = stream.bell(case.hidden, std=2.0 ** unit_exponent(case.hidden), dtype=layer.x.dtype)
    return BlockProblem.of(layer, _block_routing(case, layer, call=0), gate)


def later_block(case: Case, p: BlockProblem, number: int) -> BlockProblem:
    layer = later_call(case.at_stage("layer"), p.unrouted(), number)
    return BlockProblem.of(layer, _block_routing(case, layer, call=number + 1), p.shared_gate)


def _block_routing(case: Case, layer: Problem, call: int) -> RouteProblem:
    """Unless routing is uniform, the experts that `layer` has get a lead. The second token has a tie at place k.

    Logits do not follow `values`: equal or vanishing ones would leave the experts' results open.
    """
    stream, k = Stream(case.seed, f"logits.{call}", layer.x.device), case.top_k
    logits = stream.bell(layer.tokens, case.experts, std=2.0, dtype=torch.float32)
    if case.routing != "uniform":
        ids = layer.topk_ids.long()
        logits = (logits - _LEAD).scatter_(1, ids, logits.gather(1, ids) + _LEAD)
    if k < case.experts:
        last_in, first_out = logits[1:2].topk(k + 1).values[:, -2:].split(1, 1)
        logits[1:2] = torch.where(logits[1:2] == first_out, last_in, logits[1:2])
    if layer.padding is not None:
        logits[layer.padding] = torch.nan
    return _routing(case, logits.to(layer.x.dtype))


def masked_problem(case: Case, device: torch.device) -> MaskedProblem:
    """A slab has room for all the tokens of the largest call, as in an engine."""
    return MaskedProblem.of(_layer(case, device), max((case.tokens, *case.calls)))


def later_masked(case: Case, p: MaskedProblem, number: int) -> MaskedProblem:
    return MaskedProblem.of(later_call(case.at_stage("layer"), p.as_layer(), number), p.max_tokens)


def _layer(case: Case, device: torch.device, **changes: Any) -> Problem:
    return generate(case.at_stage("layer", **changes), device)


def _with_a_row_for_each_pair(case: Case, device: torch.device, **changes: Any) -> tuple[Problem, Tensor]:
    p = _layer(case, device, tokens=case.tokens * case.top_k, **changes)
    return p.select(slice(case.tokens)), p.x.unflatten(0, (case.tokens, case.top_k))


def _matmul(case: Case, device: torch.device) -> tuple[Problem, Tensor, tuple[Projection, ...], Tensor | None]:
    """The routing, `v`, the slices and the routing weights. Down is the up of a layer with H and I exchanged."""
    if case.projection == "gate_up":
        p = _layer(case, device)
        return p, p.x, (p.gate, p.up) if p.gate else (p.up,), None
    sizes = {"hidden": case.intermediate, "intermediate": case.hidden}
    p, v = _with_a_row_for_each_pair(case, device, **sizes, activation="silu_no_mul")
    return p, v, (p.up,), p.topk_weights
