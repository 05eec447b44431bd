"""One layer's expert adapters, from any of the layouts in which PEFT stores them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.case import MAX_RANK, Case
from moecheck.core.case_parts import AdapterFile
from moecheck.core.errors import InputError
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection
from moecheck.inputs.checkpoint import Checkpoint

_IN_A_LAYER = re.compile(r"(?:base_model\.model\.)?((?:.*\.)?layers\.(\d{1,6})\.(\w+)\.)(.*)")
_OF_EXPERTS = re.compile(r"(?:experts|input_linear|output_linear)\.")
_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.\w+)?\.weight")
_FUSED = re.compile(r"experts(?:\.base_layer)?|(?:in|out)put_linear")
_ONE_EXPERT = re.compile(r"experts\.(\d{1,6})\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
# Settings under which the term is not scale·B·A·x.
_OTHER_FORMULAS = {"use_dora": "DoRA", "use_qalora": "QALoRA", "use_bdlora": "BD-LoRA", "lora_bias": "a bias on lora_B"}


class AdapterFolder(Checkpoint):
    CONFIG, WEIGHTS, OTHER_NAMES = "adapter_config.json", "adapter_model.safetensors", " or adapter file"

    def expert_layers(self) -> set[int]:
        found = (_IN_A_LAYER.fullmatch(name) for name in self.files)
        if layers := {int(each[2]) for each in found if each and _OF_EXPERTS.match(each[4])}:
            return layers
        raise InputError(f"{self.model} adapts no routed expert: none of its {len(self.files)} tensors belongs to one")


def first_common_layer(paths: Sequence[str]) -> int:
    if layers := set.intersection(*(AdapterFolder(path).expert_layers() for path in paths)):
        return min(layers)
    raise InputError("there is no layer in which all the adapters have expert tensors")


@dataclass(frozen=True)
class _Factors:
    a: str  # the names of the two tensors
    b: str
    projection: str  # gate, up or down; gate_up if fused
    expert: int | None  # None if they hold all experts
    rank: int
    scale: float


class StoredAdapter:
    """It is checked against the sizes of `case` from names and shapes alone. Every tensor is used or accounted for.

    `interleaved` says whether the rows of a fused gate_up alternate. None means only with gpt-oss's activation.
    """

    def __init__(self, file: AdapterFile, case: Case, interleaved: bool | None = None) -> None:
        self._interleaved = case.activation == "swiglu_oai" if interleaved is None else interleaved
        self.file, self._case, self._folder = file, case, AdapterFolder(file.path)
        self._check_formula()
        self._left_out: Counter[str] = Counter()
        self._sides: set[str] = set()
        self._factors = [self._identify(module, names) for module, names in self._modules().items()]
        covered = Counter(
            (name, e)
            for each in self._factors
            for name in each.projection.split("_")
            for e in (range(case.experts) if each.expert is None else (each.expert,))
        )
        if max(covered.values()) > 1:
            raise self._error(f"has two adapters for one projection of layer {file.layer}")
        self._experts = len({e for _, e in covered})
        self._a_is_input = self._side() == "input"

    @property
    def rank(self) -> int:
        return max(each.rank for each in self._factors)

    @property
    def shares_a(self) -> bool:
        return all(each.projection in ("gate_up", "down") for each in self._factors)

    def describe(self) -> str:
        fused = any(each.expert is None for each in self._factors)
        layout = f"fused, lora_A on the {self._side()} side" if fused else "one module an expert"
        kinds = sorted({f"{each.projection} of rank {each.rank} ×{each.scale:.4g}" for each in self._factors})
        left_out = ", ".join(f"{count} of {what}" for what, count in sorted(self._left_out.items())) or "none"
        return (
            f"{2 * len(self._factors)} tensors of layer {self.file.layer} in {self.file.path} ({layout}; "
            f"{self._experts} of {self._case.experts} experts; {', '.join(kinds)}). Not used: {left_out}"
        )

    def fill(self, name: str, experts: Sequence[int], a: Tensor, b: Tensor) -> None:
        """Write that projection's factors for those experts into zeros of [experts, R, in] and [experts, out, R]."""
        rows = {e: row for row, e in enumerate(experts)}
        for each in (each for each in self._factors if name in each.projection.split("_")):
            if each.expert is None:
                a_values, b_values = self._read_fused(each, name)
                places: Any = slice(None)
                a_values, b_values = a_values[list(experts)], b_values[list(experts)]
            elif (places := rows.get(each.expert)) is not None:
                a_values, b_values = self._read(each.a), self._read(each.b)
            else:
                continue
            a[places, : each.rank] = a_values.to(a)
            b[places, :, : each.rank] = (b_values * each.scale).to(b)

    def _read(self, name: str) -> Tensor:
        tensor = self._folder.read(name)
        if not tensor.is_floating_point() or not tensor.double().isfinite().all():
            raise self._error(f"holds other values than finite floats in {name}")
        return tensor.double()

    def _read_fused(self, factors: _Factors, name: str) -> tuple[Tensor, Tensor]:
        """lora_A is blocked by expert, and lora_B as the file's `lora_b_layout` says."""
        E, r = self._case.experts, factors.rank
        a, b = self._read(factors.a).unflatten(0, (E, r)), self._read(factors.b)
        if self.file.lora_b_layout == "by-expert":
            b = b.unflatten(1, (E, r)).permute(1, 0, 2)
        else:
            b = b.unflatten(1, (r, E)).permute(2, 0, 1)
        a, b = (a, b) if self._a_is_input else (b.mT, a.mT)
        if factors.projection == "gate_up":
            b = split_gate_up(b, self._interleaved)[name == "up"]
        return a, b

    def _check_formula(self) -> None:
        config = self._folder.config
        if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
            raise self._error(f"is of type {kind:.40}, and only LoRA can be read")
        for setting, name in _OTHER_FORMULAS.items():
            if config.get(setting):
                raise self._error(f"uses {name} ({setting}), which is not the formula that is judged")

    def _modules(self) -> dict[tuple[str, str], dict[str, str]]:
        """For each module among this layer's experts, as its block and its own name, its tensors under A and B."""
        layers = self._folder.expert_layers()
        if self.file.layer not in layers:
            listed = ", ".join(map(str, sorted(layers)))
            raise self._error(f"has no expert tensors in layer {self.file.layer}, only in {listed}")
        modules: dict[tuple[str, str], dict[str, str]] = {}
        for name in self._folder.files:
            found = _IN_A_LAYER.fullmatch(name)
            if not found or int(found[2]) != self.file.layer:
                self._left_out["other layers" if found else "the model outside its layers"] += 1
            elif not _OF_EXPERTS.match(found[4]):
                self._left_out[_part_of_layer(found[3], found[4])] += 1
            elif not (factor := _FACTOR.fullmatch(found[4])):
                raise self._error(f"holds {name}, which changes the experts but is no lora_A or lora_B weight")
            elif modules.setdefault((found[1], factor[1]), {}).setdefault(factor[2], name) != name:
                raise self._error(f"holds {name} under two adapter names")
        return modules

    def _identify(self, place: tuple[str, str], names: dict[str, str]) -> _Factors:
        (block, module), case = place, self._case
        if len(names) < 2:
            raise self._error(f"has {next(iter(names.values()))} without the other factor")
        a, b = (self._folder.shape(names[side]) for side in "AB")
        if len(a) != 2 or len(b) != 2 or a[0] != b[1]:
            raise self._error(f"has a lora_A of {list(a)} and a lora_B of {list(b)} for {block}{module}")
        H, I, features = case.hidden, case.intermediate, (a[1], b[0])
        if one := _ONE_EXPERT.fullmatch(module):
            projection, expert, key = _PROJECTIONS[one[2]], int(one[1]), block + module
            fits = expert < case.experts and features == ((I, H) if projection == "down" else (H, I))
        elif _FUSED.fullmatch(module):
            # Which name each takes depends on which were targeted, so they are told apart by shape.
            projection, expert = "down" if sorted(features) == sorted((H, I)) else "gate_up", None
            key = block + (f"experts.{projection}_proj" if module.startswith("experts") else f"{module}.weight")
            wanted = (I, H) if projection == "down" else (H, 2 * I)
            fits = features in (wanted, wanted[::-1])
            if fits and wanted[0] != wanted[1]:
                self._sides.add("input" if features == wanted else "output")
        else:
            raise self._error(f"adapts {block}{module}, which is no layout of experts that can be read")
        rank = self._setting("r", "rank_pattern", key)
        if not fits or a[0] != rank * (case.experts if expert is None else 1):
            made_for = self._folder.config.get("base_model_name_or_path")
            raise self._error(
                f"is for another model{f' ({made_for!s:.100})' if made_for else ''}: {block}{module} has a lora_A of "
                f"{list(a)} and a lora_B of {list(b)} at rank {rank}, and here E={case.experts} H={H} I={I}"
            )
        if type(rank) is not int or not 1 <= rank <= MAX_RANK:
            raise self._error(f"has a rank of {rank}; it must be an integer from 1 to {MAX_RANK}")
        divisor = math.sqrt(rank) if self._folder.config.get("use_rslora") else rank
        scale = self._setting("lora_alpha", "alpha_pattern", key) / divisor
        return _Factors(names["A"], names["B"], projection, expert, rank, scale)

    def _setting(self, name: str, patterns: str, key: str) -> Any:
        """The first pattern that matches the end of the module's name wins, as in PEFT."""
        config = self._folder.config
        table = config.get(patterns) or {}
        if not isinstance(table, dict):
            raise self._error(f"has a {patterns} that is no JSON object")
        try:
            matching = (value for pattern, value in table.items() if re.match(rf"(.*\.)?({pattern})$", key))
            value = next(matching, config.get(name))
        except re.error as error:
            raise self._error(f"has a key in {patterns} that is no regular expression: {error}") from None
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
            raise self._error(f"needs a number for {name} in {self._folder.CONFIG}; got {value!r:.60}")
        return value

    def _side(self) -> str:
        """Some releases of PEFT make lora_A the output side of fused experts. A square matrix cannot show which."""
        if all(each.expert is not None for each in self._factors):
            return "input"
        sides = self._sides or set(filter(None, [self.file.lora_a_side]))
        if len(sides) > 1:
            raise self._error("has lora_A on the input side of one projection and on the output side of the other")
        if not sides:
            raise self._error(
                "adapts only a square projection, so its shapes do not show which side lora_A is. Give --lora-a-side "
                "input, or --lora-a-side output for PEFT 0.18 and 0.19.0, and for gpt-oss under transformers 4"
            )
        return next(iter(sides))

    def _error(self, what: str) -> InputError:
        return InputError(f"the adapter {self.file.path} {what}")


def _part_of_layer(block: str, rest: str) -> str:
    if "attn" in block or "attention" in block:
        return "attention"
    if "shared" in block or rest.startswith("shared"):
        return "the shared expert"
    return "the router" if rest.startswith(("gate.", "router.")) else f"this layer's {block}"


def with_stored_adapters(
    stored: Sequence[StoredAdapter], experts: Sequence[int], dtype: torch.dtype, name: str, base: Projection
) -> Projection:
    """`base` with one slot for each adapter. What an adapter does not cover is zero."""
    (_, out, n), R = base.shape, max(each.rank for each in stored)
    a = torch.zeros(len(stored), len(experts), R, n, dtype=dtype, device=base.weight.device)
    b = a.new_zeros(len(stored), len(experts), out, R)
    for slot, each in enumerate(stored):
        each.fill(name, experts, a[slot], b[slot])
    return replace(base, lora_a=a, lora_b=b)
