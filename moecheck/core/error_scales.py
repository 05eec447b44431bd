"""The fixed scales on which a run records errors. Reports read them without torch."""

import math

# The gap between 1 and the next number.
EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
# The `atol` that a case needs is recorded at each of these values of `rtol`, in units of epsilon.
RTOL_STEPS = (0, 1, 2, 4, 8, 16)
# Tokens are dealt into this many groups, whose errors are compared one by one with those of another run.
TOKEN_GROUPS = 16
# A histogram of z has this many bins from −Z_RANGE to Z_RANGE. The outer two take all that lies beyond.
Z_BINS, Z_RANGE = 49, 6.125
# A cell of an error map is a byte: 128 at the limit for one element, and this much more for each doubling.
MAP_STEPS = 16


def rounded_up(value: float, digits: int) -> float:
    """To that many significant digits, so that a bound stays one."""
    form = f".{digits - 1}e"
    near = float(format(value, form))
    return near if near >= value else float(format(near + 10.0 ** (math.floor(math.log10(near)) - digits + 1), form))
