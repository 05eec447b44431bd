"""Faults written after findings came to be grouped by their conditions, to see how that does on new bugs.

Their causes are all the diagnoses that would be true of them. Most have none among those that the oracle can name.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.problem import Problem, Projection
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.full_model import Full
from moecheck.fuzz.faults.model import Batch, Model


@planted("adapter", "", "wrong adapter")
class UpTakesTheBOfGate(Model):
    """Up's adapter is expanded with gate's B."""

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().factors(name, batch)[0], super().factors("gate" if name == "up" else name, batch)[1]


@planted("adapter", "", "wrong adapter", "wrong expert")
class DownAdapterOfNextExpert(Model):
    """Down's adapter is read one expert too far on."""

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().factors(name, replace(batch, expert=(batch.expert + (name == "down")) % self.p.local_experts))


@planted("adapter", "", "ranks missing", "adapter missing")
class OddRankLosesItsLast(Model):
    """Ranks are read two at a time, so the last of an odd number is left out."""

    def shrink(self, v: Tensor, a: Tensor) -> Tensor:
        return super().shrink(v, a) * (torch.arange(a.shape[1], device=v.device) < a.shape[1] // 2 * 2)


@planted("adapter", "", "gate adapter scaled")
class GateAdapterHalved(Model):
    """Gate's adapter is scaled by alpha over the rank of gate and up together."""

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        return super().adapter(name, v, batch) / (2 if name == "gate" else 1)


@planted("adapter", "", "inputs missing", "adapter missing", "gate and up adapter missing", "down adapter missing")
class ShrinkStopsAt128(Model):
    """The shrink has no loop over K, and reads one tile of 128."""

    def shrink(self, v: Tensor, a: Tensor) -> Tensor:
        return super().shrink(v[:, :128], a[:, :, :128])


@planted("slots", "", "wrong adapter")
class SlotsWrapAtFour(Model):
    """A slot is kept in two bits."""

    def slots(self, p: Problem) -> Tensor:
        slots = super().slots(p)
        return torch.where(slots >= 0, slots % 4, -1)


@planted("slots", "", "wrong adapter", "adapter missing")
class OnlyFirstChoiceAdapted(Model):
    """The token map is indexed by token, but filled for each token's first pair alone."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        is_first = torch.arange(len(batch.slot), device=p.x.device) % p.top_k == 0
        return replace(batch, slot=torch.where(is_first, batch.slot, -1))


@planted("arithmetic", "")
class BiasesOfGateAndUpSwapped(Model):
    """The fused bias is taken to have up first."""

    def bias(self, name: str, batch: Batch) -> Tensor:
        return super().bias({"gate": "up", "up": "gate"}.get(name, name), batch)


@planted("arithmetic", "", "activation")
class AlphaRoundedOff(Model):
    """gpt-oss's alpha is 1.7, not 1.702."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        f = self.p.activation
        return replace(f, alpha=1.7)(gate, up) if f.name == "swiglu_oai" else super().activate(gate, up)


@planted("arithmetic", "", "activation")
class GeluBySigmoid(Model):
    """GELU is replaced by x·sigmoid(1.702·x)."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.p.activation.name != "gelu":
            return super().activate(gate, up)
        return gate * torch.sigmoid(1.702 * gate) * up


@planted("arithmetic", "", "weight decoding")
class DownScalesOfTheRowBefore(Model):
    """Down's scales are read one row too early, in any format that has a scale for each row."""

    def decode(self, q: Projection) -> Tensor:
        if q is self.p.down and q.scales is not None and q.scales.shape[1] == q.shape[1]:
            q = replace(q, scales=q.scales.roll(1, 1))
        return super().decode(q)


@planted("arithmetic", "", "weight decoding")
class Mxfp4SixReadAsFive(Model):
    """The table of MXFP4's values has 5 for its largest."""

    def decode(self, q: Projection) -> Tensor:
        if q.format != "mxfp4":
            return super().decode(q)
        lower = torch.where(q.weight & 7 == 7, q.weight - 1, q.weight)
        lower = torch.where(lower & 0x70 == 0x70, lower - 0x10, lower)
        return (super().decode(q) + super().decode(replace(q, weight=lower))) / 2


@planted("arithmetic", "", "lower precision")
class HiddenThroughBfloat16(Model):
    """The buffer between the matmuls is bfloat16, whatever the dtype."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return super().activate(gate, up).bfloat16().float()


@planted("arithmetic", "", "routing weight")
class WeightsOfATokenReversed(Model):
    """A token's routing weights are in ascending order where its experts are in descending."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return super().weigh(out, replace(batch, weight=self.p.topk_weights.flip(1).flatten()))


@planted("bounds", "", "inputs missing")
class DownRereadsItsLastTile(Model):
    """Down's last tile of 32 inputs is moved back to stay in bounds, and its overlap counts twice."""

    def base(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        K = v.shape[1]
        if name == "down" and K > 32 and K % 32:
            v = v.clone()
            v[:, K - 32 : K // 32 * 32] *= 2
        return super().base(name, v, batch)


@planted("align", "", "wrong expert")
class ExpertIdInSevenBits(Model):
    """A block's expert is kept in a signed byte, and masked."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        return replace(batch, expert=torch.where(batch.expert >= 0, batch.expert % 128, -1))


@planted("align", "", "expert missing")
class PairsPast256Dropped(Model):
    """The alignment has one thread for each pair, and 256 threads."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        return replace(
            batch, expert=torch.where(torch.arange(len(batch.expert), device=p.x.device) < 256, batch.expert, -1)
        )


@planted("degenerate", "", "routing weight", "output scaled")
class DecodePathSkipsWeights(Model):
    """The path for a single token does not apply the routing weights."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return out if self.p.tokens == 1 else super().weigh(out, batch)


@planted("variants", "", "routing weight", "shared expert scaled")
class SharedExpertWeighted(Full):
    """The shared expert's output is multiplied by the token's first routing weight."""

    def __call__(self, p: Problem) -> Tensor:
        self.first_weights = p.topk_weights[:, :1]
        return super().__call__(p)

    def shared_expert(self, p: Problem) -> Tensor:
        return super().shared_expert(p) * self.first_weights


@planted("variants", "", "wrong expert")
class NegativeIdTakesFirstExpert(Full):
    """An id of −1 is clamped to 0 to stay in bounds, and its pair is then not masked."""

    def align(self, p: Problem) -> Batch:
        return super().align(replace(p, topk_ids=p.topk_ids.clamp(min=0)))
