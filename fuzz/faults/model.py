"""A low-precision model of a kernel, in small steps that a fault can override. It shares no code with the oracle.

It gathers a weight for each pair, so it suits small problems only.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.case import INDEX_LAYOUTS, Case
from moecheck.core.dtypes import FP8
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.formats.fp8 import FP8_BLOCK, FP8_MAX
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Problem, Projection
from moecheck.core.target import Supports


@dataclass(frozen=True)
class Batch:
    """For each of the T·k pairs."""

    token: Tensor
    expert: Tensor  # local, or −1
    slot: Tensor  # enabled, or −1
    weight: Tensor


class Model:
    """An unfused kernel such as vLLM's: float32 within a launch, the dtype of `x` between launches."""

    supports = Supports(weight_formats=tuple(WEIGHT_FORMATS), fp8_activations=True, indices=INDEX_LAYOUTS)
    rounds = frozenset({"bias", "product", "shrink", "expand", "gate_up", "hidden", "down", "weighted"})
    twin: type

    def __init__(self, p: Problem) -> None:
        self.p = p
        self.weights = {name: self.decode(q) for name, q in p.projections.items()}
        self.set_adapters(p)

    @staticmethod
    def memory(case: Case) -> int:
        """Three decoded weights, and one gathered for each pair."""
        T, H, I = max((case.tokens, *case.calls)), case.hidden, case.intermediate // case.tp
        gathered = max(case.top_k * max(H * I, 2 * max(H, I) * case.rank), H * case.shared_intermediate // case.tp)
        return 4 * ((3 + case.gated) * len(case.owned_experts) * H * I + T * gathered)

    def set_adapters(self, p: Problem) -> None:
        self.adapters = {
            name: (q.lora_a, q.lora_b)
            for name, q in p.projections.items()
            if q.lora_a is not None and q.lora_b is not None
        }

    def __call__(self, p: Problem) -> Tensor:
        self.p = p
        if not p.local_experts or not p.tokens:
            return torch.zeros_like(p.x)
        batch = self.align(p)
        weighted = self.weigh(self.stages(batch)["down"], batch)
        return self.cast(self.combine(torch.where(batch.expert[:, None] >= 0, weighted, 0), batch))

    def intermediates(self, p: Problem) -> dict[str, Tensor]:
        return {name: value.unflatten(0, p.topk_ids.shape) for name, value in self.stages(self.align(p)).items()}

    def stages(self, batch: Batch) -> dict[str, Tensor]:
        x = self.p.x[batch.token].float()
        gate, up = self.project("gate", x, batch), self.project("up", x, batch)
        hidden = self.round("hidden", self.activate(gate, up))
        return {"gate": gate, "up": up, "hidden": hidden, "down": self.project("down", hidden, batch)}

    def decode(self, q: Projection) -> Tensor:
        dense = q.dense(slice(None))
        return self.round("decoded", dense) if q.storage.is_decoded_first else dense

    def align(self, p: Problem) -> Batch:
        token = torch.arange(p.tokens, device=p.x.device).repeat_interleave(p.top_k)
        ids = p.topk_ids.flatten().long()
        expert = ids if p.expert_map is None else p.expert_map[ids].long()
        return Batch(token, expert, self.slots(p)[token], p.topk_weights.flatten())

    def slots(self, p: Problem) -> Tensor:
        enabled = torch.cat([p.slot_enabled, p.slot_enabled.new_zeros(1)])
        return torch.where(enabled[p.token_slot], p.token_slot, -1).long()

    def project(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        out = self.base(name, v, batch)
        if name in self.adapters:
            out = out + torch.where(batch.slot[:, None] >= 0, self.adapter(name, v, batch), 0)
        return self.round("down" if name == "down" else "gate_up", out)

    def base(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        q = self.p.projections[name]
        product = self.matmul(self.operand(name, v, batch), self.weights[name][batch.expert])
        return (
            self.round("product", product) if q.bias is None else self.round("bias", product + self.bias(name, batch))
        )

    def operand(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        q = self.p.projections[name]
        if (rule := self.rule(name)) is None:
            return self.quantize(v, q) if self.p.fp8_activations else v
        scales = self.input_scales(rule, self.counted(name, v, batch))
        return self.round("decoded", self.encode(rule, v, scales) * scales)

    def rule(self, name: str) -> InputQuantization | None:
        return self.p.projections[name].input_quantization

    def counted(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        """`v`, with zeros in the rows that have no say in a scale."""
        if name == "down":
            v = v.masked_fill(batch.expert[:, None] < 0, 0)
        return v if self.p.padding is None else v.masked_fill(self.p.padding[batch.token, None], 0)

    def input_scales(self, rule: InputQuantization, v: Tensor) -> Tensor:
        return rule.scales(rule.amax(v))

    def encode(self, rule: InputQuantization, v: Tensor, scales: Tensor) -> Tensor:
        return rule.encode(v, scales)

    def quantize(self, v: Tensor, q: Projection) -> Tensor:
        groups = v.split(FP8_BLOCK if q.scales is not None and q.scales.shape[2] > 1 else v.shape[1], 1)
        scales = [(group.abs().amax(1, keepdim=True) / FP8_MAX).clamp(min=1e-30) for group in groups]
        return torch.cat([(group / s).to(FP8).float() * s for group, s in zip(groups, scales, strict=True)], 1)

    def bias(self, name: str, batch: Batch) -> Tensor:
        bias = self.p.projections[name].bias
        assert bias is not None
        return bias[batch.expert].float()

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        a, b = self.adapters[name]
        return a[batch.slot, batch.expert].float(), b[batch.slot, batch.expert].float()

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        a, b = self.factors(name, batch)
        return self.round("expand", self.matmul(self.round("shrink", self.shrink(v, a)), b))

    def shrink(self, v: Tensor, a: Tensor) -> Tensor:
        return self.matmul(v, a)

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        """[P, K] and [P, N, K] to [P, N]."""
        return (v[:, None] @ w.mT)[:, 0]

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        def step(value: Tensor) -> Tensor:
            return self.round("activation", value)

        f = self.p.activation
        if f.curve == "relu2":
            return step(gate.relu().square()) * up
        if f.curve == "gelu":
            return step(0.5 * gate * step(1 + step(torch.erf(step(gate * 0.5**0.5))))) * up
        if f.curve == "silu":
            return step(gate * step(self.sigmoid(gate))) * up
        if f.curve == "swiglu_oai":
            gate, up = gate.clamp(max=f.limit), up.clamp(-f.limit, f.limit)
            return step(gate * step(self.sigmoid(step(f.alpha * gate)))) * step(up + f.beta)
        if f.curve == "swiglu_clamped":
            gate = gate.clamp(max=f.limit)
            return step(gate * step(self.sigmoid(gate))) * up.clamp(-f.limit, f.limit)
        if f.curve == "swiglu_step":
            return step(gate * step(self.sigmoid(gate))).clamp(max=f.limit) * up.clamp(-f.limit, f.limit)
        if f.curve == "situ":
            gate_cap, up_cap = f.gate_cap, f.up_cap
            up = step(up_cap * step(step(up / up_cap).tanh())) if up_cap else up
            return step(step(gate_cap * step(step(gate / gate_cap).tanh())) * step(self.sigmoid(gate))) * up
        return f.gating(gate, up)  # any other in one step

    def sigmoid(self, argument: Tensor) -> Tensor:
        return 1 / (1 + torch.exp(-argument))

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return self.round("weighted", out * self.round("routing_weight", batch.weight)[:, None])

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        return weighted.unflatten(0, self.p.topk_ids.shape).sum(1)

    def round(self, place: str, value: Tensor) -> Tensor:
        return self.cast(value).float() if place in self.rounds else value

    def cast(self, value: Tensor) -> Tensor:
        return value.to(self.p.x.dtype)


Model.twin = Model
