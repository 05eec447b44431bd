"""Faults in reading a PEFT file. They show only on a case with `--adapter`, and share no code with our own reader."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from moecheck.core.case_parts import AdapterFile
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.model import Model


class ReadsFiles(Model):
    """The model, with a loader of its own for fused adapters of one rank, on both projections of a whole layer."""

    def set_adapters(self, p: Problem) -> None:
        super().set_adapters(p)
        if not p.adapter_files:
            return
        if p.expert_map is not None or not p.shared_a:
            raise Unsupported("its loader takes fused adapters for all experts")
        self.adapters = {name: (torch.zeros_like(a), torch.zeros_like(b)) for name, (a, b) in self.adapters.items()}
        for slot, file in enumerate(p.adapter_files):
            for name, (a, b) in self.read(file, p).items():
                self.adapters[name][0][slot, :, : a.shape[1]] = a
                self.adapters[name][1][slot, :, :, : b.shape[2]] = b

    def read(self, file: AdapterFile, p: Problem) -> dict[str, tuple[Tensor, Tensor]]:
        config = json.loads(Path(file.path, "adapter_config.json").read_text())
        tensors = load_file(Path(file.path, "adapter_model.safetensors"))
        factors = []
        for module, inputs in (("experts.base_layer", p.hidden), ("experts", p.intermediate)):
            a, b = (
                next(
                    t for name, t in tensors.items() if f".{file.layer}." in name and f".{module}.lora_{side}." in name
                )
                for side in "AB"
            )
            a, b = self.orient(a.unflatten(0, (p.experts, -1)), self.unfold_b(b, p.experts), inputs)
            factors.append((a, b.double() * self.scale(config)))
        (a, b), down = factors
        gate, up = (b[:, ::2], b[:, 1::2]) if p.activation.name == "swiglu_oai" else b.chunk(2, 1)
        return {"gate": (a, gate), "up": (a, up), "down": down}

    def unfold_b(self, b: Tensor, experts: int) -> Tensor:
        return b.unflatten(1, (-1, experts)).permute(2, 0, 1)

    def orient(self, a: Tensor, b: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
        return (a, b) if a.shape[2] == inputs else (b.mT, a.mT)

    def scale(self, config: dict) -> float:
        return config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)


ReadsFiles.twin = ReadsFiles


@planted("adapter files", "31534", "wrong adapter", needs="files")
class LoraBFoldedByExpert(ReadsFiles):
    """lora_B is read as blocked by expert, where PEFT interleaves it."""

    def unfold_b(self, b: Tensor, experts: int) -> Tensor:
        return b.unflatten(1, (experts, -1)).transpose(0, 1)


@planted("adapter files", "52198", "wrong adapter", needs="files")
class FactorsTransposed(ReadsFiles):
    """lora_B is taken for the input side wherever the shapes allow it, as on a square projection."""

    def orient(self, a: Tensor, b: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
        return (b.mT, a.mT) if b.shape[1] == inputs else (a, b)


@planted("adapter files", "55548", "adapter scaled", needs="files")
class RsloraIgnored(ReadsFiles):
    """The scale is alpha/r even where the file asks for alpha/√r."""

    def scale(self, config: dict) -> float:
        return config["lora_alpha"] / config["r"]
