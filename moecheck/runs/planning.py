"""From the options of `moecheck check` to its cases."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from moecheck.core.case import FP8_BLOCK, FP8_FORMATS, MAX_SLOTS, MXFP4_BLOCK, Case
from moecheck.core.errors import InputError
from moecheck.core.presets import find_preset
from moecheck.runs.standard import STANDARD_CASES

_MODEL_TOKENS = {"cpu": (1, 4), "cuda": (1, 16, 1024)}
_MODEL_RANKS = (16,) * 6
_MAX_RANKS_OF_A_SPLIT = 1024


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
        if (self.ep or 1) * (self.tp or 1) > _MAX_RANKS_OF_A_SPLIT:
            raise InputError(f"--ep times --tp must be at most {_MAX_RANKS_OF_A_SPLIT}")
        # Each value is tried by itself on a roomy case, so that an impossible one is refused before any work.
        roomy = Case(1, 32, 32, 2**16, 1, weight_format="fp8-tensor", ranks=(1 if self.rank is None else self.rank,))
        values: list[tuple[str, Any]] = [*self.fields.items(), *(("tokens", tokens) for tokens in self.tokens)]
        for name, value in values:
            replace(roomy, **{name: value})


@dataclass(frozen=True)
class Plan:
    cases: tuple[Case, ...]
    notes: tuple[str, ...] = ()  # where the values come from


def plan(
    pins: Pins, device_type: str, model: str | None = None, layers: tuple[int, ...] = (), prompt: str | None = None
) -> Plan:
    preset = find_preset(model) if model else None
    if (layers or prompt is not None) and (preset or not model):
        raise InputError("--layer and --prompt need --model with a checkpoint: a folder or a hub id")
    tokens = pins.tokens or _MODEL_TOKENS[device_type]
    if not model:
        base = Plan(tuple(_fitted(case, pins) for case in STANDARD_CASES))
    elif preset:
        note = f"{model} at full size, with generated values"
        note += f"; left out: {preset.left_out}" if preset.left_out else ""
        base = Plan(tuple(preset.case(T, ranks=_MODEL_RANKS) for T in tokens), (note,))
    else:
        base = _from_checkpoint(model, layers, prompt, tokens if pins.tokens or prompt is None else ())
    cases = dict.fromkeys(each for case in base.cases for each in _pinned(case, pins))
    return replace(base, cases=tuple(cases))


def _from_checkpoint(model: str, layers: tuple[int, ...], prompt: str | None, tokens: tuple[int, ...]) -> Plan:
    # These import torch, which the command otherwise leaves to its worker.
    from moecheck.files.capture import tokenize
    from moecheck.files.checkpoint import Checkpoint
    from moecheck.files.experts import StoredExperts, moe_layers

    checkpoint = Checkpoint(model)
    if prompt is not None:
        length = len(tokenize(checkpoint, prompt))
        if max(tokens, default=0) > length:
            raise InputError(f"the prompt has {length} tokens, fewer than the {max(tokens)} asked for")
        tokens = tokens or (length,)
    stored = [StoredExperts.find(checkpoint, layer) for layer in layers or moe_layers(checkpoint)[:1]]
    notes = [f"{len(each.names)} expert tensors under {each.prefix[:-1]} of {model}" for each in stored]
    inputs = "generated inputs" if prompt is None else "activations and routing captured from the prompt"
    notes.append(f"{inputs}; generated adapters; routed experts only")
    return Plan(tuple(each.case(T, prompt, ranks=_MODEL_RANKS) for each in stored for T in tokens), tuple(notes))


def _fitted(case: Case, pins: Pins) -> Case:
    """A standard case with the pinned fields, and with its other fields moved as far as the pins require."""
    values = {name: getattr(case, name) for name in ("hidden", "intermediate", "experts", "top_k", "weight_format")}
    if pins.fields.get("fp8_activations") and case.weight_format not in FP8_FORMATS:
        values["weight_format"] = "fp8-channel"
    values |= pins.fields
    if case.values == "exact" and (pins.slots or {"activation", "top_k", "weight_format"} & set(pins.fields)):
        values["values"] = "unit"  # a probe is exact only as it was made
    if "top_k" not in pins.fields:
        values["top_k"] = min(values["top_k"], values["experts"])
    elif "experts" not in pins.fields:
        values["experts"] = max(values["top_k"], values["experts"])
    tp = pins.tp or (1 if "intermediate" in pins.fields else case.tp_size)
    sizes = {"hidden": 1, "intermediate": tp}
    if "weight_format" not in pins.fields:
        if any(pins.fields.get(name, 0) % (parts * _block(case.weight_format, parts)) for name, parts in sizes.items()):
            values["weight_format"] = "plain"
    for name, parts in sizes.items():
        if name not in pins.fields:
            values[name] += -values[name] % (parts * _block(values["weight_format"], parts))
    if values["weight_format"] not in FP8_FORMATS:
        values["fp8_activations"] = False
    local = case.local_experts and tuple(e for e in case.local_experts if e < values["experts"])
    return replace(case, **values, local_experts=local, tp_size=tp, tp_rank=min(case.tp_rank, tp - 1))


def _block(weight_format: str, parts: int) -> int:
    """What each of `parts` slices of a size must be a multiple of."""
    return MXFP4_BLOCK if weight_format == "mxfp4" else FP8_BLOCK if weight_format == "fp8-block" and parts > 1 else 1


def _pinned(case: Case, pins: Pins) -> Iterator[Case]:
    ranks = case.ranks
    if pins.slots is not None:
        ranks = ((ranks or _MODEL_RANKS) * MAX_SLOTS)[: pins.slots]
    if pins.rank is not None:
        ranks = (pins.rank,) * len(ranks)
    case = replace(case, **pins.fields, ranks=ranks, disabled=tuple(s for s in case.disabled if s < len(ranks)))
    placements = [case.local_experts] if pins.ep is None else _placements(case.experts, pins.ep)
    shards = [(case.tp_size, case.tp_rank)] if pins.tp is None else [(pins.tp, rank) for rank in range(pins.tp)]
    for tokens in pins.tokens or (case.tokens,):
        for local in placements:
            for size, rank in shards:
                yield replace(case, tokens=tokens, local_experts=local, tp_size=size, tp_rank=rank)


def _placements(experts: int, ranks: int) -> list[tuple[int, ...] | None]:
    """Contiguous runs of experts, as even as they can be."""
    if ranks == 1:
        return [None]
    return [tuple(range(experts * rank // ranks, experts * (rank + 1) // ranks)) for rank in range(ranks)]
