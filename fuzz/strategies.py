"""Hypothesis strategies over the same space of cases that campaigns search."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.fuzz.search.space import SCALES, Space


def cases(
    supports: Supports | None = None, memory: int = 2**30, scales: Sequence[str] = ("tiny",), **pins: Any
) -> st.SearchStrategy[Case]:
    """Cases that `supports` takes and that fit `memory` bytes, by construction: none is filtered out.

    `scales` are among tiny, small, medium, model, huge and thin. `pins` fix any field of `Case`, or `slots`,
    `rank`, `ep` and `tp`.
    """
    if isinstance(scales, str) or not scales or not set(scales) <= set(SCALES):
        raise InputError(f"scales must list some of {', '.join(SCALES)}; got {scales!r}")
    space = Space(supports or Supports(), Pins.of(**pins), memory)
    _ = space.smallest  # impossible pins are refused here, and not at the first example

    @st.composite
    def drawn(draw: st.DrawFn) -> Case:
        return space.draw(
            lambda _, options: options[draw(st.integers(0, len(options) - 1))], draw(st.sampled_from(scales))
        )

    return drawn()
