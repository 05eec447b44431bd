"""A picture of what `moecheck bench` measured."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from moecheck.runs.speeds import Cell

_WIDTH, _HEIGHT, _LEFT, _TOP = 270, 220, 44, 84
_COLUMNS = 3
_COLORS = ("#555555", "#56b4e9", "#0072b2", "#e69f00", "#d55e00")


def plot(panels: Mapping[str, Sequence[Cell]], title: str) -> str:
    """An SVG of the speed-ups against the batch size: a panel for each model, and a line for each kind of adapters."""
    cells = [cell for each in panels.values() for cell in each if cell.speedup]
    tokens, kinds = sorted({cell.case.tokens for cell in cells}), list(dict.fromkeys(cell.adapters for cell in cells))
    top = math.ceil(max([1, *(cell.speedup or 0 for cell in cells)]))
    colors = {kind: _COLORS[n % len(_COLORS)] for n, kind in enumerate(kinds)}
    parts = [_text(_LEFT, 20, title, 'font-weight="bold"')]
    for n, kind in enumerate(kinds):
        parts.append(f'<circle cx="{_LEFT + 130 * n + 4}" cy="40" r="4" fill="{colors[kind]}"/>')
        parts.append(_text(_LEFT + 130 * n + 14, 44, kind))
    for n, (model, own) in enumerate(panels.items()):
        marks = "".join(_panel(model, own, tokens, top, colors))
        across, down = _LEFT + n % _COLUMNS * (_WIDTH + _LEFT), _TOP + n // _COLUMNS * (_HEIGHT + _TOP)
        parts.append(f'<g transform="translate({across} {down})">{marks}</g>')
    width = max(min(len(panels), _COLUMNS) * (_WIDTH + _LEFT) + 16, 800)
    height = math.ceil(len(panels) / _COLUMNS) * (_TOP + _HEIGHT) + 46
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
        f'font-size="12"><rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _panel(model: str, cells: Sequence[Cell], tokens: list[int], top: int, colors: dict[str, str]) -> Iterator[str]:
    def x(count: int) -> float:
        return round(_WIDTH * (tokens.index(count) + 0.5) / len(tokens), 1)

    def y(ratio: float) -> float:
        return round(_HEIGHT * (1 - ratio / top), 1)

    middle = 'text-anchor="middle"'
    yield _text(_WIDTH / 2, -12, model, f'{middle} font-weight="bold"') + _text(
        _WIDTH / 2, _HEIGHT + 36, "tokens", middle
    )
    for ratio in range(0, top + 1, math.ceil(top / 8)):
        yield f'<path d="M0 {y(ratio)}h{_WIDTH}" stroke="{"black" if ratio == 1 else "#dddddd"}"/>'
        yield _text(-6, y(ratio) + 4, f"{ratio}×", 'text-anchor="end"')
    yield from (_text(x(count), _HEIGHT + 18, f"{count:,}", middle) for count in tokens)
    for kind, color in colors.items():
        points = [(x(cell.case.tokens), y(cell.speedup)) for cell in cells if cell.adapters == kind and cell.speedup]
        path = " ".join(f"{across},{down}" for across, down in points)
        yield f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"/>'
        yield from (f'<circle cx="{across}" cy="{down}" r="3" fill="{color}"/>' for across, down in points)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
