"""The dtypes of activations, as torch has them."""

import torch

from moecheck.core.case import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
FP8 = torch.float8_e4m3fn


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
