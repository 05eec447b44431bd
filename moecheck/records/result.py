"""What became of one case."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from moecheck.core.case import Case
from moecheck.core.errors import InputError

FAILURES = ("fail", "crash", "timeout")
STATUSES = ("pass", *FAILURES, "oom", "skip", "inconclusive")
PAST_A_LIMIT = "past a limit"  # the signature of a wrong output where a refusal was due
NOT_BATCH_INVARIANT = "not batch invariant"
_OBSERVED = ("form", "input changed", "not repeatable", "waits for device", NOT_BATCH_INVARIANT, PAST_A_LIMIT)
# What a result is wanted with: its status alone; also a failure's cause; and beside that either where an unexplained
# error arises, or the figures of a pass from all witnesses.
Detail = Literal["status", "cause", "place", "figures"]
# Why a case was not judged, for the reasons whose sentence holds something peculiar to that case.
REASONS = {
    "too large": "needs more than the memory budget",
    "may overflow": "a correct kernel may overflow or meet NaN",
    "marginal": "a marginal alarm did not recur on fresh values",
}


@dataclass(frozen=True)
class Result:
    case: Case
    status: str
    reason: str = ""
    signature: str = ""  # equal for failures that look like one bug
    declined: bool = False  # a skip for a limit that the target declares, or that its refusals were found to follow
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
    explanation: str = ""  # the part of `reason` that says why the output is wrong, and not where
    remarks: tuple[str, ...] = ()  # what a reader should know before trusting a pass
    configs: dict[str, list[str]] | None = field(default=None, compare=False)  # those judged, by autotuned kernel
    limits: dict[str, Any] | None = field(default=None, compare=False)  # undeclared ones that explain this skip
    code: str = ""  # a key of `REASONS`, if one applies
    output: str = ""  # the name of the wrong output, of an operation that has several
    tactics: dict[str, str] | None = field(default=None, compare=False)  # the status of each that was tried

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

    @property
    def kind(self) -> tuple[str, str]:
        """Failures of different kinds are never one bug. All wrong outputs are of one: their causes are inferred."""
        return self.status, self.signature if self.status != "fail" or self.signature in _OBSERVED else ""

    @property
    def has_work(self) -> bool:
        """Whether there was anything to compute."""
        return any((self.case.tokens, *self.case.calls)) and self.case.local_experts != ()

    def explained_by(self, cause: str, explanation: str) -> "Result":
        """The same failure with another diagnosis."""
        if self.explanation:
            reason = self.reason.replace(self.explanation, explanation)
        else:
            reason = f"{self.reason} {explanation}"
        return replace(self, signature=cause, explanation=explanation, reason=reason.strip())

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
        for name in ("kernels", "remarks"):
            values[name] = tuple(map(str, values.get(name, ())))
        if not all(isinstance(labels, list) for labels in values.get("configs", {}).values()):
            raise InputError("a result's configs must list those of each kernel")
        values["adapter_effects"] = tuple(values.get("adapter_effects", ()))
        return cls(Case.from_dict(data["case"]), **values)


def of_tactic(reason: str, tactic: str) -> str:
    return f"{reason}\nTactic: {tactic}." if tactic else reason


def file_key(case_id: str, target: str | None) -> str:
    return case_id if target is None else f"{case_id}-{zlib.crc32(target.encode(errors='replace')):08x}"


_TYPES: dict[str, Any] = {
    **dict.fromkeys(("status", "reason", "code", "signature", "explanation", "output"), str),
    **dict.fromkeys(("known", "digest", "target"), str),
    **dict.fromkeys(("max_z", "rms_z", "budget_used", "seconds", "compile_seconds"), int | float),
    **dict.fromkeys(("wrong_tokens", "sampled_tokens", "estimate_bytes", "peak_bytes", "leaked_bytes", "index"), int),
    "declined": bool,
    **dict.fromkeys(("accuracy", "profile", "timing", "configs", "limits", "tactics"), dict),
    **dict.fromkeys(("kernels", "adapter_effects", "remarks"), list | tuple),
}
