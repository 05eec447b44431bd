"""A TOML file of known failures. It keeps them from failing a campaign, and complains once one is fixed."""

import re
import tomllib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import moecheck
from moecheck.core.case import Case
from moecheck.core.conditions import check_condition, holds, only_known
from moecheck.core.errors import InputError
from moecheck.records.result import FAILURES, Result
from moecheck.records.run_folder import read_small_file

FORMAT_VERSION = 1
SHIPPED, _SHIPPED_FOLDER = "shipped", Path(moecheck.__file__).parent / "targets" / "ledgers"
# With no example to run, an entry is taken as fixed once this many cases that meet its condition pass, and none fails.
PASSES_TO_BE_FIXED = 20
_KEYS = ("link", "when", "name", "status", "cause", "case", "serving")
_MOST_CHARACTERS, _MOST_LEVELS, _LONGEST_WORD = 2**20, 8, 100
# TOML's four kinds of string, and its comments. An unclosed string matches too, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r"""
    "{3} (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^'] | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n] | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# [^\n]*+
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Entry:
    name: str
    link: str
    when: dict[str, Any]
    status: str | None = None
    cause: str = ""  # text that the failure's signature must hold
    case: Case | None = None  # an example, which a campaign runs first
    serving: str = ""  # whether a served model can meet it, and with which flags

    def applies_to(self, case: Case) -> bool:
        return holds(self.when, case)

    def excuses(self, result: Result) -> bool:
        return self.status in (None, result.status) and self.cause in result.signature and self.applies_to(result.case)


class Ledger:
    def __init__(self, entries: tuple[Entry, ...] = ()) -> None:
        self.entries = entries
        self._passes: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._example_passed: set[str] = set()

    @classmethod
    def named(cls, name: str | None, target: str) -> "Ledger":
        """None, a file, or `shipped` for the one that comes with a built-in target."""
        if name != SHIPPED:
            return cls() if name is None else cls.read(Path(name))
        shipped, key = _shipped(), _any_scheme(target)
        if key not in shipped:
            raise InputError(f"no ledger ships with {target}; those that have one are {', '.join(shipped)}")
        return cls.read(shipped[key])

    @classmethod
    def read(cls, path: Path) -> "Ledger":
        try:
            return cls.parse(read_small_file(path, "ledger").decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8, which TOML must be") from None

    @classmethod
    def parse(cls, text: str) -> "Ledger":
        _check_extent(text)
        try:
            data = tomllib.loads(text)
        except ValueError as error:
            raise InputError(f"the ledger is not valid TOML: {error}") from None
        only_known(data, ("version", "known"), "the ledger")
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


def ships_with(target: str) -> bool:
    return _any_scheme(target) in _shipped()


def _any_scheme(target: str) -> str:
    """A back end of vLLM has one ledger for all kinds of checkpoint."""
    return re.sub("^vllm/[^/]+/", "vllm/*/", target)


def _shipped() -> dict[str, Path]:
    files = {path.stem: path for path in sorted(_SHIPPED_FOLDER.glob("*.toml"))}
    files |= {f"vllm/*/{path.stem}": path for path in sorted(_SHIPPED_FOLDER.glob("vllm/*.toml"))}
    files["vllm-humming"] = files["vllm/*/humming"]
    return files | {"vllm-triton-dual": files["vllm-triton"]}  # the same kernels


def _check_extent(text: str) -> None:
    """tomllib takes time and memory by the square of a key's parts, so what no ledger needs is refused before it."""
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"the ledger has {len(text):,} characters; at most {_MOST_CHARACTERS:,} are read")
    bare = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)

    def refusal(found: re.Match[str], what: str) -> InputError:
        line = bare.count("\n", 0, found.start()) + 1
        return InputError(f"line {line} of the ledger has {what}, which no entry needs")

    if key := re.search(rf"(?:\.[\w \t-]*+){{{_MOST_LEVELS}}}", bare):
        raise refusal(key, f"a key of more than {_MOST_LEVELS} dotted parts")
    if word := re.search(rf"\b\w{{{_LONGEST_WORD + 1}}}", bare):
        raise refusal(word, f"a key or number of more than {_LONGEST_WORD} characters")
    depth = 0
    for bracket in re.finditer(r"[][{}]", bare):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > _MOST_LEVELS:
            raise refusal(bracket, f"lists or tables nested more than {_MOST_LEVELS} deep")


def _entry(table: dict[str, Any], where: str) -> Entry:
    only_known(table, _KEYS, where)
    for key in ("link", "name", "cause", "serving"):
        if not isinstance(table.get(key, ""), str):
            raise InputError(f"{key} of {where} must be text")
    if not table.get("link"):
        raise InputError(f"{where} needs a link to where the bug is tracked")
    if table.get("status", "fail") not in FAILURES:
        raise InputError(f"status of {where} must be one of {', '.join(FAILURES)}")
    when = table.get("when", {})
    if not isinstance(when, dict) or not (when or table.get("cause")):
        raise InputError(f"{where} needs a condition: a table called when, or a cause")
    check_condition(when, "when", where)
    try:
        case = Case.from_dict(table["case"]) if "case" in table else None
    except InputError as error:
        raise InputError(f"case of {where}: {error}") from None
    entry = Entry(
        name=table.get("name") or table["link"],
        link=table["link"],
        when=when,
        status=table.get("status"),
        cause=table.get("cause", ""),
        case=case,
        serving=table.get("serving", ""),
    )
    if case and not entry.applies_to(case):
        raise InputError(f"case of {where} does not meet its own condition")
    return entry
