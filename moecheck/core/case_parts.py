"""The parts of a case that have fields of their own: its checkpoint, its adapter files and its parallel split."""

from dataclasses import asdict, dataclass
from typing import Any

from moecheck.core.errors import InputError
from moecheck.core.fields import require_int

MAX_WORLD = 64
TRANSPORTS = ("in-turn", "all-reduce", "all-to-all")
LORA_B_LAYOUTS = ("interleaved", "by-expert")


@dataclass(frozen=True)
class Source:
    """One layer of a real checkpoint, and the text whose activations it is given (None: generated ones)."""

    model: str
    layer: int
    prompt: str | None = None

    def __post_init__(self) -> None:
        require_int("source.layer", self.layer, 0, 2**16)
        if not isinstance(self.model, str) or not isinstance(self.prompt, str | None):
            raise InputError("source.model and source.prompt must be text")


@dataclass(frozen=True)
class AdapterFile:
    """One layer of a LoRA adapter, and what its files do not say about fused experts.

    `lora_a_side` is the side that lora_A is, if shapes cannot tell. `lora_b_layout` is the order of lora_B's E·r
    columns: "interleaved" as PEFT has them, or "by-expert". None follows adapter_config.json, and else PEFT.
    """

    path: str
    layer: int
    lora_a_side: str | None = None
    lora_b_layout: str | None = None

    def __post_init__(self) -> None:
        require_int("an adapter's layer", self.layer, 0, 2**16)
        if not isinstance(self.path, str):
            raise InputError("an adapter's path must be text")
        if self.lora_a_side not in (None, "input", "output"):
            raise InputError(f"lora_a_side must be input or output; got {self.lora_a_side!r:.60}")
        if self.lora_b_layout not in (None, *LORA_B_LAYOUTS):
            raise InputError(f"lora_b_layout must be interleaved or by-expert; got {self.lora_b_layout!r:.60}")

    def to_dict(self) -> dict[str, Any]:
        """A case's id is a hash of this, so fields that stored cases lack are left out at their default."""
        values = asdict(self)
        if self.lora_b_layout is None:
            del values["lora_b_layout"]
        return values


@dataclass(frozen=True)
class Split:
    """A layer spread over `ep · tp` ranks, which are judged each and together. Rank `r` is `divmod(r, tp)`."""

    ep: int = 1
    tp: int = 1
    owners: tuple[int, ...] = ()  # the expert-parallel rank of each expert; empty for contiguous, even runs
    sharded_adapters: bool = False
    transport: str = "in-turn"

    def __post_init__(self) -> None:
        require_int("split.ep", self.ep, 1, MAX_WORLD)
        require_int("split.tp", self.tp, 1, MAX_WORLD // self.ep)
        if not isinstance(self.owners, list | tuple):
            raise InputError(f"split.owners must be a list of integers; got {self.owners!r:.60}")
        for owner in self.owners:
            require_int("each of split.owners", owner, 0, self.ep - 1)
        object.__setattr__(self, "owners", tuple(self.owners))
        if not isinstance(self.sharded_adapters, bool) or (self.sharded_adapters and self.tp == 1):
            raise InputError("split.sharded_adapters must be true or false, and true only with a tp above 1")
        if self.transport not in TRANSPORTS:
            raise InputError(f"split.transport must be one of {', '.join(TRANSPORTS)}; got {self.transport!r:.60}")

    @property
    def world(self) -> int:
        return self.ep * self.tp

    def local_experts(self, experts: int, ep_rank: int) -> tuple[int, ...]:
        if self.owners:
            return tuple(e for e, owner in enumerate(self.owners) if owner == ep_rank)
        return tuple(range(experts * ep_rank // self.ep, experts * (ep_rank + 1) // self.ep))

    def __str__(self) -> str:
        parts = [f"ep={self.ep}" + " placed" * bool(self.owners)] * (self.ep > 1)
        parts += [f"tp={self.tp}" + " sharded" * self.sharded_adapters] * (self.tp > 1)
        return " ".join(parts + [self.transport] * (self.transport != "in-turn")) or "one rank"
