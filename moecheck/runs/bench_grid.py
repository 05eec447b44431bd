"""The layers that `moecheck bench` times, and the peers that it times them against."""

import importlib.util
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.inputs.presets import require_preset
from moecheck.runs.planning import plan
from moecheck.runs.speeds import Cell


class Adapters(NamedTuple):
    slots: int
    rank: int | None = None
    on_every_token: bool = False  # the first slot; else they are mixed with base tokens


@dataclass(frozen=True)
class Row:
    """A preset, with other values for some fields of its case."""

    model: str
    changes: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join([self.model, *(f"I={v}" if name == "intermediate" else v for name, v in self.changes.items())])

    @property
    def weight_format(self) -> str:
        return self.changes.get("weight_format", require_preset(self.model).weight_format)

    def case(self, tokens: int, adapters: Adapters, backward: bool = False) -> Case:
        """gpt-oss keeps gate and up in one matrix, as PEFT does for any model, so such adapters have one A for both."""
        fused = require_preset(self.model).activation == "swiglu_oai" or backward
        fields = self.changes | {"assignment": "single" if adapters.on_every_token else "mixed"}
        if backward:
            fields |= {"backward": True, "weight_format": self.changes.get("weight_format", "plain")}
        elif rule := _SERVED_WITH.get(self.weight_format):
            fields["input_quantization"] = rule
        case = plan(Pins((tokens,), adapters.slots, adapters.rank, fields=fields), "cuda", self.model).cases[0]
        # Quantizers give gate and up one global scale, since vLLM takes no more.
        return replace(case, shared_a=fused and adapters.slots > 0, equal_global_scales=case.storage.has_global_scales)


_SERVED_WITH = {"fp8-block": "fp8-group", "fp8-channel": "fp8-token"}
_QWEN = "qwen3-30b-a3b"
ROWS = (
    *map(Row, ("gpt-oss-20b", "gpt-oss-120b", _QWEN, "mixtral-8x7b")),
    Row(_QWEN, {"routing": "skewed"}),
    Row("deepseek-v3", {"intermediate": 256}),  # one of eight tensor-parallel ranks
    *(Row(_QWEN, {"weight_format": name}) for name in ("fp8-block", "int4", "nvfp4")),
)
_ADAPTERS = (Adapters(0), *(Adapters(slots, rank, slots == 1) for slots in (1, 6) for rank in (16, 64)))
# Rows, adapters and batch sizes.
GRIDS: dict[str, tuple[tuple[Row, ...], tuple[Adapters, ...], tuple[int, ...]]] = {
    "full": (ROWS, _ADAPTERS, (1, 4, 16, 128, 1024, 8192)),
    "quick": ((ROWS[0], Row(_QWEN), *ROWS[-3:]), (Adapters(0), Adapters(6, 16)), (1, 16, 1024)),
    "backward": (
        tuple(Row(name, {"weight_format": "plain"}) for name in ("gpt-oss-20b", _QWEN)),
        _ADAPTERS[1:3],
        (1024, 4096, 16384),
    ),
}

# Each with the package that it needs.
TRAINERS = {"optimized-peft": "peft", "transformers-grouped": "peft", "axolotl": "axolotl", "liger": "liger_kernel"}
PEERS = {
    **{f"vllm-{name}": "vllm" for name in ("marlin", "humming", "unfused", "fused", "triton", "triton-dual")},
    **{f"sglang-{name}": "sglang" for name in ("experts", "lora", "lora-virtual", "lora-runner")},
}


class Contenders(NamedTuple):
    targets: dict[str, Any]
    left_out: dict[str, str]  # with the reason

    def without_time(self, cells: Sequence[Cell]) -> dict[str, str]:
        """Those left out, and each target after the first that takes no cell or got no time in one that it takes."""
        found = dict(self.left_out)
        for name, target in list(self.targets.items())[1:]:
            taken = [cell.entries[name] for cell in cells if not target.supports.refusal(cell.case)]
            if missed := [entry for entry in taken if not entry.microseconds]:
                found[name] = (
                    f"{missed[0].status} in {len(missed)} of the {len(taken)} cells that it takes: {missed[0].reason}"
                )
            elif not taken:
                in_its_formats = (cell for cell in cells if cell.case.weight_format in target.supports.weight_formats)
                found[name] = next(in_its_formats, cells[0]).entries[name].reason
        return found


def contenders(named: Iterable[str], peers: dict[str, str], served_formats: Collection[str] = ()) -> Contenders:
    """Those `named` must load. A peer is left out if it does not. Each is also timed with each of its tactics.

    For `served_formats`, each class that vLLM can be told to use is a peer too.
    """
    from moecheck.core.target import with_tactic
    from moecheck.harness.loading import load_target
    from moecheck.runs.back_ends import from_registry

    targets = {name: load_target(name) for name in named}
    wanted = {name: name for name, package in peers.items() if importlib.util.find_spec(package)}
    left_out = {name: f"{package} is not installed" for name, package in peers.items() if name not in wanted}
    if "sglang-experts" in wanted:
        left_out["SGLang's CuTe DSL, DeepGEMM, FlashInfer, Humming and Marlin"] = "only its Triton paths are targets"
    if "vllm-triton" in wanted and not served_formats:
        left_out["vLLM's other classes"] = "only its targets with names were asked for"
    for each in from_registry(served_formats) if served_formats and importlib.util.find_spec("vllm") else ():
        if each.target:
            wanted[each.name] = each.target
        else:
            left_out[f"--moe-backend {each.name}"] = each.refusal
    for name in (name for name in wanted if name not in targets):
        try:
            targets[name] = load_target(wanted[name])
        except InputError as error:
            left_out[name] = str(error)
    for name, target in list(targets.items()):
        targets |= {f"{name} ({tactic})": with_tactic(target, tactic) for tactic in getattr(target, "tactics", ())}
    if stages := [name for name, each in targets.items() if each.supports.stage != "layer"]:
        raise InputError(f"bench times whole layers, and {stages[0]} is one stage")
    return Contenders(targets, left_out)
