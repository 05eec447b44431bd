"""Faults of a backward pass. The forward pass of each is right."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.dtypes import FP8
from moecheck.core.problem import Problem
from moecheck.fuzz.faults.gradients.correct import Atomics
from moecheck.fuzz.faults.gradients.trainer import Group, Saved, Sums, Trainer, planted, pulled_back

_TILE = 16


@planted("missing", "unsloth-zoo 606", "no gradient")
class AdaptersDetached(Trainer):
    """The kernel reads the adapters' data, so none of them gets a gradient."""

    def backward(self, p: Problem, kept: list[Saved], grad_output: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
        found = super().backward(p, kept, grad_output, names)
        return {name: None if self.is_lost(name) else each for name, each in found.items()}

    def is_lost(self, name: str) -> bool:
        return "lora" in name


@planted("missing", "unsloth-zoo 607", "no gradient")
class DownAdapterDetached(AdaptersDetached):
    """Only the adapter of gate and up gets a gradient."""

    def is_lost(self, name: str) -> bool:
        return name.startswith("down.lora")


@planted("missing", "unsloth-zoo 607", "zero gradient")
class HalfOfTheExpertsUntrained(Trainer):
    """The adapters of the upper half of the experts get zeros."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        if "lora" in name:
            sums[name][:, (p.local_experts + 1) // 2 :] = 0
        return sums[name]


@planted("layout", "unsloth-zoo 849")
class SquareWeightTransposed(Trainer):
    """Where 2I = H, the way back through gate and up takes their joined weight for its transpose."""

    def weight_back(self, p: Problem, name: str, group: Group) -> Tensor:
        if name == "down" or p.gate is None or 2 * p.intermediate != p.hidden:
            return super().weight_back(p, name, group)
        return torch.cat([p.gate.dense(group.expert), p.up.dense(group.expert)]).T.chunk(2)[name == "up"]


@planted("parallel", "transformers 48205", "unused gradient", "not finite")
class RemoteWeightGradientsUnwritten(Trainer):
    """The routing weights of other ranks' pairs get whatever their memory held."""

    def new_sum(self, name: str, like: Tensor) -> Tensor:
        return like.new_empty(like.shape) if name == "topk_weights" else super().new_sum(name, like)


@planted("parallel", "transformers 48205", "zero gradient", "pairs missing")
class RouterGradientOfOneRank(Trainer):
    """Two ranks share the experts inside the layer, and the routing weights get only the first one's gradient."""

    def of_routing_weight(self, p: Problem, group: Group, saved: Saved, incoming: Tensor) -> Tensor:
        return super().of_routing_weight(p, group, saved, incoming) * (2 * group.expert < p.local_experts)


@planted("parallel", "Megatron-Bridge 5634")
class ReplicatedFactorNotSummed(Trainer):
    """Two ranks share I inside the layer. The A of gate and up, which both hold, gets only the first one's gradient."""

    def project_back(self, p: Problem, name: str, group: Group, saved: Saved, d_out: Tensor, sums: Sums) -> Tensor:
        if name != "down" and (factors := self.factors(p.projections[name], group)):
            second = slice(p.intermediate // 2, None)
            lost = d_out[:, second] @ factors[1][second]
            self.add_outer(sums, f"{name}.lora_a", (group.slot, group.expert), -lost, saved.inputs[name])
        return super().project_back(p, name, group, saved, d_out, sums)


@planted("term", "", "adapter path missing")
class XLacksTheAdapters(Trainer):
    """The gradient of x comes back through the base weights alone."""

    def through_a(self, name: str, d_shrunk: Tensor, a: Tensor) -> Tensor:
        return super().through_a(name, d_shrunk, a) * (name == "down")


@planted("term", "", "adapter path missing")
class HiddenLacksTheAdapter(Trainer):
    """The activation's gradient comes back through down's base weight alone."""

    def through_a(self, name: str, d_shrunk: Tensor, a: Tensor) -> Tensor:
        return super().through_a(name, d_shrunk, a) * (name != "down")


@planted("term", "", "slope")
class SlopeLacksATerm(Trainer):
    """SiLU's slope is taken to be its sigmoid."""

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        if f.curve != "silu":
            return super().activate_back(f, gate, up, d_hidden)
        return pulled_back(lambda g, u: g * g.sigmoid().detach() * u, gate, up, d_hidden)


@planted("term", "", "slope")
class SlopeIgnoresTheClamp(Trainer):
    """The backward pass has no limit."""

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        return super().activate_back(replace(f, limit=1e30) if "limit" in f.parameters else f, gate, up, d_hidden)


@planted("term", "", "slope")
class SlopeOfSilu(Trainer):
    """GELU goes back with SiLU's slope."""

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        return super().activate_back(Activation("silu") if f.curve == "gelu" else f, gate, up, d_hidden)


@planted("term", "", "routing weight", "scaled gradient")
class RoutingWeightLeftOut(Trainer):
    """The incoming gradient is not multiplied by the routing weight."""

    def weighted(self, p: Problem, group: Group, incoming: Tensor) -> Tensor:
        return incoming


@planted("term", "", "routing weight", "scaled gradient")
class RouterGradientWeighted(Trainer):
    """The routing weight's gradient is taken from the output that is already weighted."""

    def of_routing_weight(self, p: Problem, group: Group, saved: Saved, incoming: Tensor) -> Tensor:
        return super().of_routing_weight(p, group, saved, incoming * self.weights(p, group))


@planted("term", "", "bias missing")
class RouterGradientLacksTheBias(Trainer):
    """The routing weight's gradient is taken at the activation, and so lacks down's bias."""

    def of_routing_weight(self, p: Problem, group: Group, saved: Saved, incoming: Tensor) -> Tensor:
        of_bias = 0 if p.down.bias is None else incoming @ p.down.bias[group.expert].float()
        return super().of_routing_weight(p, group, saved, incoming) - of_bias


@planted("term", "", "adapter missing")
class RecomputedWithoutTheAdapter(Trainer):
    """Gate and up are worked out again for the slopes, from the base weights alone."""

    def restored(self, p: Problem, group: Group, saved: Saved) -> Saved:
        again = self.expert(p, group._replace(slot=-1)).outputs
        return replace(saved, outputs=again | {"down": saved.outputs["down"]})


@planted("tiles", "", "pairs missing", "zero gradient")
class LastTileDropped(Trainer):
    """Past an expert's first tile of tokens, the gradient of A lacks an unfinished last one."""

    def add_outer(self, sums: Sums, name: str, at: tuple[int, ...], left: Tensor, right: Tensor) -> None:
        count = len(left) - len(left) % _TILE if "lora_a" in name and len(left) > _TILE else len(left)
        super().add_outer(sums, name, at, left[:count], right[:count])


@planted("tiles", "", "pairs missing")
class TilesOverwriteEachOther(Trainer):
    """Each tile of an expert's tokens stores its part of B's gradient, where it should add it. The first is last."""

    def add_outer(self, sums: Sums, name: str, at: tuple[int, ...], left: Tensor, right: Tensor) -> None:
        count = 4 * _TILE if "lora_b" in name else len(left)
        super().add_outer(sums, name, at, left[:count], right[:count])


@planted("tiles", "", "pairs missing")
class XKeepsOneExpert(Trainer):
    """Each expert stores its share of a token's gradient, where it should add it."""

    def add_to_x(self, sums: Sums, group: Group, share: Tensor) -> None:
        sums["x"][group.token] = share


@planted("layout", "", "gate and up swapped")
class GateAndUpGradientsSwapped(Trainer):
    """The halves of a joined B's gradient are handed back in the wrong order."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        other = {"gate.lora_b": "up.lora_b", "up.lora_b": "gate.lora_b"}
        return sums[other.get(name, name) if p.gate else name]


@planted("layout", "", "transposed")
class FactorGradientTransposed(Trainer):
    """A square A gets the transpose of its gradient."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        is_square = "lora_a" in name and sums[name].shape[2] == sums[name].shape[3]
        return sums[name].mT if is_square else sums[name]


@planted("layout", "", "gradient strides")
class IncomingTakenAsContiguous(Trainer):
    """The kernel is given the incoming gradient's address, and not its strides."""

    def incoming(self, grad_output: Tensor, group: Group) -> Tensor:
        return super().incoming(grad_output.as_strided(grad_output.shape, (grad_output.shape[1], 1)), group)


@planted("state", "", "unused gradient")
class IdleExpertsUnwritten(Trainer):
    """The adapter of an expert with no token gets whatever its memory held."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        if "lora" not in name:
            return sums[name]
        is_written = sums[name].flatten(2).any(2)[:, :, None, None]
        return torch.where(is_written, sums[name], torch.empty_like(sums[name]))


@planted("state", "", "unused gradient", "adapter path missing")
class DisabledSlotTrains(Trainer):
    """The backward pass does not look at which slots are enabled."""

    def backward(self, p: Problem, kept: list[Saved], grad_output: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
        every = replace(p, slot_enabled=torch.ones_like(p.slot_enabled))
        found = super().backward(p, kept, grad_output, names)
        others = super().backward(every, self.forward(every)[1], grad_output, names)
        return {name: others[name] if "lora" in name else found[name] for name in names}


@planted("state", "", "stale state")
class SavedInAWorkspace(Trainer):
    """The activation is saved in a buffer that the next forward pass uses too."""

    def __init__(self, p: Problem) -> None:
        super().__init__(p)
        self.workspace: dict[tuple[int, int], Tensor] = {}

    def expert(self, p: Problem, group: Group) -> Saved:
        saved = super().expert(p, group)
        hidden = saved.inputs["down"]
        if (earlier := self.workspace.get(group[:2])) is not None:
            rows = min(len(earlier), len(hidden))
            earlier[:rows] = hidden[:rows]
        self.workspace[group[:2]] = hidden
        return saved


@planted("state", "", "stale state", "scaled gradient", "unused gradient")
class SumsNeverCleared(Trainer):
    """The buffer for B's gradient is zeroed only when it is made."""

    def __init__(self, p: Problem) -> None:
        super().__init__(p)
        self.buffers: Sums = {}

    def new_sum(self, name: str, like: Tensor) -> Tensor:
        zeros = super().new_sum(name, like)
        return self.buffers.setdefault(name, zeros) if "lora_b" in name else zeros


@planted("state", "", "input changed")
class IncomingOverwritten(Trainer):
    """The gradient of x is written over the incoming one, which the residual stream still needs."""

    def backward(self, p: Problem, kept: list[Saved], grad_output: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
        found = super().backward(p, kept, grad_output, names)
        return found | {"x": grad_output.copy_(found["x"])}


@planted("small", "", "scaled gradient")
class AGradientTooLarge(Trainer):
    """The gradient of each A is 2% too large."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        return sums[name] * (1.02 if "lora_a" in name else 1)


@planted("small", "", "scaled gradient")
class RouterGradientTooLarge(Trainer):
    """The gradient of the routing weights is 2% too large."""

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        return sums[name] * (1.02 if name == "topk_weights" else 1)


@planted("small", "")
class ShrinkGradientInFp8(Trainer):
    """The gradient that comes back through B is kept in FP8."""

    def through_b(self, name: str, d_out: Tensor, b: Tensor) -> Tensor:
        exact = d_out @ b
        scale = 2.0 ** math.frexp(float(exact.abs().max()) / 448)[1]
        return (exact / scale).to(FP8).float() * scale


@planted("small", "")
class UndeclaredAtomics(Atomics):
    """It adds to the adapters' gradients in 16 bits, and does not say so."""

    precision = Trainer.precision


@planted("state", "", "not accumulated")
class GradientInAWorkspace(Trainer):
    """B's gradient is a view of a buffer that the next backward pass fills again, and autograd keeps that view."""

    def __init__(self, p: Problem) -> None:
        super().__init__(p)
        self.buffers: Sums = {}

    def backward(self, p: Problem, kept: list[Saved], grad_output: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
        found = super().backward(p, kept, grad_output, names)
        for name in (name for name in names if "lora_b" in name):
            found[name] = self.buffers.setdefault(name, torch.empty_like(found[name])).copy_(found[name])[:]
        return found
