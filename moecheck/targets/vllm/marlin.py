"""vLLM's Marlin experts, for MXFP4."""

from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.targets.vllm.experts import vllm_target
from moecheck.targets.vllm.library import MOE, find

TARGET = vllm_target(
    find("MarlinExperts", f"{MOE}.experts.marlin_moe", f"{MOE}.fused_marlin_moe"),
    "marlin",
    Precision(set(USUAL_PLACES) - {"partial_sum"}),
)
