"""On CPU tensors an autotuner times nothing, and so takes the first of its configs that survives pruning."""

from collections.abc import Callable
from typing import Any

from triton.runtime.autotuner import Autotuner

from moecheck.interpreter.dispatch import is_for_the_cpu
from moecheck.interpreter.patching import wrap

_A_TIE = [0.0, 0.0, 0.0]  # the quantiles of every config's time


def install() -> None:
    wrap(Autotuner, "run", _run)
    wrap(Autotuner, "_bench", _bench)


def _run(original: Callable[..., Any], tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    """The choice is kept apart from those made for a GPU, in memory and on disk: their keys name no device."""
    if not is_for_the_cpu(args, kwargs):
        return original(tuner, *args, **kwargs)
    for_the_gpu = tuner.cache, tuner.cache_results
    tuner.cache, tuner.cache_results = vars(tuner).setdefault("_moecheck_cache", {}), False
    try:
        return original(tuner, *args, **kwargs)
    finally:
        tuner.cache, tuner.cache_results = for_the_gpu


def _bench(original: Callable[..., Any], tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    return _A_TIE if is_for_the_cpu(args, kwargs) else original(tuner, *args, **kwargs)
