"""Pairs an adapter's stored factors into terms, and checks them against a layer from names and shapes alone."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from moecheck.core.case import Case
from moecheck.core.case_parts import AdapterFile
from moecheck.inputs.adapter_folder import AdapterFolder, ExpertTensor
from moecheck.inputs.adapter_layouts import FUSED, Factor, find_factor
from moecheck.inputs.adapter_settings import AdapterSettings


@dataclass(frozen=True)
class Term:
    """`scale·B·A·x` on one projection, of one expert or of all."""

    a: Factor  # the input side, which for some releases of PEFT is the tensor named lora_B
    b: Factor
    projection: str  # gate, up, gate_up or down
    expert: int | None
    rank: int
    scale: float

    @property
    def parts(self) -> list[str]:
        """The projections of a problem that it adapts."""
        return self.projection.split("_")

    def experts(self, count: int) -> range:
        return range(count) if self.expert is None else range(self.expert, self.expert + 1)

    @property
    def layout(self) -> str:
        if self.a.layout is FUSED:
            side, lora_b = ("input", self.b) if self.a.letter == "A" else ("output", self.a)
            return f"fused, lora_A on the {side} side" + ", lora_B by expert" * ("Er" in lora_b.axes)
        shared = [f", with a shared lora_{each.letter}" for each in (self.a, self.b) if each.is_shared]
        return (self.b if self.a.is_shared else self.a).layout.description + "".join(shared)


class TermFinder:
    def __init__(self, folder: AdapterFolder, file: AdapterFile, case: Case) -> None:
        self._folder, self._file, self._case = folder, file, case
        self._settings = AdapterSettings(folder)

    def find(self, tensors: list[ExpertTensor]) -> list[Term]:
        pairs = self._paired([self._factor(each) for each in tensors])
        modules = {a.module for a, _ in pairs}
        terms = [self._term(a, b, modules) for a, b in pairs]
        covered = Counter((part, e) for each in terms for part in each.parts for e in each.experts(self._case.experts))
        if max(covered.values()) > 1:
            raise self._folder.error(f"has two adapters for one projection of layer {self._file.layer}")
        if self._lora_a_side(terms) == "input":
            return terms
        return [replace(each, a=each.b, b=each.a) if each.a.layout is FUSED else each for each in terms]

    def _factor(self, tensor: ExpertTensor) -> Factor:
        factor = find_factor(tensor, self._folder.shape(tensor.name), self._case.gated)
        if factor is None and re.search(r"\.lora_[AB](\.\w+)?\.weight$", tensor.name):
            raise self._folder.error(f"holds {tensor.name}, which is in no layout of experts that can be read")
        if factor is None:
            raise self._folder.error(
                f"holds {tensor.name}, which changes the experts but is no lora_A or lora_B weight"
            )
        if len(factor.shape) != len(factor.axes):
            wanted = ", ".join(factor.axes)
            raise self._folder.error(f"holds {factor.name} as {list(factor.shape)}, where its name means [{wanted}]")
        return factor

    def _paired(self, factors: list[Factor]) -> list[tuple[Factor, Factor]]:
        """Megatron-Bridge stores a shared factor once, without an expert's number, and its partners with theirs."""
        modules: dict[str, dict[str, Factor]] = {}
        for each in factors:
            if modules.setdefault(each.prefix + each.module, {}).setdefault(each.letter, each) is not each:
                raise self._folder.error(f"holds {each.name} under two adapter names")
        pairs = [(both["A"], both["B"]) for both in modules.values() if len(both) == 2]
        lone = [each for module in modules.values() if len(module) == 1 for each in module.values()]
        shared = {(each.prefix, each.projection, each.letter): each for each in lone if each.is_shared}
        for each in (each for each in lone if each.expert is not None):
            if partner := shared.get((each.prefix, each.projection, "B" if each.letter == "A" else "A")):
                pairs.append((each, partner) if each.letter == "A" else (partner, each))
        paired = {each.name for pair in pairs for each in pair}
        if unpaired := [each.name for each in lone if each.name not in paired]:
            raise self._folder.error(f"has {unpaired[0]} without the other factor")
        return pairs

    def _term(self, a: Factor, b: Factor, modules: set[str]) -> Term:
        case, projection, key = self._case, a.projection, a.prefix + a.module
        if projection is None:
            projection = self._fused_projection(a, b, modules)
            parameter = f"{projection}_proj" if a.module.startswith("experts") else "weight"
            key = f"{a.prefix}{a.module.removesuffix('.base_layer')}.{parameter}"
            if self._settings.lora_b_layout(parameter, self._file.lora_b_layout) == "by-expert":
                b = replace(b, axes=("n", "Er"))
        if "gate" in projection and not case.gated:
            raise self._folder.error(f"adapts a gate in {a.prefix}{a.module}, and these experts have none")
        rank = self._settings.rank(key, a.rank(case.experts))
        features, wanted = (a.features, b.features), self._features(projection)
        fits = features == wanted or (a.layout is FUSED and features == wanted[::-1])
        if not (fits and a.fits(case.experts, rank) and b.fits(case.experts, rank)):
            made_for = self._folder.config.get("base_model_name_or_path")
            raise self._folder.error(
                f"is for another model{f' ({made_for!s:.100})' if made_for else ''}: {a.prefix}{a.module} has a lora_A "
                f"of {list(a.shape)} and a lora_B of {list(b.shape)} at rank {rank}, and here E={case.experts} "
                f"H={case.hidden} I={case.intermediate}"
            )
        return Term(
            a=a,
            b=b,
            projection=projection,
            expert=b.expert if a.expert is None else a.expert,
            rank=rank,
            scale=self._settings.scale(key, rank),
        )

    def _features(self, projection: str) -> tuple[int, int]:
        """Its inputs and outputs."""
        H, I = self._case.hidden, self._case.intermediate
        return {"gate": (H, I), "up": (H, I), "gate_up": (H, 2 * I), "down": (I, H)}[projection]

    def _fused_projection(self, a: Factor, b: Factor, modules: set[str]) -> str:
        """PEFT names an adapter by how deep it is nested, which depends on what else was targeted."""
        targeted = [
            name
            for name in ("gate", "up", "down")
            if self._settings.targets_parameter(f"{a.prefix}experts.{name}_proj")
        ]
        if self._case.gated:
            if sorted((a.features, b.features)) != sorted(self._features("down")):
                return "gate_up"
            if targeted and "down" not in targeted:
                raise self._folder.error(f"adapts a fused {targeted[0]}_proj; only gate_up_proj and down_proj are read")
            return "down"
        # Up and down have the same sizes, and either side may be lora_A, so shapes do not tell them apart.
        if a.module.endswith("_linear"):
            return "up" if a.module == "input_linear" else "down"
        if "experts.base_layer" in modules:
            return "up" if a.module == "experts.base_layer" else "down"
        if len(targeted) != 1:
            raise self._folder.error("adapts one fused projection, and its target_parameters do not say which")
        return targeted[0]

    def _lora_a_side(self, terms: list[Term]) -> str:
        """Some releases of PEFT make lora_A the output side of fused experts. A square matrix cannot show which."""
        fused = [each for each in terms if each.a.layout is FUSED]
        sides = {
            "input" if each.a.features == self._features(each.projection)[0] else "output"
            for each in fused
            if each.a.features != each.b.features
        }
        if len(sides) > 1:
            raise self._folder.error(
                "has lora_A on the input side of one projection and on the output side of the other"
            )
        if sides:
            return sides.pop()
        if fused and self._file.lora_a_side is None:
            raise self._folder.error(
                "adapts only a square projection, so its shapes do not show which side lora_A is. Give --lora-a-side "
                "input, or --lora-a-side output for PEFT 0.18 and 0.19.0, and for gpt-oss under transformers 4"
            )
        return self._file.lora_a_side or "input"
