"""The rounding budget: beside each float64 value, the variance that correct rounding could have added to it."""

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.problem import Problem, Projection
from moecheck.oracle.pairs import Pairs, adapter
from moecheck.oracle.pieces import Piece, Subject
from moecheck.oracle.rounding import APPROXIMATE_TANH_ERROR, FUNCTION_ERROR, MEASURED_TANH_ERROR, Contract, fp8_variance

# The sigmoid or erf, its product with the gate, and gpt-oss's `up + 1`.
_STEPS_IN_ACTIVATION = 3


def stages(p: Problem, pairs: Pairs, contract: Contract) -> dict[str, tuple[Tensor, Tensor]]:
    """The value and variance of each pair's gate, up, hidden and down."""
    x, x_variance = p.x[pairs.token].double(), None
    weight2 = pairs.weight[:, None].square().clamp(min=1e-60)
    if p.weight_on_input:
        x, x_variance = _weighted(x, 0, pairs, contract)
    first = {
        name: _project(q, pairs, x, x_variance, contract, "gate_up", last=False)
        for name, q in p.projections.items()
        if name != "down"
    }
    up = first["up"]
    inputs = (*first["gate"], *up) if p.gate else (*up, torch.ones_like(up[0]), torch.zeros_like(up[0]))
    hidden, variance = _activate(p.activation, *inputs, contract)
    # A kernel may apply the routing weight first, which brings the values closer to float16's subnormals.
    variance += torch.maximum(
        _rounding(contract, "hidden", hidden), contract.variance("hidden", hidden.square() * weight2) / weight2
    )
    down = _project(p.down, pairs, hidden, variance, contract, "down", last=True)
    return first | {"hidden": (hidden, variance), "down": down}


def sigma(p: Subject, contract: Contract) -> Tensor:
    """[T, H]: a standard deviation that covers each element of a correct output. Infinite where it may overflow."""
    terms, variance = _expert_terms(p, contract)
    if isinstance(p, Problem) and (shared := p.shared_layer()):
        term, more = _expert_terms(shared, contract)
        terms, variance = torch.cat([terms, term], 1), variance + more
    return (variance + summing(contract, "partial_sum", terms) + _rounding(contract, "output", terms.sum(1))).sqrt()


def summing(contract: Contract, place: str, terms: Tensor) -> Tensor:
    """What rounding each partial sum of `terms` [T, k, H] adds.

    In a random order, the partial sums have a mean square of (2·total² + Σ terms²)·(k + 1)/6k.
    """
    k = terms.shape[1]
    return (k - 1) * contract.variance(place, (2 * terms.sum(1).square() + terms.square().sum(1)) * ((k + 1) / (6 * k)))


def _expert_terms(p: Subject, contract: Contract) -> tuple[Tensor, Tensor]:
    """Each expert's share, [T, k, H], and the sum of their variances."""
    pairs = Pairs.of(p)
    terms, variance = _piece(p, pairs, contract) if isinstance(p, Piece) else stages(p, pairs, contract)["down"]
    if p.weighted if isinstance(p, Piece) else not p.weight_on_input:
        terms, variance = _weighted(terms, variance, pairs, contract)
    return pairs.by_token(terms), pairs.by_token(variance).sum(1)


def _piece(p: Piece, pairs: Pairs, contract: Contract) -> tuple[Tensor, Tensor]:
    """A stage's inputs are exact."""
    v = p.inputs(pairs.token, pairs.choice).double()
    if p.activation:
        gate, up = p.halves(v)
        hidden, variance = _activate(p.activation, gate, torch.zeros_like(gate), up, torch.zeros_like(up), contract)
        return hidden, variance + _rounding(contract, "hidden", hidden)
    if not p.projections:
        return v, torch.zeros_like(v)
    slices = [
        _project(q, pairs, v, None, contract, "down" if name == "down" else "gate_up", last=True)
        for name, q in p.projections.items()
    ]
    return torch.cat([value for value, _ in slices], 1), torch.cat([variance for _, variance in slices], 1)


def _weighted(value: Tensor, variance: Tensor | float, pairs: Pairs, contract: Contract) -> tuple[Tensor, Tensor]:
    weight2, product = pairs.weight[:, None].square(), value * pairs.weight[:, None]
    variance = variance * weight2 + value.square() * contract.variance("routing_weight", weight2)
    return product, variance + _rounding(contract, "weighted", product)


def _rounding(contract: Contract, place: str, value: Tensor) -> Tensor:
    variance = contract.variance(place, value.square())
    return variance.masked_fill_(value.abs() > torch.finfo(contract.format_at(place)).max, torch.inf)


