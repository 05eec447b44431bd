"""Parts of a case that the user has fixed."""

from dataclasses import dataclass, field, replace
from typing import Any

from moecheck.core.case import BACKWARD_FLAGS, FIELDS, MAX_SLOTS, Case
from moecheck.core.case_parts import MAX_WORLD, Split
from moecheck.core.errors import InputError

_NEED_OTHER_FIELDS = ("group_size", "zero_points", "activation_parameters", "input_quantization", *BACKWARD_FLAGS)


@dataclass(frozen=True)
class Pins:
    """What the user fixed. Everything else keeps each case's own value."""

    tokens: tuple[int, ...] = ()
    slots: int | None = None
    rank: int | None = None
    ep: int | None = None
    tp: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # any other fields of `Case`

    def __post_init__(self) -> None:
        if self.slots is not None and not 0 <= self.slots <= MAX_SLOTS:
            raise InputError(f"--slots must be from 0 to {MAX_SLOTS}; got {self.slots}")
        if min(self.ep or 1, self.tp or 1) < 1 or 0 in (self.ep, self.tp):
            raise InputError("--ep and --tp must be at least 1")
        if (self.ep or 1) * (self.tp or 1) > MAX_WORLD:
            raise InputError(f"--ep times --tp must be at most {MAX_WORLD}")
        # Each value is tried by itself on a roomy case, so that an impossible one is refused before any work.
        roomy = Case(1, 128, 128, 2**16, 1, weight_format="fp8-tensor", ranks=(1 if self.rank is None else self.rank,))
        values: list[tuple[str, Any]] = [*self.fields.items(), *(("tokens", tokens) for tokens in self.tokens)]
        for name, value in values:
            if name not in vars(roomy):
                raise InputError(f"{name!r} is no field of a case")
            if name in _NEED_OTHER_FIELDS:
                FIELDS[name].check(name, value)
            else:
                replace(roomy, **{name: value})

    @classmethod
    def of(cls, **values: Any) -> "Pins":
        """From `slots`, `rank`, `ep`, `tp` and fields of `Case`; `tokens` may be one number or several."""
        tokens = values.pop("tokens", ())
        own = {name: values.pop(name, None) for name in ("slots", "rank", "ep", "tp")}
        if values.get("base_gradients"):
            values["backward"] = True
        return cls((tokens,) if isinstance(tokens, int) else tuple(tokens), **own, fields=values)

    @property
    def backward(self) -> bool:
        return self.fields.get("backward", False)

    @property
    def splits(self) -> bool:
        """Whether every case must have several ranks."""
        return (self.ep or 1) * (self.tp or 1) > 1

    def hold_for(self, case: Case) -> bool:
        split = case.split or Split()
        return (
            all(
                getattr(case, name) == (tuple(value) if isinstance(value, list) else value)
                for name, value in self.fields.items()
            )
            and (not self.tokens or case.tokens in self.tokens)
            and self.slots in (None, case.slots)
            and all(self.rank in (None, rank) for rank in case.ranks)
            and self.ep in (None, split.ep)
            and self.tp in (None, case.tp)
        )
