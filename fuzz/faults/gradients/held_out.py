"""Faults of a backward pass that were written after its oracle and its cases were finished."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.problem import Problem
from moecheck.fuzz.faults.gradients.trainer import Group, Saved, Sums, Trainer, planted


@planted("term", "")
class BGradientFromTheOtherShrink(Trainer):
    """The gradient of up's B is made from what gate's A gave."""

    def restored(self, p: Problem, group: Group, saved: Saved) -> Saved:
        return replace(saved, shrunk=saved.shrunk | {"up": saved.shrunk["gate"]}) if "gate" in saved.shrunk else saved


@planted("term", "", "slope")
class SlopeWithAShortAlpha(Trainer):
    """gpt-oss's activation goes back with an alpha of 1.7, not 1.702."""

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        return super().activate_back(replace(f, alpha=1.7) if f.curve == "swiglu_oai" else f, gate, up, d_hidden)


@planted("term", "", "slope")
class LowerClampPassesGradient(Trainer):
    """Up's gradient is cut off above the limit, but not below its negative."""

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        raised = up.clamp(min=-f.limit) if "limit" in f.parameters else up
        return super().activate_back(f, gate, raised, d_hidden)


@planted("term", "", "routing weight", "scaled gradient")
class WeightsNormalizedGoingBack(Trainer):
    """The backward pass divides a token's routing weights by their sum, and the forward pass does not."""

    def weighted(self, p: Problem, group: Group, incoming: Tensor) -> Tensor:
        return super().weighted(p, group, incoming / p.topk_weights[group.token].sum(1, keepdim=True))


@planted("layout", "")
class FirstSlotsFactorsGoingBack(Trainer):
    """The way back to x goes through slot 0's adapter, whatever the token's."""

    def project_back(self, p: Problem, name: str, group: Group, saved: Saved, d_out: Tensor, sums: Sums) -> Tensor:
        right = super().project_back(p, name, group, saved, d_out, sums)
        if name == "down" or group.slot < 1:
            return right
        scratch = {key: each.clone() for key, each in sums.items()}
        return super().project_back(p, name, group._replace(slot=0), saved, d_out, scratch)


@planted("tiles", "", "zero gradient")
class RanksPast64Untrained(Trainer):
    """The kernel for A's gradient has one tile of 64 ranks."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        if "lora_a" in name:
            sums[name][:, :, 64:] = 0
        return sums[name]


@planted("tiles", "", "pairs missing", "scaled gradient")
class RepeatedExpertCountedOnce(Trainer):
    """Where a token has one expert twice, x gets the gradient of one of the two."""

    def add_to_x(self, sums: Sums, group: Group, share: Tensor) -> None:
        sums["x"][group.token] += share


@planted("tiles", "")
class PaddingRepeatsTheLastToken(Trainer):
    """The spare rows of an expert's last tile of 8 hold its last token, and add to the gradient of down's A."""

    def add_outer(self, sums: Sums, name: str, at: tuple[int, ...], left: Tensor, right: Tensor) -> None:
        super().add_outer(sums, name, at, left, right)
        if name == "down.lora_a" and len(left) > 64:
            super().add_outer(sums, name, at, left[-1:] * (-len(left) % 8), right[-1:])


@planted("small", "")
class SavedInBfloat16(Trainer):
    """Gate and up are saved in bfloat16, whatever the dtype."""

    def restored(self, p: Problem, group: Group, saved: Saved) -> Saved:
        coarse = {name: each.bfloat16().float() for name, each in saved.outputs.items() if name != "down"}
        return replace(saved, outputs=saved.outputs | coarse)


@planted("small", "", "scaled gradient")
class GradientsTruncated(Trainer):
    """The gradients of gate and up are cut to bfloat16, not rounded."""

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        found = super().activate_back(f, gate, up, d_hidden)
        if self.dtype != torch.bfloat16:
            return found
        return tuple((each.view(torch.int32) & -0x10000).view(torch.float32) for each in found)
