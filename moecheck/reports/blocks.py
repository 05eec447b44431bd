"""The parts of a document, which Markdown and HTML each draw in their own way."""

import re
from dataclasses import dataclass

# Control characters, those that reorder or hide text, and those that XML cannot hold.
_UNSHOWABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Code(str):
    """Text from a user or a target. All other text is moecheck's own."""


class Strong(str):
    pass


Text = str | list[str]


@dataclass(frozen=True)
class Heading:
    text: Text
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: Text


@dataclass(frozen=True)
class Items:
    items: list[Text]


@dataclass(frozen=True)
class Listing:
    text: str


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[Text]]
    labels: int = 1  # how many columns come before the numbers


@dataclass(frozen=True)
class Fold:
    title: str
    blocks: list["Block"]


Block = Heading | Paragraph | Items | Listing | Table | Fold


def showable(text: str, most: int | None = None) -> str:
    """With every character that could act on a terminal or a parser spelled out, and cut to `most`."""
    shown = _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text if most is None else text[: most + 1])
    return shown if most is None or len(shown) <= most else shown[:most] + "…"
