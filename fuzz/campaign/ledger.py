"""A TOML file of known failures. It keeps them from failing a campaign, and complains once one is fixed."""

import difflib
import tomllib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moecheck.core.case import CHOICES, OPT_INS, Case, Split
from moecheck.core.errors import InputError
from moecheck.fuzz.record import read_small_file
from moecheck.fuzz.result import FAILURES, Result

FORMAT_VERSION = 1
# With no example to run, an entry is taken as fixed once this many cases that meet its condition pass, and none fails.
PASSES_TO_BE_FIXED = 20
_NUMBERS = ("tokens", "hidden", "intermediate", "experts", "top_k", "shared_intermediate", "slots", "rank", "ep", "tp")
_FLAGS = ("bias", "relations", *OPT_INS, "expert_map", "sharded_adapters")
_KEYS = ("link", "when", "name", "status", "cause", "case")
_BOUNDS = ("min", "max", "multiple_of", "not_multiple_of")


@dataclass(frozen=True)
class Entry:
    name: str
    link: str
    when: dict[str, Any]
    status: str | None = None
    cause: str = ""  # text that the failure's signature must hold
    case: Case | None = None  # an example, which a campaign runs first

    def applies_to(self, case: Case) -> bool:
        split = case.split or Split()
        facts = vars(case) | {"slots": case.slots, "rank": case.rank, "ep": split.ep, "tp": case.tp}
        facts |= {"expert_map": case.has_expert_map}
        facts |= {"sharded_adapters": split.sharded_adapters}
        return all(_meets(facts[name], wanted) for name, wanted in self.when.items())

    def excuses(self, result: Result) -> bool:
        return self.status in (None, result.status) and self.cause in result.signature and self.applies_to(result.case)


def _meets(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        in_range = wanted.get("min", value) <= value <= wanted.get("max", value)
        has_tail = "not_multiple_of" not in wanted or value % wanted["not_multiple_of"] != 0
        return in_range and has_tail and value % wanted.get("multiple_of", 1) == 0
    return value in wanted if isinstance(wanted, list) else value == wanted


class Ledger:
    def __init__(self, entries: tuple[Entry, ...] = ()) -> None:
        self.entries = entries
        self._passes: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._example_passed: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> "Ledger":
        try:
            return cls.parse(read_small_file(path, "ledger").decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8, which TOML must be") from None

    @classmethod
    def parse(cls, text: str) -> "Ledger":
        try:
            data = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the ledger is not valid TOML: {error}") from None
        _only_known(data, ("version", "known"), "the ledger")
        if (version := data.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"the ledger has version {version!r:.60}; this moecheck reads {FORMAT_VERSION}")
        tables = data.get("known", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError("the ledger's known must be a list of tables: start each entry with [[known]]")
        entries = tuple(_entry(table, f"the ledger's entry {number}") for number, table in enumerate(tables, 1))
        if twice := [name for name, times in Counter(entry.name for entry in entries).items() if times > 1]:
            raise InputError(f"two entries of the ledger go by {twice[0]!r:.80}; give each its own name")
        return cls(entries)

    def note(self, result: Result) -> Result:
        """Count `result`, and mark it if it is a known failure."""
        if result.status == "pass" and result.case.tokens:
            for entry in (entry for entry in self.entries if entry.applies_to(result.case)):
                self._passes[entry.name] += 1
        if result.status == "pass":
            self._example_passed.update(entry.name for entry in self.entries if entry.case == result.case)
        names = [entry.name for entry in self.entries if result.is_failure and entry.excuses(result)]
        self._failures.update(names)
        return replace(result, known=names[0] if names else None)

    def fixed(self) -> list[Entry]:
        def looks_fixed(entry: Entry) -> bool:
            return entry.name in self._example_passed if entry.case else self._passes[entry.name] >= PASSES_TO_BE_FIXED

        return [entry for entry in self.entries if looks_fixed(entry) and not self._failures[entry.name]]

    def unsettled(self) -> list[Entry]:
        """Those that the cases so far have shown neither to fail nor to be fixed."""
        fixed = self.fixed()
        return [entry for entry in self.entries if not self._failures[entry.name] and entry not in fixed]


def _entry(table: dict[str, Any], where: str) -> Entry:
    _only_known(table, _KEYS, where)
    for key in ("link", "name", "cause"):
        if not isinstance(table.get(key, ""), str):
            raise InputError(f"{key} of {where} must be text")
    if not table.get("link"):
        raise InputError(f"{where} needs a link to where the bug is tracked")
    if table.get("status", "fail") not in FAILURES:
        raise InputError(f"status of {where} must be one of {', '.join(FAILURES)}")
    when = table.get("when", {})
    if not isinstance(when, dict) or not (when or table.get("cause")):
        raise InputError(f"{where} needs a condition: a table called when, or a cause")
    _only_known(when, (*_NUMBERS, *CHOICES, *_FLAGS), f"when of {where}")
    for name, wanted in when.items():
        _check_condition(name, wanted, f"when.{name} of {where}")
    try:
        case = Case.from_dict(table["case"]) if "case" in table else None
    except InputError as error:
        raise InputError(f"case of {where}: {error}") from None
    entry = Entry(
        table.get("name") or table["link"], table["link"], when, table.get("status"), table.get("cause", ""), case
    )
    if case and not entry.applies_to(case):
        raise InputError(f"case of {where} does not meet its own condition")
    return entry


def _check_condition(name: str, wanted: Any, where: str) -> None:
    values = wanted if isinstance(wanted, list) else [wanted]
    if name in _NUMBERS and isinstance(wanted, dict):
        _only_known(wanted, _BOUNDS, where)
        values = list(wanted.values())
    if name in _NUMBERS:
        valid, expected = all(type(v) is int and 0 <= v <= 2**24 for v in values), "whole numbers up to 2²⁴"
    elif name in _FLAGS:
        valid, expected = all(isinstance(v, bool) for v in values), "true or false"
    else:
        valid, expected = all(isinstance(v, str) and v in CHOICES[name] for v in values), ", ".join(CHOICES[name])
    if not values or not valid:
        raise InputError(f"{where} takes {expected}; got {wanted!r:.60}")
    if isinstance(wanted, dict):
        if wanted.get("min", 0) > wanted.get("max", 2**24) or 0 in (wanted.get(key) for key in _BOUNDS[2:]):
            raise InputError(f"{where} can never be met: {wanted}")


def _only_known(table: dict[str, Any], keys: tuple[str, ...], where: str) -> None:
    for key in (key for key in table if key not in keys):
        close = difflib.get_close_matches(key[:100], keys, 1)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(keys)}"
        raise InputError(f"{where} has an unknown field {key!r:.60}; {hint}")
