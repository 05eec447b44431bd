"""How a field of `Case` is declared: all that the other parts of moecheck need to know of it."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from moecheck.core.errors import InputError

OWN_STAGE = "a user's own"


@dataclass(frozen=True)
class Declaration:
    values: range | Collection[str] | type[bool] | None = None  # None if `Case` checks it by itself
    also: re.Pattern[str] | None = None  # names that it takes beside those values
    read_by: Collection[str] = ("layer", OWN_STAGE)  # the operations; for any other it stays at its plainest
    # A field with a role shrinks straight to its default. The roles are, in the order of shrinking: how the target is
    # called; how the data are distributed; and what the layer is, which a checkpoint fixes.
    role: Literal["call", "data", "layer"] | None = None
    supports: str = ""  # the field of `Supports` that lists the values a target takes, or that turns it on
    draws: Sequence[Any] = ()  # a campaign's options, with the plainest first and the likelier repeated
    is_rare: bool = False  # its first option is drawn twice as often as all the others that a target takes
    words: str = ""  # for a finding: "with biases", "in {}", or a size's letter
    option: str = ""  # the help of the command line's option that pins it

    def check(self, name: str, value: Any) -> None:
        if self.values is None:
            return
        if isinstance(self.values, range):
            require_int(name, value, self.values.start, self.values.stop - 1)
        elif isinstance(self.values, type):
            if not isinstance(value, bool):
                raise InputError(f"{name} must be true or false; got {value!r:.60}")
        elif not self.takes(value):
            raise InputError(f"{name} must be one of {', '.join(self.values)}; got {value!r:.60}")

    def takes(self, value: Any) -> bool:
        """Of a field whose values are names."""
        return isinstance(value, str) and (value in self.choices or bool(self.also and self.also.fullmatch(value)))

    @property
    def choices(self) -> Collection[str]:
        return () if self.values is None or isinstance(self.values, range | type) else self.values

    @property
    def is_flag(self) -> bool:
        return self.values is bool

    @property
    def is_size(self) -> bool:
        return isinstance(self.values, range) and bool(self.words)


def declare(default: Any = dataclasses.MISSING, **declaration: Any) -> Any:
    return dataclasses.field(default=default, metadata={"declared": Declaration(**declaration)})


def between(low: int, high: int) -> range:
    return range(low, high + 1)


def require_int(name: str, value: Any, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}; got {value!r:.60}")
