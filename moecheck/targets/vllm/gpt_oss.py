"""vLLM's experts on triton_kernels, for MXFP4: unfused with adapters, and fused without."""

from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.targets.vllm.experts import vllm_target
from moecheck.targets.vllm.library import MOE, find, start

start()
_MODULE = f"{MOE}.experts.gpt_oss_triton_kernels_moe"

UNFUSED = vllm_target(
    find("UnfusedOAITritonExperts", _MODULE), "triton_kernels", Precision(set(USUAL_PLACES) - {"partial_sum"})
)
FUSED = vllm_target(
    find("OAITritonExperts", _MODULE), "triton_kernels", Precision({"hidden", "routing_weight", "weighted"})
)
