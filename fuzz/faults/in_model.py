"""Faults planted in the model of a kernel."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.problem import Problem, Projection
from moecheck.core.target import Supports
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.correct import Atomics
from moecheck.fuzz.faults.model import Batch, Model
from moecheck.optimized import TARGET, MoELayer


@planted("slots", "42008", "stale state")
class StaleTokenMap(Model):
    """The token map of the previous call is used."""

    previous: Tensor | None = None

    def slots(self, p: Problem) -> Tensor:
        now = super().slots(p)
        used, self.previous = now if self.previous is None else self.previous, now
        return torch.cat([used, now[len(used) :]])[: len(now)]


@planted("slots", "SGLang 29468", "stale state")
class StaleDownAdapter(Model):
    """Replacing the adapters leaves the down projection's as they were."""

    def set_adapters(self, p: Problem) -> None:
        before = getattr(self, "adapters", {})
        super().set_adapters(p)
        self.adapters |= {name: factors for name, factors in before.items() if name == "down"}


@planted("slots", "SGLang 29468", "stale state", needs="cuda")
class GraphKeepsOldAdapters:
    """New adapters go into new buffers, so a captured graph still reads the old."""

    supports, rounds, twin = Supports(cuda_graphs=True), TARGET.precision.rounds, MoELayer

    def __init__(self, p: Problem) -> None:
        self.layers = [MoELayer(p)]

    def set_adapters(self, p: Problem) -> None:
        self.layers.append(MoELayer(p))

    def __call__(self, p: Problem) -> Tensor:
        return self.layers[-1](p)


@planted("slots", "", "wrong adapter")
class DisabledSlotApplied(Model):
    """The flag that disables a slot is ignored."""

    def slots(self, p: Problem) -> Tensor:
        return p.token_slot.long()


@planted("slots", "", "wrong adapter")
class BaseTokensGetLastSlot(Model):
    """Slot −1 wraps around to the last adapter."""

    def slots(self, p: Problem) -> Tensor:
        return torch.where(p.token_slot < 0, p.slots - 1, super().slots(p))


