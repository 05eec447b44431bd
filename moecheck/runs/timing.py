"""The least time that the hardware could take."""

from dataclasses import dataclass

import torch

from moecheck import reference
from moecheck.core.problem import Problem
from moecheck.system.stopwatch import time_call


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, dtype: torch.dtype) -> "Ceilings":
        """From a large copy and a large matmul on the current GPU."""
        source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
        copy = torch.empty_like(source)
        matrix = torch.randn(8192, 8192, dtype=dtype, device="cuda")
        copying, multiplying = (time_call(lambda: copy.copy_(source), 5), time_call(lambda: matrix @ matrix.T, 5))
        return cls(2 * len(source) / copying.median * 1e6, 2 * 8192**3 / multiplying.median * 1e6)

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e12:.2f} TB/s and {self.flops / 1e12:.0f} TFLOP/s"

    def floor(self, p: Problem) -> float:
        """Microseconds: the larger of touching each needed byte once and doing the arithmetic.

        Inputs in 8 bits are multiplied at twice the rate.
        """
        touched, operations, rule = 2 * p.x.nbytes, 0, p.up.input_quantization
        ids, slots = reference.local_ids(p.topk_ids, p.expert_map), reference.token_slots(p.token_slot, p.slot_enabled)
        experts, adapters = ids[ids >= 0], (slots[:, None] * p.local_experts + ids)[(ids >= 0) & (slots[:, None] >= 0)]
        for name, q in p.projections.items():
            _, N, K = q.shape
            stored = sum(tensor[:1].nbytes for tensor in (q.weight, q.scales, q.bias) if tensor is not None)
            factors = q.rank * (N + K * (name != "up" or not (p.shared_a and p.gate)))
            touched += len(experts.unique()) * stored + len(adapters.unique()) * factors * p.x.element_size()
            operations += 2 * (len(experts) * N * K + len(adapters) * factors)
        has_8_bits = p.fp8_activations or (rule is not None and rule.codes != "fp4")
        return 1e6 * max(touched / self.bytes_per_second, operations / (self.flops * (2 if has_8_bits else 1)))
