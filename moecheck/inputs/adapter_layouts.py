"""The names and axes under which each writer stores the LoRA factors of experts.

The axes are E for experts, r for the LoRA rank, and n for a projection's inputs or outputs. `Er` and `rE` are both in
one axis, with the second letter running fastest. An E of size 1 is a factor that all experts share.
"""

import re
from dataclasses import dataclass

from torch import Tensor

from moecheck.inputs.adapter_folder import ExpertTensor


@dataclass(frozen=True)
class Layout:
    description: str
    pattern: str  # with the groups `module` and `letter`, and `projection` and `expert` where the name has them
    axes_of_a: str
    axes_of_b: str


_FACTOR = r"\.lora_(?P<letter>[AB])(?:\.\w+)?\.weight"  # the adapter's own name may stand before `weight`
_EXPERT = r"(?P<expert>\d{1,6})"
_PROJECTION = r"(?P<projection>(?:gate|up|down|gate_up)_proj|w[123])"

# PEFT's target_parameters. The name does not say which projection it is, nor which side lora_A is.
FUSED = Layout("fused", rf"(?P<module>experts(?:\.base_layer)?|(?:in|out)put_linear){_FACTOR}", "Er n", "n rE")
LAYOUTS = (
    FUSED,
    # PEFT's target_modules.
    Layout("one module an expert", rf"(?P<module>experts\.{_EXPERT}\.{_PROJECTION}){_FACTOR}", "r n", "n r"),
    # The same on Unsloth's 4-bit gpt-oss.
    Layout(
        "one module an expert",
        rf"(?P<module>experts\.(?P<projection>gate_up_proj|down_proj)s\.{_EXPERT}){_FACTOR}",
        "r n",
        "n r",
    ),
    # Tinker and Megatron-Bridge.
    Layout("stacked by expert", rf"(?P<module>experts\.{_PROJECTION}){_FACTOR}", "E r n", "E n r"),
    # NeMo AutoModel.
    Layout(
        "stacked by expert and transposed",
        r"(?P<module>experts\.lora_(?P<projection>gate_and_up|down))_(?P<letter>[AB])",
        "E n r",
        "E r n",
    ),
)
_GATED = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "gate_up_proj": "gate_up",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
    "gate_and_up": "gate_up",
    "down": "down",
}
# Without a gate, Tinker's w1 and NeMo AutoModel's gate_and_up are the up projection.
_UNGATED = _GATED | {"w1": "up", "w3": "gate", "gate_and_up": "up"}


@dataclass(frozen=True)
class Factor:
    """One stored lora_A or lora_B."""

    name: str
    prefix: str
    module: str
    letter: str
    layout: Layout
    projection: str | None  # gate, up, gate_up or down; None if the name does not say
    expert: int | None  # None if it serves all
    axes: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def features(self) -> int:
        return self.shape[self.axes.index("n")]

    @property
    def is_shared(self) -> bool:
        return self.axes[0] == "E" and self.shape[:1] == (1,)

    def rank(self, experts: int) -> float:
        """A fraction if its expert and rank axis is no multiple of `experts`."""
        if "r" in self.axes:
            return self.shape[self.axes.index("r")]
        return self.shape[1 - self.axes.index("n")] / experts

    def fits(self, experts: int, rank: int) -> bool:
        if self.expert is not None and self.expert >= experts:
            return False
        if self.axes[0] == "E" and self.shape[0] not in (1, experts):
            return False
        return self.rank(experts) == rank

    def by_expert(self, tensor: Tensor, experts: int) -> Tensor:
        """Its values as [E, r, n]. A factor of one expert stands in every place."""
        tensor = tensor.movedim(self.axes.index("n"), -1)
        if "Er" in self.axes:
            return tensor.unflatten(0, (experts, -1))
        if "rE" in self.axes:
            return tensor.unflatten(0, (-1, experts)).transpose(0, 1)
        return tensor.expand(experts, -1, -1)


def find_factor(tensor: ExpertTensor, shape: tuple[int, ...], gated: bool) -> Factor | None:
    """None if the name is in no layout."""
    for layout in LAYOUTS:
        if found := re.fullmatch(layout.pattern, tensor.rest):
            parts = found.groupdict()
            return Factor(
                name=tensor.name,
                prefix=tensor.prefix,
                module=parts["module"],
                letter=parts["letter"],
                layout=layout,
                projection=(_GATED if gated else _UNGATED)[parts["projection"]] if "projection" in parts else None,
                expert=int(parts["expert"]) if "expert" in parts else None,
                axes=tuple((layout.axes_of_a if parts["letter"] == "A" else layout.axes_of_b).split()),
                shape=shape,
            )
    return None
