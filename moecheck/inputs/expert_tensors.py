"""Which of a checkpoint's tensors belong to which expert and projection, whatever they are called."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.model_config import LayerConfig

# A layer's number, the rest of its MoE block's name, and the tensor's name within the block.
_BLOCK = r"((?:.*\.)?(?:layers|blocks|h)\.(\d{1,5})\.(?:\w+\.)*?)"
_EXPERT_TENSOR = re.compile(_BLOCK + r"((?:experts\.|(?:in|out)put_linear\.|(?<=\.moe\.)(?:gate|up|down)_proj\.).*)")
_ROUTER_TENSOR = re.compile(_BLOCK + r"(?:gate|router)\.(?:\w+\.)?q?weight(?:_packed)?")
_OTHER_PARTS = re.compile(r"(?<![a-z])(?:vision|visual|audio|talker|mtp|shared|attention|attn)(?![a-z])")
_ROUTER_BIAS = "experts.e_score_correction_bias"
_PROJECTIONS = {
    "gate_up_proj": "gate_up",
    "input_linear": "gate_up",
    "fc1": "gate_up",
    "w13": "gate_up",
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "v1": "up",
    "down_proj": "down",
    "output_linear": "down",
    "fc2": "down",
    "w2": "down",
}
_NAME = re.compile(rf"(?:experts\.)?(?:(\d{{1,5}})\.|(mlp)\.)?({'|'.join(_PROJECTIONS)})(?:[._](\w+))?")
_COMPLETE = ({"gate", "up", "down"}, {"gate_up", "down"}, {"up", "down"})
_WEIGHT_PARTS = ("weight", "weight_packed", "blocks")


@dataclass(frozen=True)
class StoredProjection:
    """A part is one of its tensors, such as "weight", "weight_scale" or "bias"."""

    checkpoint: Checkpoint
    module: str  # such as "gate_up_proj"
    names: dict[str, str]  # each part's tensor, with {} for the expert's number where each expert has its own
    experts: int
    transposed: bool = False  # stored [in, out]
    flattened: bool = False  # stored [E · rows, columns]

    @property
    def is_stacked(self) -> bool:
        return not any("{}" in name for name in self.names.values())

    @property
    def label(self) -> str:
        return min(self.names.values(), key=len).replace("{}", "*")

    def stored_shape(self) -> tuple[int, ...]:
        """Of the weight of all experts."""
        part = next((part for part in _WEIGHT_PARTS if part in self.names), None)
        shape = self.checkpoint.shape(self.names[part]) if part else ()
        if len(shape) != (2 if self.flattened else 4 if part == "blocks" else 3) or 0 in shape:
            raise InputError(f"{self.label} holds no matrix for each expert: its weight has the shape {list(shape)}")
        return shape

    def read(self, experts: Sequence[int]) -> dict[str, Tensor]:
        """Each part with those experts as its first dimension, and matrices as [out, in]."""
        parts = {part: self.read_part(part, experts) for part in self.names}
        return {part: each.mT if self.transposed and each.ndim == 3 else each for part, each in parts.items()}

    def read_part(self, part: str, experts: Sequence[int]) -> Tensor:
        name = self.names[part]
        if not self.is_stacked:
            tensors = [self.checkpoint.read(name.replace("{}", str(e))) for e in experts]
            if len({(each.shape, each.dtype) for each in tensors}) > 1:
                raise InputError(f"the experts differ in the shape or dtype of {name.replace('{}', '*')}")
            return torch.stack(tensors)
        shape = self.checkpoint.shape(name)
        if self.flattened:
            return self.checkpoint.read(name).unflatten(0, (self.experts, -1))[list(experts)]
        if set(shape) <= {1} and len(shape) < 2:  # one scale for all experts
            return self.checkpoint.read(name).reshape(1).repeat(len(experts))
        if shape[0] != self.experts:
            raise InputError(f"{name} has the shape {list(shape)}, but there are {self.experts} experts")
        return self.checkpoint.read(name, experts)


@dataclass(frozen=True)
class Block:
    """The routed experts of one layer."""

    prefix: str  # such as "model.layers.3.mlp."
    names: tuple[str, ...]  # without the prefix


def moe_blocks(checkpoint: Checkpoint) -> dict[int, list[Block]]:
    """By layer. Vision and audio towers, speculative heads, shared experts and attention are left out."""
    names: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name in checkpoint.files:
        if (found := _EXPERT_TENSOR.fullmatch(name)) and found[3] != _ROUTER_BIAS:
            names[int(found[2]), found[1]].append(found[3])
    blocks = defaultdict(list)
    for layer, prefix in sorted(names):
        if is_of_language_model(prefix):
            blocks[layer].append(Block(prefix, tuple(names[layer, prefix])))
    return dict(blocks)


def routers_outside(checkpoint: Checkpoint, blocks: dict[int, list[Block]]) -> list[str]:
    """Their tensors, in other layers that are named as those of `blocks` are."""
    kinds = {re.sub(r"\d+", "", block.prefix) for each in blocks.values() for block in each}
    routers = filter(None, map(_ROUTER_TENSOR.fullmatch, checkpoint.files))
    return [found[0] for found in routers if int(found[2]) not in blocks and re.sub(r"\d+", "", found[1]) in kinds]


def is_of_language_model(name: str) -> bool:
    return not _OTHER_PARTS.search(name)


def stored_projections(checkpoint: Checkpoint, block: Block, config: LayerConfig) -> dict[str, StoredProjection]:
    """Down, with gate and up, or gate_up, or up alone. Every tensor of the block is a part of one of them."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    numbers, flattened = set(), False
    for name in block.names:
        if not (found := _NAME.fullmatch(name)):
            raise InputError(f"cannot use {block.prefix}{name}: it is no part of a gate, up or down projection")
        number, flat, module, part = found.groups()
        flattened |= flat is not None
        if number is not None:
            numbers.add(int(number))
        pattern = block.prefix + (name if number is None else name.replace(number, "{}", 1))
        if parts[module].setdefault(part or "weight", pattern) != pattern:
            raise InputError(f"cannot use {block.prefix}{name}: {parts[module][part or 'weight']} is there too")
    roles = [_PROJECTIONS[module] for module in parts]
    if set(roles) not in _COMPLETE or len(set(roles)) < len(roles):
        raise InputError(f"{block.prefix[:-1]} has {', '.join(sorted(parts))}, which do not make one whole expert")

    projections = {
        _PROJECTIONS[module]: StoredProjection(checkpoint, module, names, experts=0, flattened=flattened)
        for module, names in parts.items()
    }
    if len({"{}" in name for names in parts.values() for name in names.values()}) > 1:
        raise InputError(f"{block.prefix[:-1]} mixes tensors of one expert with tensors of all")
    experts = _expert_count(projections["down"], numbers, config)
    for name in (name for each in projections.values() for name in each.names.values() if "{}" in name):
        present = [name.replace("{}", str(e)) in checkpoint.files for e in range(experts)]
        if any(present) and not all(present):
            there = name.replace("{}", str(present.index(True)))
            raise InputError(f"cannot use {there}: expert {present.index(False)} has no such tensor")
    transposed = _transposed(projections, config)
    return {role: replace(each, experts=experts, transposed=role in transposed) for role, each in projections.items()}


