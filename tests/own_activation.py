"""A target whose activation moecheck has never seen, and one that gets it wrong."""

from dataclasses import replace

import torch

from moecheck import Supports
from moecheck.targets.stock import LINEAR


def soft_capped(gate, up):
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))


def right(p):
    return LINEAR(p)


def uncapped(p):
    return LINEAR(replace(p, activation="silu"))


right.supports = uncapped.supports = Supports(weight_formats=("plain",), activations=(soft_capped,))
