"""Where an output's errors lie, reduced to a few kilobytes for a report to draw."""

import base64
from typing import Any

import torch
from torch import Tensor

from moecheck.core.error_scales import MAP_STEPS, Z_BINS, Z_RANGE
from moecheck.oracle.accuracy import figure
from moecheck.oracle.subject import Subject

_MOST_ROWS, _MOST_COLUMNS, _MOST_EXPERTS, _MOST_COUNTED = 48, 96, 128, 2**16


def profile(p: Subject, z: Tensor, limit: float, predicted: Tensor) -> dict[str, Any]:
    """`limit` is the largest |z| of a correct element, and `predicted` the witnesses' histogram."""
    T, H = z.shape
    row_step, column_step = _step(T, _MOST_ROWS), _step(H, _MOST_COLUMNS)
    cells = torch.nn.functional.max_pool2d(z.abs()[None], (row_step, column_step), ceil_mode=True).cpu()
    levels = (128 + MAP_STEPS * (cells / limit).log2()).ceil().clamp(0, 255).to(torch.uint8)

    squares = (torch.linalg.vector_norm(z, dim=1).square() / H).cpu()
    slots, ids = p.slots.cpu(), p.global_ids.cpu()
    by_expert = _rms_by(ids[ids >= 0], squares[:, None].expand_as(ids)[ids >= 0])
    expert_step = _step(len(by_expert), _MOST_EXPERTS)
    return {
        "rows": T,
        "columns": H,
        "row_step": row_step,
        "column_step": column_step,
        "limit": figure(limit),
        "map": base64.b64encode(levels.numpy().tobytes()).decode(),
        "by_slot": _rms_by(slots + 1, squares),
        "expert_step": expert_step,
        "by_expert": [
            max((each for each in by_expert[first : first + expert_step] if each is not None), default=None)
            for first in range(0, len(by_expert), expert_step)
        ],
        "observed": histogram(z).tolist(),
        "predicted": predicted.tolist(),
    }


def histogram(z: Tensor) -> Tensor:
    """Of all of `z`, or of rows spread evenly over it."""
    rows = z.flatten(0, -2)
    chosen = rows[:: (rows.numel() // _MOST_COUNTED) | 1]
    bins = ((chosen + Z_RANGE) * (Z_BINS / 2 / Z_RANGE)).nan_to_num_(Z_BINS).clamp_(0, Z_BINS - 1).long()
    return torch.bincount(bins.flatten(), minlength=Z_BINS)


def _step(size: int, most: int) -> int:
    """A power of two, so that cells end where tiles do."""
    return 1 << (max(0, size - 1) // most).bit_length()


def _rms_by(groups: Tensor, squares: Tensor) -> list[float | None]:
    counts = torch.bincount(groups)
    means = squares.new_zeros(len(counts)).index_add_(0, groups, squares) / counts
    return [figure(each) for each in means.sqrt().tolist()]
