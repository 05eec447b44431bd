"""The back ends that `moecheck survey` judges."""

from collections.abc import Callable

from moecheck.harness.loading import registered_targets
from moecheck.runs.surveying import BackEnd


def _named(engine: str) -> list[BackEnd]:
    return [BackEnd(name, name) for name in registered_targets() if name.startswith(f"{engine}-")]


def _of_sglang() -> list[BackEnd]:
    from moecheck.targets.sglang import library

    library.folder()
    return _named("sglang")


def _of_vllm() -> list[BackEnd]:
    from moecheck.targets.vllm import library

    library.folder()
    return _named("vllm")


ENGINES: dict[str, Callable[[], list[BackEnd]]] = {"vllm": _of_vllm, "sglang": _of_sglang}
