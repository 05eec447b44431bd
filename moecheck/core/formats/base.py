"""What every weight format can do, with the behaviour that most of them share."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from moecheck.core.errors import InputError
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection
    from moecheck.core.random_stream import Axis, Stream

Fields = dict[str, Any]  # of a `Projection`

LOUD_EXPONENT = 3
USUAL_GROUP, WHOLE_ROW = 32, -1  # as `Case.group_size` has them


@dataclass(frozen=True)
class Request:
    """One projection for a format to generate."""

    codes: Stream
    scales: Stream
    zeros: Stream
    experts: Sequence[int]  # their global ids
    out: int
    inputs: int
    exponent: int  # the weights' rms is about 2 to this power
    loud: slice  # these rows are 2^LOUD_EXPONENT times the rest
    dtype: torch.dtype  # of the activations
    extreme_zeros: bool = False  # some rows have the least zero point, and some the greatest

    def factors(self, axes: Sequence[Axis], exponent: int) -> torch.Tensor:
        """float32 [E, out, groups]: from ½ to 1½ of what gives the wanted rms to codes of about 2^−exponent."""
        unit = 2.0 ** (self.exponent + exponent - 23)
        scales = self.scales.fill(axes, torch.float32, lambda words: ((words >> 9) + 2**22).float() * unit)
        scales[:, self.loud] *= 2**LOUD_EXPONENT
        return scales


class WeightFormat(abc.ABC):
    """How a projection's `weight` and `scales` stand for a matrix [out, in]."""

    name: str  # as `Case.weight_format` has it
    family: ClassVar[str]  # as `Projection.format` has it: formats of one family differ in their scales' shape alone
    packing: ClassVar[int] = 1  # weights in one stored element
    is_quantized: ClassVar[bool] = True
    has_groups: ClassVar[bool] = False  # whether a case chooses the size of its groups, and zero points
    has_global_scales: ClassVar[bool] = False
    is_decoded_first: ClassVar[bool] = False  # whether kernels usually round it to the dtype of x, scales and all
    holds_exact_probes: ClassVar[bool] = False  # whether `weight` takes small integers as they are, and `scales` too
    odds: ClassVar[int] = 1  # how often a campaign draws it, beside the others

    def in_groups(self, group: int, has_zeros: bool) -> WeightFormat:
        """The format as a case with those settings generates it."""
        return self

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
        cut: Fields = {"weight": q.weight.chunk(parts, dim)[part].contiguous()}
        for name in ("scales", "zeros"):
            if (tensor := getattr(q, name)) is not None and tensor.shape[dim] > 1:
                cut[name] = tensor.chunk(parts, dim)[part].contiguous()
        return cut

    def zero_codes(self, q: Projection) -> torch.Tensor:
        """A new `weight` that stands for zeros."""
        return torch.zeros_like(q.weight)

    def without_inputs(self, q: Projection, start: int, stop: int) -> torch.Tensor:
        """A new `weight` that stands for zeros in that range of the inputs."""
        weight, stored = q.weight.clone(), slice(start // self.packing, stop // self.packing)
        weight[:, :, stored] = self.zero_codes(q)[:, :, stored]
        return weight

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        """Likely mistakes in decoding, for a diagnosis: a sentence, and a projection that holds what was read."""
        if q.scales is None:
            return
        blocks = torch.arange(q.scales.shape[2], device=q.scales.device)
        for span in (2, 4, 8):
            yield f"One scale serves {span} blocks along K.", replace(q, scales=q.scales[:, :, blocks // span * span])
        yield "Every expert is given the scales of the first.", replace(q, scales=q.scales[:1].expand_as(q.scales))


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """uint8 [..., n/2] to one 4-bit code a byte, [..., n], with the low nibble first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def by_group(codes: torch.Tensor, q: Projection) -> torch.Tensor:
    """[..., in] to [..., groups, inputs a group], for the groups that have a scale in `q`."""
    assert q.scales is not None
    return codes.unflatten(-1, (q.scales.shape[2], q.shape[2] // q.scales.shape[2]))


def require_groups(q: Projection, group: int | None = None) -> None:
    """Raise unless each row has a scale for each `group` inputs, or by default for groups of any one size."""
    assert q.scales is not None
    (E, out, n), shape = q.shape, list(q.scales.shape)
    if group is not None and (n % group or shape != [E, out, n // group]):
        raise InputError(f"scales must be [{E}, {out}, {n}/{group}], one for each {group} inputs; got {shape}")
    if len(shape) != 3 or shape[:2] != [E, out] or not shape[2] or n % shape[2]:
        raise InputError(f"scales must be [{E}, {out}, groups], where groups divides {n}; got {shape}")


def as_plain(q: Projection, weight: torch.Tensor) -> Projection:
    """`q` with that decoded weight in place of its own."""
    return replace(q, weight=weight, scales=None, weight_format=None, zeros=None, global_scales=None)
