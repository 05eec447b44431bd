"""The back ends that `moecheck survey` judges."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection

from moecheck.harness.loading import registered_targets
from moecheck.runs.surveying import BackEnd

_NO_SUCH_PAIR = "is not supported for"  # as vLLM says of a back end that has no class for a kind of checkpoint


def _named(engine: str) -> list[BackEnd]:
    return [BackEnd(name, name) for name in registered_targets() if name.startswith(f"{engine}-")]


def _of_sglang() -> list[BackEnd]:
    from moecheck.targets.sglang import library

    library.folder()
    return _named("sglang")


def _of_vllm() -> list[BackEnd]:
    """The named targets reach more than a served layer does: other ranks, biases, and single kernels."""
    import torch

    from moecheck.targets.vllm import library

    library.folder()
    if not torch.cuda.is_available():
        return [*_named("vllm"), BackEnd("--moe-backend", "", "the back ends that vLLM lists need a GPU")]
    return [*_named("vllm"), *from_registry()]


def from_registry(weight_formats: Collection[str] | None = None) -> list[BackEnd]:
    """Each class once for each kind of checkpoint, and then the back ends that vLLM will not build here."""
    from moecheck.targets.vllm import registry

    picked_by: dict[tuple[str, str], list[str]] = defaultdict(list)
    refused: dict[str, dict[str, str]] = defaultdict(dict)
    schemes = [
        name for name, each in registry.SCHEMES.items() if not weight_formats or each.weight_format in weight_formats
    ]
    for scheme, back_end in itertools.product(schemes, registry.back_ends()):
        try:
            picked_by[scheme, registry.target(scheme, back_end).notes[0]].append(back_end)
        except Exception as error:  # a back end's library may be missing in any way
            if _NO_SUCH_PAIR not in str(error):
                refused[back_end][scheme] = " ".join(str(error).split())[:200]
    reasons = {name: f"{', '.join(each)}: {next(iter(each.values()))}" for name, each in refused.items()}
    found = (
        BackEnd(f"{scheme}-{kind}", f"vllm/{scheme}/{_namesake(kind, names)}")
        for (scheme, kind), names in picked_by.items()
    )
    return [*found, *(BackEnd(name, "", reason) for name, reason in reasons.items())]


def _namesake(kind: str, back_ends: list[str]) -> str:
    """Some kinds of checkpoint get one class whatever `--moe-backend` says."""
    return next((name for name in back_ends if name.replace("_", "") in kind.lower()), back_ends[0])


ENGINES: dict[str, Callable[[], list[BackEnd]]] = {"vllm": _of_vllm, "sglang": _of_sglang}
