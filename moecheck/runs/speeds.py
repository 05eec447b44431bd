"""What `moecheck bench` measured: its cells, and their summary."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from moecheck.core.case import Case


@dataclass(frozen=True)
class Entry:
    status: str  # of the verdict; only a pass has the rest
    reason: str = ""
    microseconds: float | None = None  # the median
    spread: float | None = None  # between the quartiles
    workspace_bytes: int | None = None
    in_graph: bool = False  # a target that waits for the device cannot be captured, and is timed eagerly
    host_microseconds: float | None = None  # until an eager call returns


@dataclass(frozen=True)
class Cell:
    """The first entry is the subject, and the others are its tactics and its peers."""

    case: Case
    floor: float | None
    entries: dict[str, Entry]

    @property
    def own(self) -> Entry:
        return next(iter(self.entries.values()))

    @property
    def peers(self) -> list[Entry]:
        subject, *others = self.entries
        return [self.entries[name] for name in others if not name.startswith(f"{subject} (")]

    @property
    def speedup(self) -> float | None:
        """Over the fastest peer that passed."""
        own = self.own.microseconds
        best = min((each.microseconds for each in self.peers if each.microseconds), default=None)
        return best / own if own and best else None

    @property
    def workspace_ratio(self) -> float | None:
        """To the leanest peer that passed."""
        own = self.own.workspace_bytes
        least = min((each.workspace_bytes for each in self.peers if each.workspace_bytes), default=None)
        return own / least if own and least else None

    @property
    def adapters(self) -> str:
        case = self.case
        if not case.slots:
            return "no adapter"
        return f"{1 if case.assignment == 'single' else case.slots} of rank {case.rank}"

    def to_dict(self) -> dict[str, Any]:
        entries = {name: asdict(entry) for name, entry in self.entries.items()}
        return {"case": self.case.to_dict(), "floor": self.floor, "entries": entries}


def summary(cells: Sequence[Cell]) -> Iterator[str]:
    """For each weight format, a line with adapters and one without. Each says how many cells had no ratio."""
    formats = list(dict.fromkeys(cell.case.weight_format for cell in cells))
    for name, adapted in itertools.product(formats, (True, False)):
        title = f"{name} " * (len(formats) > 1) + ("with adapters" if adapted else "without adapters")
        chosen = [cell for cell in cells if (cell.case.weight_format, bool(cell.case.slots)) == (name, adapted)]
        if ratios := [cell.speedup for cell in chosen if cell.speedup]:
            yield (
                f"{title}: {statistics.geometric_mean(ratios):.2f}× as fast as the fastest other, as a geometric mean "
                f"over {len(ratios)} of {len(chosen)} cells; from {min(ratios):.2f}× to {max(ratios):.2f}×"
            )
    if shares := [cell.workspace_ratio for cell in cells if cell.workspace_ratio]:
        yield f"workspace: from {min(shares):.2f}× to {max(shares):.2f}× that of the leanest other"
