"""A report as GitHub's Markdown. Outside text is only ever in code spans and fences, where nothing acts."""

import html
import re
from collections.abc import Iterable
from typing import Any

from moecheck.reports import document
from moecheck.reports.blocks import Block, Code, Heading, Items, Listing, Paragraph, Strong, Table, Text, showable

GITHUB_LIMIT = 65_536  # characters in a comment; bytes are counted here, which is never fewer


def markdown(report: dict[str, Any]) -> str:
    for most in (20, 8, 3, 1):
        sections = (document.opening, document.details, document.coverage)
        blocks = [_block(block) for section in sections for block in section(report, most)]
        if len((text := "\n\n".join(blocks) + "\n").encode()) < GITHUB_LIMIT:
            return text
    while len((text := "\n\n".join([*blocks, "The rest is in the HTML and JSON reports.\n"])).encode()) >= GITHUB_LIMIT:
        blocks.pop()
    return text


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * (block.level + 1)} {_inline(block.text)}"
    if isinstance(block, Paragraph):
        return _inline(block.text)
    if isinstance(block, Items):
        return "\n".join(f"- {_inline(item)}" for item in block.items)
    if isinstance(block, Listing):
        fence = _fence(text := showable(block.text), 3)
        return f"{fence}text\n{text}\n{fence}"
    if isinstance(block, Table):
        rule = "|" + "|".join("---" if n < block.labels else "--:" for n in range(len(block.head))) + "|"
        return "\n".join([_cells(block.head), rule, *map(_cells, block.rows)])
    inside = "\n\n".join(map(_block, block.blocks))
    return f"<details><summary>{html.escape(block.title, quote=False)}</summary>\n\n{inside}\n\n</details>"


def _cells(cells: Iterable[Text]) -> str:
    # Parsers disagree on a backslash before an escaped bar, so a space parts them.
    return "| " + " | ".join(_inline(cell).replace("\\|", "\\ |").replace("|", "\\|") for cell in cells) + " |"


def _inline(text: Text) -> str:
    return "".join(map(_span, [text] if isinstance(text, str) else text))


def _span(text: str) -> str:
    if isinstance(text, Code):
        shown = showable(text, 400).replace("\n", " ").strip() or " "
        fence, pad = _fence(shown, 1), " " * ("`" in shown)
        return f"{fence}{pad}{shown}{pad}{fence}"
    escaped = re.sub(r"[\\`*_<>\[\]&~]", r"\\\g<0>", text.replace("\n", " "))
    return f"**{escaped.rstrip()}**{' ' * text.endswith(' ')}" if isinstance(text, Strong) else escaped


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
