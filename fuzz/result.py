"""What became of one case."""

from dataclasses import asdict, dataclass
from typing import Any

from moecheck.core.case import Case

STATUSES = ("pass", "fail", "crash", "timeout", "oom", "skip", "inconclusive")


@dataclass(frozen=True)
class Result:
    case: Case
    status: str
    reason: str = ""
    signature: str = ""  # equal for failures that look like one bug
    declined: bool = False  # a skip by the target's own word
    wrong_tokens: int = 0
    max_z: float | None = None
    rms_z: float | None = None
    budget_used: float | None = None
    seconds: float = 0.0

    @property
    def is_failure(self) -> bool:
        return self.status in ("fail", "crash", "timeout")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"id": self.case.id, "case": self.case.to_dict()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Result":
        values = {name: value for name, value in data.items() if name != "id"}
        values["case"] = Case.from_dict(data["case"])
        return cls(**values)
