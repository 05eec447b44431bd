"""What a campaign was asked to do."""

from dataclasses import asdict, dataclass, field
from typing import Any

from moecheck.core.case_parts import MAX_WORLD
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.fuzz.search.steering import SIZES
from moecheck.system.host import parse_bytes

UNSTEERED_MEMORY = "4GiB"  # what is free differs from machine to machine, and the cases must not


@dataclass(frozen=True)
class Settings:
    """What decides the cases. A run is resumed, or merged with another, only under the same."""

    target: str = "optimized"
    seed: int | None = None  # None: that of the run being resumed; else 0 unsteered, and a random one steered
    steer: bool = True
    memory: str | None = None
    size: str | None = None  # None: large when steered on a GPU, else small
    pins: Pins = field(default_factory=Pins)
    shard: tuple[int, int] = (1, 1)
    distributed: int = 0

    def __post_init__(self) -> None:
        if self.size not in (None, *SIZES):
            raise InputError(f"--size must be {' or '.join(SIZES)}; got {self.size!r:.60}")
        if not 1 <= self.shard[0] <= self.shard[1]:
            raise InputError(f"--shard i/n needs i from 1 to n; got {self.shard[0]}/{self.shard[1]}")
        if self.distributed and not 2 <= self.distributed <= MAX_WORLD:
            raise InputError(f"--distributed must be from 2 to {MAX_WORLD}; got {self.distributed}")
        if self.memory is not None:
            try:
                parse_bytes(self.memory)
            except InputError as error:
                raise InputError(f"--memory: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        pins = asdict(self.pins) | {"tokens": list(self.pins.tokens)}
        return asdict(self) | {
            "pins": pins,
            "shard": list(self.shard),
            "memory": self.memory and parse_bytes(self.memory),
        }


@dataclass(frozen=True)
class Limits:
    """When it stops, and what it then demands. These may change when a run is resumed."""

    max_time: float | None = None  # seconds in which cases are started, for this invocation
    max_cases: int | None = None  # for the whole campaign, over all its shards and invocations
    max_findings: int | None = None
    shrink_time: float = 30
    min_judged: float = 0.9
    required_kernels: frozenset[str] = frozenset()
