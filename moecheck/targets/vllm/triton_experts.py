"""vLLM's Triton experts, for 16-bit, float32 and FP8 weights."""

from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.targets.vllm.experts import vllm_target
from moecheck.targets.vllm.library import MOE, find

# The top-k sum is in float32. FP8 products with no block scales stay on the tensor cores for the whole sum.
_PRECISION = Precision(set(USUAL_PLACES) - {"partial_sum"}, tf32=True, fp8_span=2**17)
_EXPERTS = find("TritonExperts", f"{MOE}.experts.triton_moe", f"{MOE}.fused_moe")

TARGET = vllm_target(_EXPERTS, precision=_PRECISION)
DUAL_STREAM = vllm_target(_EXPERTS, precision=_PRECISION, dual_stream=True)