def _project(
    q: Projection, pairs: Pairs, v: Tensor, v_variance: Tensor | None, contract: Contract, place: str, last: bool
) -> tuple[Tensor, Tensor]:
    _, N, K = q.shape
    product, squares, variance, bias, term = (v.new_zeros(len(v), N) for _ in range(5))
    v2 = v.square()
    quantizing = fp8_variance(v, q) if contract.fp8_activations else None
    for e, (rows, slots) in pairs.experts.items():
        w = reference.weight(q, e)
        w2 = w.square()
        product[rows], squares[rows] = v[rows] @ w.T, v2[rows] @ w2.T
        if q.bias is not None:
            bias[rows] = q.bias[e]
        for s, group in slots.items():
            factors = adapter(q, s, e, v.dtype)
            if factors:
                term[group], variance[group] = _adapter_term(
                    v[group], *factors, contract, contract.shrink_parts if place == "down" else 1
                )
            if v_variance is not None or contract.declares("merged_weight"):
                merged2 = torch.addmm(w, factors[1], factors[0]).square_() if factors else w2
                if v_variance is not None:
                    variance[group] += v_variance[group] @ merged2.T
                if factors and contract.declares("merged_weight"):
                    variance[group] += v2[group] @ contract.variance("merged_weight", merged2).T
        if quantizing is not None:
            variance[rows] += quantizing[rows] @ w2.T
        if contract.declares("weight") and q.format != "plain":
            variance[rows] += v2[rows] @ contract.variance("weight", w2).T

    variance += _accumulation(contract, K, product, squares, base=True)
    if last and contract.slices(K) > 1:
        # A partial sum's size is itself a matter of chance, which gives its error a longer tail. A later matmul would
        # average that away. Here one rounding more covers it.
        variance += contract.variance("split_k", squares)
    for start, terms in ((bias, K), (product + bias, q.rank)):
        drift, scatter = contract.carried(terms)
        variance.addcmul_(start, start, value=drift**2 + scatter)
    variance += _rounding(contract, "product", product)
    if q.bias is not None:
        variance += _rounding(contract, "bias", product + bias)
    out = product + bias + term
    return out, variance + _rounding(contract, place, out)


def _adapter_term(v: Tensor, a: Tensor, b: Tensor, contract: Contract, parts: int) -> tuple[Tensor, Tensor]:
    low = v @ a.T
    variance = _accumulation(contract, a.shape[1], low, v.square() @ a.square().T) + _rounding(contract, "shrink", low)
    if parts > 1:
        each = torch.stack([rows @ part.T for rows, part in zip(v.chunk(parts, 1), a.chunk(parts, 1), strict=True)], 1)
        variance += _rounding(contract, "shrink", each).sum(1) + summing(contract, "shrink", each)
    term, b2 = low @ b.T, b.square()
    variance = variance @ b2.T + _accumulation(contract, len(a), term, low.square() @ b2.T)
    return term, variance + _rounding(contract, "expand", term)


def _accumulation(contract: Contract, terms: int, total: Tensor, squares: Tensor, base: bool = False) -> Tensor:
    variance = torch.add(total.square() * contract.drift(terms, base) ** 2, squares, alpha=contract.scatter(terms))
    if contract.slices(terms) == 1:
        return variance
    variance.add_(contract.split_variance(total, squares, total.shape[-1]), alpha=contract.split_roundings(terms))
    return variance.masked_fill_(squares > (torch.finfo(contract.format_at("split_k")).max / 6) ** 2, torch.inf)


def _activate(
    activation: Activation, gate: Tensor, gate_variance: Tensor, up: Tensor, up_variance: Tensor, contract: Contract
) -> tuple[Tensor, Tensor]:
    """Variance passes through as the swing over ±2σ of each input, which unlike a slope also serves at a clamp."""
    f = activation.gating
    hidden = f(gate, up)
    # The sigmoid's or erf's argument is a rounded multiple of the gate.
    gate_step = 2 * (gate_variance + contract.variance("activation", gate.square())).sqrt()
    up_step = 2 * up_variance.sqrt()
    gate_swing = torch.maximum((f(gate + gate_step, up) - hidden).abs(), (f(gate - gate_step, up) - hidden).abs())
    up_swing = torch.maximum((f(gate, up + up_step) - hidden).abs(), (f(gate, up - up_step) - hidden).abs())
    variance = (gate_swing.square() + up_swing.square()) / 4
    variance += _STEPS_IN_ACTIVATION * contract.variance("activation", hidden.square())
    variance += contract.variance("activation", torch.zeros_like(up[:1, :1])) * up.square()  # a subnormal factor
    if activation.curve == "gelu":  # 1 + erf cancels for a negative gate, which leaves erf's absolute error
        half2 = (gate * up / 2).square()
        variance += half2 * (FUNCTION_ERROR**2 + contract.variance("activation", torch.erf(gate / 2**0.5).square()))
    elif activation.curve != "relu2":
        variance += _tanh_sigmoid(activation, gate, up, contract)
    variance += (FUNCTION_ERROR * hidden).square()
    return hidden, variance.masked_fill_(~(gate_variance + up_variance).isfinite(), torch.inf)


def _tanh_sigmoid(f: Activation, gate: Tensor, up: Tensor, contract: Contract) -> Tensor | float:
    """(1 + tanh)/2 cancels for a negative gate as 1 + erf does, which leaves the absolute error of the tanh."""
    if not contract.declares("tanh_sigmoid") and not contract.declares("approximate_tanh"):
        return 0.0
    argument = gate
    if f.curve == "swiglu_oai":
        gate, up = gate.clamp(max=f.limit), up.clamp(-f.limit, f.limit) + 1
        argument = f.alpha * gate
    size = torch.tanh(argument / 2).abs_()
    # Rounding never moves it further than to ±1, which every format holds.
    gap2 = (1 - size).square()
    variance = torch.minimum(contract.variance("tanh_sigmoid", size.square()), gap2)
    variance += (FUNCTION_ERROR * size).square()
    if contract.declares("approximate_tanh"):
        variance += torch.minimum((APPROXIMATE_TANH_ERROR * size).square() / 3, gap2)
        variance += (MEASURED_TANH_ERROR * size).square() / 3
    return variance * (gate * up / 2).square()
