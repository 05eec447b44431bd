"""What became of one case."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from moecheck.core.case import Case
from moecheck.core.errors import InputError

FAILURES = ("fail", "crash", "timeout")
STATUSES = ("pass", *FAILURES, "oom", "skip", "inconclusive")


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
    compile_seconds: float = 0.0  # of those
    sampled_tokens: int | None = None  # how many were judged, if not all
    kernels: tuple[str, ...] = ()  # the Triton kernels that it launched
    estimate_bytes: int | None = None
    peak_bytes: int | None = None  # as measured
    leaked_bytes: int = 0  # what the worker held on to, if that was enough to replace it
    index: int | None = None  # its place in a campaign; None for a saved case
    known: str | None = None  # the entry of the ledger that excuses this failure
    adapter_effects: tuple[float | None, ...] = ()  # of adapters from files: the rms of each one's term over σ
    accuracy: dict[str, Any] | None = field(default=None, compare=False)  # docs/reports.md defines its figures
    profile: dict[str, Any] | None = field(default=None, compare=False, repr=False)  # where the errors lie
    digest: str | None = None  # of the bits of its outputs
    timing: dict[str, Any] | None = field(default=None, compare=False)  # if the run was timed
    target: str | None = None  # in a run of several

    @property
    def key(self) -> str:
        """The name of its files in a run."""
        return file_key(self.case.id, self.target)

    @property
    def is_failure(self) -> bool:
        return self.status in FAILURES

    @property
    def is_judged(self) -> bool:
        return self.status == "pass" or self.is_failure

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"id": self.case.id, "case": self.case.to_dict()}

    @classmethod
    def from_dict(cls, data: Any) -> "Result":
        if not isinstance(data, dict) or "case" not in data or data.get("status") not in STATUSES:
            raise InputError(f"a result must be an object with a case, and a status among {', '.join(STATUSES)}")
        values = {name: data[name] for name in _TYPES if data.get(name) is not None}
        for name, value in values.items():
            if not isinstance(value, _TYPES[name]):
                raise InputError(f"a result's {name} cannot be {value!r:.60}")
        values["kernels"] = tuple(map(str, values.get("kernels", ())))
        values["adapter_effects"] = tuple(values.get("adapter_effects", ()))
        return cls(Case.from_dict(data["case"]), **values)


def file_key(case_id: str, target: str | None) -> str:
    return case_id if target is None else f"{case_id}-{zlib.crc32(target.encode(errors='replace')):08x}"


_TYPES: dict[str, Any] = {
    **dict.fromkeys(("status", "reason", "signature", "known", "digest", "target"), str),
    **dict.fromkeys(("max_z", "rms_z", "budget_used", "seconds", "compile_seconds"), int | float),
    **dict.fromkeys(("wrong_tokens", "sampled_tokens", "estimate_bytes", "peak_bytes", "leaked_bytes", "index"), int),
    "declined": bool,
    **dict.fromkeys(("accuracy", "profile", "timing"), dict),
    **dict.fromkeys(("kernels", "adapter_effects"), list | tuple),
}
