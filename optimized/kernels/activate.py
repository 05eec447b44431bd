"""The activations, in float32, applied to the matmul's accumulators or in a launch of their own."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from moecheck.core.activation import Activation


class Parameters(NamedTuple):
    """Run-time arguments, so that a new value needs no compiling. Code for one that is None is left out."""

    alpha: float
    limit: float
    beta: float | None  # None for gpt-oss's 1
    gate_cap: float | None
    up_cap: float | None

    @classmethod
    def of(cls, f: Activation) -> "Parameters":
        used = f.parameters
        return cls(
            alpha=float(f.alpha),
            limit=float(f.limit),
            beta=float(f.beta) if used.get("beta", 1) != 1 else None,
            gate_cap=float(f.gate_cap) if "gate_cap" in used else None,
            up_cap=float(f.up_cap) if used.get("up_cap") else None,
        )


@triton.jit
def _at_most(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A comparison, since a GPU's minimum would turn NaN into the limit."""
    return tl.where(values > limit, limit, values)


@triton.jit
def _within(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))


@triton.jit
def _soft_cap(values: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """The library's tanh: one made of a sigmoid would cancel near zero."""
    return cap * libdevice.tanh(tl.div_rn(values, cap))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, parameters: tl.tuple, NAME: tl.constexpr) -> tl.tensor:
    """An ungated expert passes its one projection as `gate`, and 1 as `up`."""
    if NAME == "silu":
        hidden = gate * tl.sigmoid(gate) * up
    elif NAME == "relu2":
        hidden = tl.where(gate < 0, 0.0, gate * gate) * up
    elif NAME == "gelu":
        hidden = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif NAME == "gelu_tanh":  # (1 + tanh(u))/2 is sigmoid(2u)
        hidden = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    elif NAME == "swiglu_clamped":
        gate = _at_most(gate, parameters.limit)
        hidden = gate * tl.sigmoid(gate) * _within(up, parameters.limit)
    elif NAME == "swiglu_step":
        hidden = _at_most(gate * tl.sigmoid(gate), parameters.limit) * _within(up, parameters.limit)
    elif NAME == "situ":
        if parameters.up_cap is not None:
            up = _soft_cap(up, parameters.up_cap)
        hidden = _soft_cap(gate, parameters.gate_cap) * tl.sigmoid(gate) * up
    else:
        tl.static_assert(NAME == "swiglu_oai")
        gate = _at_most(gate, parameters.limit)
        up = _within(up, parameters.limit) + (1 if parameters.beta is None else parameters.beta)
        hidden = up * gate * tl.sigmoid(parameters.alpha * gate)
    return hidden


@triton.jit
def _times_sigmoid(values: tl.tensor, argument: tl.tensor, argument_slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`values · sigmoid(argument)` and its slope. One minus the sigmoid would cancel, so it has its own."""
    sigmoid = tl.sigmoid(argument)
    return values * sigmoid, sigmoid + values * sigmoid * tl.sigmoid(-argument) * argument_slope


@triton.jit
def _soft_cap_slope(values: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """1 − tanh², in a form that does not cancel."""
    twice = 2 * tl.div_rn(values, cap)
    return 4 * tl.sigmoid(twice) * tl.sigmoid(-twice)


@triton.jit
def slopes(gate: tl.tensor, up: tl.tensor, parameters: tl.tuple, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of `activate`, along gate and along up. Every activation is a curve of gate times a factor of up."""
    factor, factor_slope = up, 1.0
    if NAME == "silu":
        curve, slope = _times_sigmoid(gate, gate, 1.0)
    elif NAME == "relu2":
        curve, slope = tl.where(gate < 0, 0.0, gate * gate), tl.where(gate < 0, 0.0, 2 * gate)
    elif NAME == "gelu":
        below = 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
        curve, slope = gate * below, below + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif NAME == "gelu_tanh":
        cubic = 0.044715 * gate * gate
        curve, slope = _times_sigmoid(
            gate, 1.5957691216057308 * gate * (1 + cubic), 1.5957691216057308 * (1 + 3 * cubic)
        )
    elif NAME == "situ":
        capped, sigmoid = _soft_cap(gate, parameters.gate_cap), tl.sigmoid(gate)
        curve = capped * sigmoid
        slope = _soft_cap_slope(gate, parameters.gate_cap) * sigmoid + curve * tl.sigmoid(-gate)
        if parameters.up_cap is not None:
            factor, factor_slope = _soft_cap(up, parameters.up_cap), _soft_cap_slope(up, parameters.up_cap)
    else:
        factor, factor_slope = _within(up, parameters.limit), tl.where(tl.abs(up) > parameters.limit, 0.0, 1.0)
        if NAME == "swiglu_step":
            curve, slope = _times_sigmoid(gate, gate, 1.0)
            curve, slope = _at_most(curve, parameters.limit), tl.where(curve > parameters.limit, 0.0, slope)
        else:
            clamped = _at_most(gate, parameters.limit)
            if NAME == "swiglu_clamped":
                curve, slope = _times_sigmoid(clamped, clamped, 1.0)
            else:
                tl.static_assert(NAME == "swiglu_oai")
                curve, slope = _times_sigmoid(clamped, parameters.alpha * clamped, parameters.alpha)
                factor += 1 if parameters.beta is None else parameters.beta
            slope = tl.where(gate > parameters.limit, 0.0, slope)
    return slope * factor, curve * factor_slope


@triton.jit(do_not_specialize=["count"])
def activate_kernel(
    gate: tl.tensor,  # [count, I], with the strides given; an ungated expert's one projection
    up: tl.tensor,  # likewise, or None
    out: tl.tensor,  # [count, I]
    count: tl.tensor,
    I: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    parameters: tl.tuple,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * row_stride + columns * column_stride, (rows < count) & (columns < I)
    second = 1.0
    if up is not None:
        second = tl.load(up + at, inside, 0.0).to(tl.float32)
    hidden = activate(tl.load(gate + at, inside, 0.0).to(tl.float32), second, parameters, NAME)
    tl.store(out + rows * I + columns, hidden, inside)