def _expert_count(down: StoredProjection, numbers: set[int], config: LayerConfig) -> int:
    declared = config.expert_counts
    if down.flattened or (config.family and config.family.has_vision_experts):
        count = next(iter(declared.values()), 0)
        if not count or (down.flattened and down.stored_shape()[0] % count):
            raise config.error(f"needs the number of experts in {down.label} as moe_num_experts")
        return count
    count = down.stored_shape()[0] if down.is_stacked else 1 + max(numbers)
    if declared and count not in declared.values():
        key = next(iter(declared))
        raise config.error(f"has {key} = {declared[key]}, but {down.label} is there for {count} experts")
    return count


def _transposed(projections: dict[str, StoredProjection], config: LayerConfig) -> set[str]:
    """The projections that are stored [in, out]."""
    down = projections["down"]
    if not down.is_stacked or "blocks" in down.names:
        return set()
    if down.flattened:
        return {"down"}
    _, rows, columns = down.stored_shape()
    if "gate_up" in projections:
        # [2I, H] goes with [H, I], and [H, 2I] with [I, H]. So the pair tells, even where one of them is square.
        return set(projections) if projections["gate_up"].stored_shape()[1] <= columns else set()
    hidden = config.settings.get("hidden_size")
    if config.family or rows == hidden != columns:
        return set()
    if columns == hidden != rows:
        return set(projections)
    raise config.error(
        f"has hidden_size = {hidden!r:.60}, which does not show whether {down.label} ({rows} × {columns}) is stored "
        f"[out, in] or [in, out], and model_type {config.model_type!r} is not known"
    )
