"""A run's record, read quickly: a hundred thousand results are too many to make a `Case` of each."""

import contextlib
import functools
import gc
import importlib.util
import operator
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from moecheck.core.case import DEFAULTS, Case
from moecheck.core.error_scales import EPSILON, RTOL_STEPS
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import UNQUANTIZED
from moecheck.core.parsing import parse_json
from moecheck.core.precision import Precision
from moecheck.records.result import FAILURES, STATUSES, Result, file_key
from moecheck.records.run_folder import read_description, read_lines

_fast_loads = importlib.import_module("orjson" if importlib.util.find_spec("orjson") else "json").loads
_ID = re.compile(r"[0-9a-f]{10}")
_SIZES = operator.itemgetter("tokens", "experts", "top_k", "hidden", "intermediate")
_NO_ACCURACY: dict[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Kind:
    """What a report groups cases by. Equal ones are one object, which is quick to hash."""

    dtype: str
    fp8_activations: bool
    weight_format: str
    adapters: str
    split: str
    values: str
    stage: str
    activation: str
    bias: bool
    input_quantization: str

    @functools.cached_property
    def precision(self) -> str:
        """Errors are comparable only within one of these."""
        inputs = f", {self.input_quantization} inputs" * (self.input_quantization != UNQUANTIZED)
        return self.dtype + ", FP8 activations" * self.fp8_activations + inputs


_AS_IN_CASE = {each.name: DEFAULTS[each.name] for each in fields(Kind) if each.name not in ("adapters", "split")}


class Row:
    """One line of `results.jsonl`. A figure that it lacks is None, and a list empty.

    The few that a report shows are read again for their case, which is much cheaper than keeping every one.
    """

    __slots__ = (
        *("_offset", "_path", "absolute", "adapter_error_seen", "atol_needed", "atol_used", "budget_used", "by_group"),
        *("code", "digest", "id", "kernels", "kind", "known", "output_rms", "reason", "relative", "sampled"),
        *("seconds", "signature", "sizes", "status", "target", "timing", "ulps"),
    )

    def __init__(self, line: dict[str, Any], path: Path, offset: int) -> None:
        case, get = line["case"], line.get
        self._path, self._offset, self.kind = path, offset, _kind(case)
        self.status: str = STATUSES[STATUSES.index(line["status"])]
        self.id: str = line["id"] if _ID.fullmatch(get("id") or "") else self.case.id
        self.sizes: tuple[int, ...] = _SIZES(case)
        if type(sum(self.sizes)) is not int:
            raise TypeError
        self.reason, self.signature = str(get("reason") or ""), str(get("signature") or "")
        self.code = str(get("code") or "")
        self.known, self.digest, self.target = _text(get("known")), _text(get("digest")), _text(get("target"))
        self.budget_used, self.seconds = _number(get("budget_used")), _number(get("seconds"))
        self.kernels: tuple[str, ...] = _shared(tuple(get("kernels") or ()))
        self.sampled = get("sampled_tokens") is not None
        self.timing: Any = None
        if timing := get("timing"):
            self.timing = _positive(timing["microseconds"]), _positive(timing["spread"]), bool(timing["in_graph"])

        get = (get("accuracy") or _NO_ACCURACY).get
        self.absolute, self.relative, self.ulps, self.output_rms, self.adapter_error_seen = map(
            _number, map(get, ("absolute", "relative", "ulps", "output_rms", "adapter_error_seen"))
        )
        self.by_group = _numbers(get("by_group"))
        self.atol_needed = _numbers(get("atol_needed"), len(RTOL_STEPS))
        self.atol_used = _numbers(get("atol_used"), len(RTOL_STEPS))

    @property
    def case(self) -> Case:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            return Case.from_dict(_parse(file.readline())["case"])

    @property
    def key(self) -> str:
        return file_key(self.id, self.target)

    @property
    def is_failure(self) -> bool:
        return self.status in FAILURES

    @property
    def is_judged(self) -> bool:
        return self.status == "pass" or self.status in FAILURES


@dataclass(frozen=True)
class Run:
    folder: Path
    facts: dict[str, Any]  # run.json, whose values may be anything
    rows: list[Row]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        """`folder` may also be one of the run's two main files."""
        folder = folder.parent if folder.name in ("run.json", "results.jsonl") else folder
        for name in ("run.json", "results.jsonl"):
            if not (folder / name).is_file():
                inside = " and ".join(str(each.parent) for each in sorted(folder.glob("*/run.json"))[:2])
                hint = f"There are runs in {inside}" if inside else "`moecheck check --out DIR` keeps one"
                raise InputError(f"{folder} holds no run: it has no {name}. {hint}")
        facts = read_description(folder)
        return cls(folder, facts, list(read_lines(folder, functools.partial(_row, folder.resolve() / "results.jsonl"))))

    def text(self, name: str) -> str | None:
        return _text(self.facts.get(name))

    def texts(self, name: str) -> list[str]:
        return [str(each) for each in found] if isinstance(found := self.facts.get(name), list) else []

    def table(self, name: str) -> dict[str, Any]:
        return found if isinstance(found := self.facts.get(name), dict) else {}

    def contracts(self) -> dict[str, Precision]:
        """By target. Empty for a run of a moecheck that did not record them."""
        stored = self.table("precisions")
        if not stored and self.table("precision"):
            stored = {self.text("target") or "": self.table("precision")}
        try:
            return {target: Precision.from_dict(each) for target, each in stored.items()}
        except InputError as error:
            raise InputError(f"{self.folder / 'run.json'}: {error}") from None


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """The collector of cycles would walk all rows again and again, which doubles the time. They have none."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _parse(line: bytes) -> Any:
    """orjson is five times as fast. But it takes no NaN, and an environment that was not made by pip may lack it."""
    try:
        return _fast_loads(line)
    except (ValueError, RecursionError):
        return parse_json(line, "it")


def _row(path: Path, text: bytes, offset: int) -> Row:
    line = _parse(text)
    try:
        return Row(line, path, offset)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        Result.from_dict(line)  # which names the field, if it is one of the result's own or the case's
        raise InputError("its id, accuracy or timing is malformed") from None


def _kind(case: dict[str, Any]) -> Kind:
    get, split = case.get, case.get("split") or {}
    return _checked_kind(
        tuple(map(get, _AS_IN_CASE, _AS_IN_CASE.values())),
        min(len(get("ranks", ())), 2),
        get("local_experts") is not None or split.get("ep", 1) > 1,
        get("tp_size", 1) > 1 or split.get("tp", 1) > 1,
    )


@functools.cache
def _checked_kind(of_case: tuple[Any, ...], slots: int, ep: bool, tp: bool) -> Kind:
    values = dict(zip(_AS_IN_CASE, of_case, strict=True))
    if values["dtype"] not in EPSILON or any(type(values[name]) is not type(DEFAULTS[name]) for name in values):
        raise ValueError
    split = ("none", "expert-parallel", "tensor-parallel", "both")[ep + 2 * tp]
    return Kind(**values, adapters=("none", "one", "several")[slots], split=split)


@functools.lru_cache(maxsize=4096)
def _shared(names: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(map(str, names))


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _number(value: Any) -> float | None:
    return None if value is None or not 0 <= value < 1e300 else value + 0.0


def _positive(value: Any) -> float:
    return max(1e-3, _number(value) or 0)


def _numbers(values: Any, count: int | None = None) -> Sequence[float]:
    """All of them, or none if one is missing or not finite."""
    try:
        found = array("d", values)
    except TypeError:
        return ()
    return found if count in (None, len(found)) and 0 <= sum(found) < 1e300 else ()
