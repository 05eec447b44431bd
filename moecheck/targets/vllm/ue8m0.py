"""Choosing whether vLLM rounds the scales of FP8 groups up to powers of two.

By itself it does wherever DeepGEMM is usable. A case that names its rule gets that rule on any installation.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from moecheck.core.input_quantization import InputQuantization
from moecheck.targets.vllm.library import MOE, QUANTIZATION, find

_SWITCH = "is_deep_gemm_e8m0_used"
_chosen = threading.local()  # ranks that take turns are threads


@contextlib.contextmanager
def following(rule: InputQuantization | None) -> Iterator[None]:
    if rule is not None and rule.group:
        _install()
        _chosen.answer = rule.has_power_of_two_scales
    try:
        yield
    finally:
        _chosen.answer = None


@functools.cache
def _install() -> None:
    original = find(_SWITCH, f"{QUANTIZATION}.fp8_utils")

    def is_used() -> bool:
        answer = getattr(_chosen, "answer", None)
        return original() if answer is None else answer

    quantize = find("per_token_group_quant_fp8", f"{QUANTIZATION}.fp8_utils")
    for user in (quantize, find("TritonExperts", f"{MOE}.experts.triton_moe").apply):
        user.__globals__[_SWITCH] = is_used
