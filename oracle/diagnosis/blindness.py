"""Why a problem cannot tell a right kernel from a plainly wrong one, and what its owner can change."""

import torch
from torch import Tensor

from moecheck.oracle.formula import Arithmetic, stages
from moecheck.oracle.rounding import Contract
from moecheck.oracle.subject import Subject

ZEROS, WITHOUT_ADAPTERS = "zeros", "the answer without adapters"


def why_blind(p: Subject, contract: Contract, truth: Tensor, wrong_answer: str) -> str:
    """`wrong_answer` is one of the two above, and would pass."""
    if underflowing := _first_underflow(p, contract, truth):
        cause = f"{underflowing} underflows in float16, whose smallest normal number is 6.1e-05"
        remedy = "Scale up x or the weights, or use bfloat16"
    elif wrong_answer == WITHOUT_ADAPTERS:
        cause = "the adapters move the output less than rounding may"
        remedy = "Scale up lora_b, or declare where the kernel rounds"
    else:
        cause = "the output cancels to less than the rounding of its terms"
        remedy = "Use random values, a finer dtype, or declare where the kernel rounds"
    return f"{wrong_answer} would pass too, since {cause}. {remedy}"


def _first_underflow(p: Subject, contract: Contract, truth: Tensor) -> str:
    """The first value on the way that is held in float16, and lies wholly among its subnormals."""
    values = {"the output": ("output", truth)}
    if len(p.projections) > 1 and p.activation:
        values = {"the activation's result": ("hidden", stages(p, Arithmetic())["hidden"])} | values
    for name, (place, value) in values.items():
        if contract.format_at(place) == torch.float16 and value.numel():
            if value.abs().max() < torch.finfo(torch.float16).tiny:
                return name
    return ""
