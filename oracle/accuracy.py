"""How large an output's errors are, in the units that people quote. No verdict depends on it."""

import math
from typing import Any

import torch
from torch import Tensor

from moecheck.core.dtypes import dtype_name
from moecheck.core.error_scales import EPSILON, RTOL_STEPS, TOKEN_GROUPS, rounded_up

_PIECE_ELEMENTS = 2**16
# One more correct kernel would beat the worst of 64 one time in 65. That worst is near 4σ, so a quarter more is 5σ.
_MARGIN = 1.25


def accuracy(output: Tensor, truth: Tensor, reach: Tensor, usable: Tensor) -> dict[str, Any] | None:
    """Over the `usable` rows. `reach` is the largest error of any witness. docs/reports.md defines each figure."""
    rows = torch.where(usable)[0]
    if not len(rows):
        return None
    pieces = rows.split(max(1, _PIECE_ELEMENTS // output.shape[1]))
    table = torch.cat([_by_row(output[each], truth[each], reach[each]) for each in pieces]).cpu()
    errors, sizes, peaks = table[:, 0], table[:, 1], table[:, 2:].amax(0).tolist()
    # Each token counts alike, or one loud token would be all that is measured.
    relative = (errors / sizes)[sizes > 0].numpy()
    groups = (relative[first::TOKEN_GROUPS] for first in range(min(TOKEN_GROUPS, len(relative))))
    return {
        "absolute": figure(peaks[0]),
        "relative": figure(math.sqrt(relative.mean())) if len(relative) else None,
        "ulps": figure(peaks[1]),
        "output_rms": figure(float(sizes.mean().sqrt())),
        "by_group": [figure(math.sqrt(group.mean())) for group in groups],
        "atol_needed": [figure(each) for each in peaks[2 : 2 + len(RTOL_STEPS)]],
        "atol_used": [figure(each) for each in peaks[2 + len(RTOL_STEPS) :]],
    }


def figure(value: float) -> float | None:
    return rounded_up(value, 4) if math.isfinite(value) else None


def _by_row(output: Tensor, truth: Tensor, reach: Tensor) -> Tensor:
    """[T, ·]: the mean squares of error and truth, and then figures of which the largest over all rows counts."""
    epsilon, tiny = EPSILON[dtype_name(output.dtype)], torch.finfo(output.dtype).tiny
    error, size, mean_square = (output - truth).abs_(), truth.abs(), truth.square().mean(1)
    # An element that cancelled to nearly zero has the error of its neighbours, which in its own last place is huge.
    unit = torch.maximum(size, mean_square.sqrt()[:, None]).clamp_(min=tiny).log2_().floor_().exp2_().mul_(epsilon)
    columns = [error.square().mean(1), mean_square, error.amax(1), (error / unit).amax(1)]
    # `assert_close` compares with a reference that was itself rounded to the output's dtype.
    expected = truth.to(output.dtype).double()
    gaps = torch.stack([(expected - truth).abs_().add_(reach, alpha=_MARGIN), (output - expected).abs_()], 1)
    allowed = expected.abs()[:, None] * (epsilon * truth.new_tensor(RTOL_STEPS)[:, None])
    atols = (gaps[:, :, None] - allowed[:, None]).amax(3).clamp_(min=0)
    return torch.cat([torch.stack(columns, 1), atols.flatten(1)], 1)
