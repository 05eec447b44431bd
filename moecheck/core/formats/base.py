"""What every weight format can do, with the behaviour that most of them share."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection
    from moecheck.core.random_stream import Stream

Fields = dict[str, Any]  # of a `Projection`

LOUD_EXPONENT = 3


@dataclass(frozen=True)
class Request:
    """One projection for a format to generate."""

    codes: Stream
    scales: Stream
    experts: Sequence[int]  # their global ids
    out: int
    inputs: int
    exponent: int  # the weights' rms is about 2 to this power
    loud: slice  # these rows are 2^LOUD_EXPONENT times the rest
    dtype: torch.dtype  # of the activations


class WeightFormat(abc.ABC):
    """How a projection's `weight` and `scales` stand for a matrix [out, in]."""

    name: str  # as `Case.weight_format` has it
    family: ClassVar[str]  # as `Projection.format` has it: formats of one family differ in their scales' shape alone
    packing: ClassVar[int] = 1  # weights in one stored element
    is_quantized: ClassVar[bool] = True
    holds_exact_probes: ClassVar[bool] = False  # whether `weight` takes small integers as they are, and `scales` too
    odds: ClassVar[int] = 1  # how often a campaign draws it, beside the others

    @abc.abstractmethod
    def generate(self, request: Request) -> Fields:
        """Stored cases depend on every constant here: change none."""

    @abc.abstractmethod
    def check(self, q: Projection) -> None:
        """Raise `InputError` unless the tensors have this format's dtypes and shapes."""

    @abc.abstractmethod
    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        """A new float32 tensor [..., out, in] for those local experts."""

    @abc.abstractmethod
    def bytes_per_weight(self, item_bytes: int) -> float:
        """With its share of the scales. `item_bytes` is the size of one activation."""

    def size_step(self, parts: int) -> int:
        """What H or I must be a multiple of, to be cut into that many parts."""
        return parts

    def shard(self, q: Projection, dim: int, part: int, parts: int) -> Fields:
        """One part of the outputs (`dim` 1) or of the inputs (2). A scale that spans them all goes to every part."""
        scales = q.scales
        if scales is not None and scales.shape[dim] > 1:
            scales = scales.chunk(parts, dim)[part].contiguous()
        return {"weight": q.weight.chunk(parts, dim)[part].contiguous(), "scales": scales}

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        """Likely mistakes in decoding, for a diagnosis: a sentence, and a projection that holds what was read."""
        if q.scales is None:
            return
        blocks = torch.arange(q.scales.shape[2], device=q.scales.device)
        for span in (2, 4, 8):
            yield f"One scale serves {span} blocks along K.", replace(q, scales=q.scales[:, :, blocks // span * span])
        yield "Every expert is given the scales of the first.", replace(q, scales=q.scales[:1].expand_as(q.scales))
