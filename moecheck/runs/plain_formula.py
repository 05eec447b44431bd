"""The part of a bug report's script that judges. It is copied there, so it uses nothing but torch and its arguments."""
# ruff: noqa: T201

from collections.abc import Callable

import torch
from torch import Tensor


def formula(t: dict[str, Tensor], activation: Callable[[Tensor, Tensor], Tensor], weight_on_input: bool) -> Tensor:
    """The layer in float64, a pair at a time, from decoded weights. No input is quantized."""

    def project(name: str, v: Tensor, expert: int, slot: int) -> Tensor:
        out = t[f"{name}.weight"][expert].double() @ v
        if f"{name}.bias" in t:
            out += t[f"{name}.bias"][expert].double()
        if slot >= 0:
            out += t[f"{name}.lora_b"][slot, expert].double() @ (t[f"{name}.lora_a"][slot, expert].double() @ v)
        return out

    out = torch.zeros_like(t["x"], dtype=torch.float64)
    for token, choice in (t["experts"] >= 0).nonzero().tolist():
        expert, slot, weight = int(t["experts"][token, choice]), int(t["slots"][token]), t["weights"][token, choice]
        x = t["x"][token].double() * (weight if weight_on_input else 1)
        up = project("up", x, expert, slot)
        gated = "gate.weight" in t
        hidden = activation(project("gate", x, expert, slot), up) if gated else activation(up, torch.ones_like(up))
        out[token] += project("down", hidden, expert, slot) * (1 if weight_on_input else weight)
    return out


def is_right(output: Tensor, expected: Tensor, allowed: Tensor) -> bool:
    """`allowed` [T] is several times the L2 error that rounding, and any quantizing of inputs, could give a token."""
    errors, sizes = (output.cpu().double() - expected).norm(dim=1), expected.norm(dim=1)
    wrong = (~(errors <= allowed)).nonzero()[:, 0].tolist()
    for token in wrong[:8]:
        error, room = errors[token] / sizes[token], allowed[token] / sizes[token]
        print(f"token {token}: relative error {error:.3g}, where up to {room:.3g} is allowed")
    print(f"WRONG: {len(wrong)} of {len(errors)} tokens" if wrong else "RIGHT")
    return not wrong