@planted("row order", "30585", "rows permuted")
class AdapterRowsUnsorted(Model):
    """The adapter's rows, sorted by token, are added to the base rows, sorted by expert."""

    def project(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        if name == "down" or name not in self.adapters:
            return super().project(name, v, batch)
        term = torch.where(batch.slot[:, None] >= 0, self.adapter(name, v, batch), 0)
        return self.round("gate_up", self.base(name, v, batch).index_add(0, batch.expert.argsort(stable=True), term))


@planted("row order", "32882", "inputs missing")
class SplitKOverwrites(Model):
    """The shrink is split in two along K, and the second part overwrites the first."""

    def shrink(self, v: Tensor, a: Tensor) -> Tensor:
        half = v.shape[1] // 128 * 64
        return super().shrink(v[:, half:], a[:, :, half:])


@planted("row order", "", "rows permuted")
class OutputLeftSortedBySlot(Model):
    """Tokens are sorted by slot and never put back."""

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        return super().combine(weighted, batch)[self.p.token_slot.argsort(stable=True)]


@planted("row order", "", "routing weight")
class WeightsInSortedOrder(Model):
    """Routing weights are read at a pair's sorted position."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return super().weigh(out, replace(batch, weight=batch.weight[batch.expert.argsort(stable=True).argsort()]))


@planted("arithmetic", "31676", "bias scaled", "bias missing")
class BiasBeforeDequantization(Model):
    """The bias is added before the FP8 scale is applied."""

    def bias(self, name: str, batch: Batch) -> Tensor:
        q, bias = self.p.projections[name], super().bias(name, batch)
        by_row = q.scales is not None and q.format == "fp8" and q.scales.shape[1:] in ((1, 1), (bias.shape[1], 1))
        return bias * q.scales[batch.expert, :, 0] if by_row and q.scales is not None else bias


@planted("arithmetic", "38686", "lower precision")
class AdapterThroughBfloat16(Model):
    """The adapter's float16 operands pass through bfloat16."""

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        if self.p.x.dtype != torch.float16:
            return super().adapter(name, v, batch)
        v, a, b = (operand.bfloat16().float() for operand in (v, *self.factors(name, batch)))
        return self.round("expand", self.matmul(self.matmul(v, a).bfloat16().float(), b))


@planted("arithmetic", "42855", "activation")
class ClampDropped(Model):
    """The activation does not clamp."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return (
            replace(self.p.activation, limit=math.inf)(gate, up)
            if self.p.activation.name == "swiglu_oai"
            else super().activate(gate, up)
        )


@planted("arithmetic", "", "activation")
class GeluByTanh(Model):
    """GELU is replaced by its tanh approximation."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.p.activation.name != "gelu":
            return super().activate(gate, up)
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


@planted("arithmetic", "SGLang 39626", "weight decoding")
class OneScaleForTwoBlocks(Model):
    """One scale serves a K tile that spans two blocks, in MXFP4 or FP8."""

    def decode(self, q: Projection) -> Tensor:
        if q.scales is not None:
            q = replace(q, scales=q.scales[:, :, ::2].repeat_interleave(2, 2)[:, :, : q.scales.shape[2]])
        return super().decode(q)


@planted("arithmetic", "50278", "not repeatable")
class AtomicsVary(Atomics):
    """Promises equal bits, but the order of its 16-bit additions changes from call to call."""

    calls, twin = 0, Atomics

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        self.calls += 1
        return super().combine(weighted, replace(batch, expert=batch.expert * (-1) ** self.calls))


@planted("arithmetic", "", "gate and up swapped")
class GateAndUpSwapped(Model):
    """Gate and up change places."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return super().activate(up, gate)


@planted("arithmetic", "", "lower precision")
class HalfAccumulator(Model):
    """The accumulator has the dtype of `x`, and is rounded after every 16 products."""

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        if self.p.x.dtype == torch.float32:
            return super().matmul(v, w)
        total = w.new_zeros(w.shape[:2])
        for rows, tile in zip(v.split(16, 1), w.split(16, 2), strict=True):
            total = self.cast(total + super().matmul(rows, tile)).float()
        return total


@planted("arithmetic", "", "lower precision")
class TruncatingCast(Model):
    """The output is cut to 16 bits, not rounded."""

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        dropped = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}[self.p.x.dtype]
        return (super().combine(weighted, batch).view(torch.int32) & -(1 << dropped)).view(torch.float32)


@planted("arithmetic", "", "input changed")
class InputOverwritten(Model):
    """The output is written over `x`."""

    def __call__(self, p: Problem) -> Tensor:
        return p.x.copy_(super().__call__(p))


@planted("arithmetic", "", "routing weight")
class RoutingWeightTwice(Model):
    """The routing weight is applied in the down matmul and again in the sum."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return super().weigh(super().weigh(out, batch), batch)


@planted("arithmetic", "", "routing weight")
class BiasOutsideRoutingWeight(Model):
    """The down bias is added after the routing weight."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        if self.p.down.bias is None:
            return super().weigh(out, batch)
        return super().weigh(out, batch) + (1 - batch.weight[:, None]) * self.bias("down", batch)


@planted("adapter", "", "adapter scaled")
class AdapterOnePercentLarge(Model):
    """Every adapter's term is 1% too large."""

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        a, b = super().factors(name, batch)
        return a, 1.01 * b


@planted("adapter", "", "down adapter missing")
class DownAdapterDropped(Model):
    """The down projection gets no adapter."""

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        return super().adapter(name, v, batch) * (name != "down")


@planted("adapter", "", "up adapter scaled")
class UpAdapterTwice(Model):
    """The up projection's adapter is added twice."""

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        return super().adapter(name, v, batch) * (2 if name == "up" else 1)


@planted("adapter", "", "routing weight")
class AdapterOutsideRoutingWeight(Model):
    """The down adapter's term is added after the routing weight."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        if "down" not in self.adapters:
            return super().weigh(out, batch)
        term = torch.where(batch.slot[:, None] >= 0, self.adapter("down", self.stages(batch)["hidden"], batch), 0)
        return super().weigh(out, batch) + (1 - batch.weight[:, None]) * term


@planted("adapter", "", "wrong adapter")
class UpUsesGatesA(Model):
    """Gate and up are taken to share one A."""

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().factors("gate" if name == "up" else name, batch)[0], super().factors(name, batch)[1]


@planted("expert parallel", "46408", "wrong expert", "routing weight")
class RemoteExpertWraps(Model):
    """A remote expert's −1 wraps around to the last local one."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        return replace(batch, expert=batch.expert % p.local_experts)


@planted("expert parallel", "SGLang 23178", "wrong adapter", "wrong expert")
class AdapterOfGlobalExpert(Model):
    """Adapters are looked up by the global expert id, wrapped into range."""

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().factors(name, replace(batch, expert=self.p.topk_ids.flatten() % self.p.local_experts))


@planted("expert parallel", "FlashInfer 3547", "expert missing")
class ZeroAtExpertOffset(Model):
    """Nothing is computed on a rank whose experts do not start at 0."""

    def __call__(self, p: Problem) -> Tensor:
        return super().__call__(p) * bool(p.expert_map is None or p.expert_map[0] == 0)


@planted("align", "30026", "crash")
class SharedMemoryRunsOut(Model):
    """The alignment's counters need E² words of shared memory."""

    def align(self, p: Problem) -> Batch:
        if 4 * p.experts**2 > 227 * 1024:
            raise RuntimeError("shared memory usage exceeds the device's limit")
        return super().align(p)


@planted("align", "50907", "expert missing")
class FillRacesScatter(Model):
    """With many blocks, the fill with sentinels lands late and wipes one pair of the last."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        last = batch.expert.argsort(stable=True)[-1:]
        return replace(batch, expert=batch.expert.index_fill(0, last, -1)) if len(batch.token) > 64 else batch


@planted("degenerate", "SGLang 38773", "crash")
class NoTokensCrashes(Model):
    """A grid is sized by dividing by the number of tokens."""

    def __call__(self, p: Problem) -> Tensor:
        self.programs = 132 // p.tokens
        return super().__call__(p)


@planted("degenerate", "", "NaN spreads")
class MaskByMultiplying(Model):
    """The top-k sum is a matmul with a matrix of zeros and ones, so one token's NaN reaches all."""

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        return torch.nn.functional.one_hot(batch.token).T.float() @ weighted
