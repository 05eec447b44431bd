"""Faults that need a quantized format, quantized inputs, a clamp, padding or a repeated expert."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Problem
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.full_model import Full
from moecheck.fuzz.faults.model import Batch

_BLOCK = 16


@planted("alignment", "45539", "routing weight", "wrong expert")
class Int4ReadsPastSortedIds(Full):
    """With INT4 weights, a last block that is not full reads past the sorted ids, and so adds the first pair again."""

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        total = super().combine(weighted, batch)
        if self.p.up.format == "int4" and self.p.tokens > _BLOCK and self.p.tokens % _BLOCK:
            total[0] += weighted[0]
        return total


@planted("precision", "SGLang 9918", "not finite", "lower precision")
class Int4ResultInFloat16(Full):
    """The INT4 matmul returns float16 whatever the model's dtype, and so overflows in bfloat16."""

    def base(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        out = super().base(name, v, batch)
        return out.half().float() if self.p.up.format == "int4" and self.p.x.dtype == torch.bfloat16 else out


@planted("quantized inputs", "40047", "not finite", "NaN spreads")
class PaddingReachesScales(Full):
    """NVFP4 scales are worked out for two rows at a time, and NaN in a padding row gets into its neighbour's."""

    def counted(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        rule = self.rule(name)
        if rule is None or rule.scaling != "e4m3" or self.p.padding is None:
            return super().counted(name, v, batch)
        return v + 0 * torch.where(self.p.padding[batch.token, None], v, 0).roll(-1, 0)


@planted("quantized inputs", "SGLang 16622")
class ScalesNotPowersOfTwo(Full):
    """The quantizer writes float scales for a matmul that reads only their exponents."""

    def encode(self, rule: InputQuantization, v: Tensor, scales: Tensor) -> Tensor:
        return super().encode(rule, v, self._written if self._is_ue8m0(rule) else scales)

    def input_scales(self, rule: InputQuantization, v: Tensor) -> Tensor:
        if not self._is_ue8m0(rule):
            return super().input_scales(rule, v)
        self._written = super().input_scales(replace(rule, scaling="float"), v)
        return self._written.log2().floor().exp2()

    @staticmethod
    def _is_ue8m0(rule: InputQuantization) -> bool:
        return rule.name == "fp8-group-ue8m0"


@planted("quantized inputs", "", "input quantization")
class Ue8m0Ignored(Full):
    """Scales stay floats where they should be rounded up to powers of two."""

    def rule(self, name: str) -> InputQuantization | None:
        rule = super().rule(name)
        return replace(rule, scaling="float") if rule and rule.name == "fp8-group-ue8m0" else rule


@planted("quantized inputs", "FlashInfer 3792", "expert missing")
class OnlyFirstGroupComputed(Full):
    """With one scale for all inputs, the grouped matmul runs for its first expert alone."""

    def base(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        out, rule = super().base(name, v, batch), self.rule(name)
        return out * (batch.expert[:, None] == 0) if rule and rule.scaling in ("tensor", "static") else out


@planted("quantized inputs", "", "input quantization")
class HiddenTakesScaleOfX(Full):
    """Down's input is quantized with the static scale of x."""

    def rule(self, name: str) -> InputQuantization | None:
        return super().rule("up")


@planted("activation", "TensorRT-LLM 13767", "activation")
class ClampDroppedWithNvfp4(Full):
    """The path for NVFP4 weights is not given the limit of a clamped SiLU."""

    def __call__(self, p: Problem) -> Tensor:
        is_dropped = p.up.format == "nvfp4" and p.activation.name == "swiglu_clamped"
        return super().__call__(replace(p, activation=replace(p.activation, limit=math.inf)) if is_dropped else p)


@planted("activation", "", "activation")
class ParametersCompiledIn(Full):
    """The activation has its default alpha, limit and the like, whatever the model's are."""

    def __call__(self, p: Problem) -> Tensor:
        return super().__call__(replace(p, activation=p.activation.name))  # type: ignore[arg-type]


@planted("weights", "", "weight decoding")
class UpTakesGlobalScaleOfGate(Full):
    """Gate's NVFP4 global scale serves up too."""

    def __init__(self, p: Problem) -> None:
        super().__init__(replace(p, up=replace(p.up, global_scales=(p.gate or p.up).global_scales)))


@planted("alignment", "FlashInfer 3011", "expert missing", "routing weight")
class RepeatedExpertKeptOnce(Full):
    """The sort keeps one pair for each token and expert."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        is_repeat = (p.topk_ids[:, :, None] == p.topk_ids[:, None]).tril(-1).any(2).flatten()
        return replace(batch, expert=batch.expert.masked_fill(is_repeat, -1))
