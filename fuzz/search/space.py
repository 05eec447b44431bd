"""The cases that a target can be given, as a series of choices. Any source of choices gives a valid case."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moecheck.core.case import DEFAULTS, FIELDS, LISTED, RARELY, VALUES, Case, unused_fields
from moecheck.core.case_parts import MAX_WORLD, Split
from moecheck.core.chunks import CHUNK_TOKENS
from moecheck.core.errors import InputError
from moecheck.core.formulas import FORMULAS
from moecheck.core.resizing import Resizer
from moecheck.fuzz.search.thresholds import dispatch_tokens
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.inputs.presets import PRESETS
from moecheck.system.host import format_bytes

# Given a name and options, with the plainest first and the likelier repeated, it returns one of them.
Pick = Callable[[str, Sequence[Any]], Any]

# Limits on what takes time: products; elements of weights, of adapters, and of rows; groups of one expert and slot.
_WORK = {
    "tiny": (2**20, 2**19, 2**19, 2**13, 24),
    "small": (2**25, 2**21, 2**21, 2**16, 128),
    "medium": (2**33, 2**27, 2**26, 2**22, 512),
    "model": (2**37, 2**33, 2**30, 2**25, 1024),
    "huge": (2**42, 2**33, 2**30, 2**33, 256),
    "thin": (2**31, 2**19, 2**19, 2**24, 24),
}
SCALES = tuple(_WORK)
# T, H, I, E and k with over 2³¹ elements in: a weight; x; the pairs' outputs; the pairs' activations.
_HUGE = ((17, 8192, 4160, 64, 2), (528_400, 4096, 64, 4, 1), (132_100, 4096, 64, 8, 4), (132_100, 64, 4096, 8, 4))

_EDGES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512, 513)
_WIDTHS = (64, 32, 128, 1, 2, 7, *_EDGES, 48, 61, 96, 160, 192, 251, 288, 384, 1024, 2880)
_TOKENS = (1, 2, 3, 4, 5, 7, 8, 11, 13, 0, *_EDGES[:9], *_EDGES, 23, 97, 300)
_LARGER = (1021, 1023, 1024, 1025, 2047, 2048, 2049, 4096, 4099, 7168, 8192)
_EXPERTS = (2, 4, 8, 1, 3, 4, 5, 7, 8, 16, 17, 32, 33, 64, 127, 128, 256, 257, 384, 512, 1023, 1024)
_TOP_K = (1, 2, 2, 3, 4, 5, 6, 7, 8, 10, 16)
_SLOTS = (0, 0, 1, 1, 2, 2, 3, 4, 6, 8, 31, 32)
_RANKS = (8, 1, 2, 3, 4, 15, 16, 16, 17, 32, 33, 63, 64, 65, 127, 128, 129, 256)
_ODDS_OF_OWN = 6  # a target's own activation is drawn twice as often as a built-in one
_PADDING_DISCOUNT = 8  # the masked layout's padding is only copied, and not judged
_SEEDS = range(2**16)
_NOT_IN_PROBES = ("activation", "bias", "ranks", "zero_points", "input_quantization", "weight_on_input", "calls")


@dataclass(frozen=True)
class Space(Resizer):
    """A case drawn from here is one that `supports` takes, has the `pins`, and is estimated to fit `memory`."""

    memory: int = 2**30
    device_types: tuple[str, ...] = ("cpu", "cuda")  # on each of which it must fit
    processes: int = 0  # splits of this many ranks may run under torch.distributed

    def draw(self, pick: Pick, scale: str = "tiny") -> Case:
        """Most small cases fit anyway, so the estimate is first taken only of the finished one."""
        if (
            scale in ("tiny", "small")
            and self.bytes_for(case := _Draft(self, pick, scale, False).finish()) <= self.memory
        ):
            return case
        return _Draft(self, pick, scale, True).finish()

    def shapes(self, world: int = 0) -> list[tuple[int, int]]:
        """The `(ep, tp)` of the splits with that many ranks, or of a few common ones."""
        ep, tp = self.pins.ep, self.pins.tp
        if world:
            found = [(e, world // e) for e in range(1, world + 1) if world % e == 0]
        else:
            most = min(MAX_WORLD, max(8, 2 * (ep or 1) * (tp or 1)))
            found = [
                (e, t)
                for e in ([ep] if ep else (2, 1, 3, 4, 8))
                for t in ([tp] if tp else (1, 1, 2, 2, 3, 4))
                if 1 < e * t <= most
            ]
        return [
            (e, t) for e, t in found if ep in (None, e) and tp in (None, t) and (e == 1 or self.supports.expert_map)
        ]

    def bytes_for(self, case: Case) -> int:
        return max(peak_bytes(case, device_type) for device_type in self.device_types)

    @functools.cached_property
    def options(self) -> dict[str, Sequence[Any]]:
        """What is drawn for each field of `_kinds`: its declared draws, as far as the target takes them."""
        found: dict[str, Sequence[Any]] = {}
        for name in _kinds(self.supports.stage):
            declared = FIELDS[name]
            taken = getattr(self.supports, declared.supports) if declared.supports else True
            if isinstance(taken, tuple):
                own = [each for each in taken if each not in declared.draws] * _ODDS_OF_OWN
                found[name] = [each for each in declared.draws if each in taken] + own
                if declared.is_rare and declared.draws[0] in taken:
                    found[name] = [declared.draws[0]] * (2 * len(found[name]) - 3) + [*found[name]]
            else:
                found[name] = declared.draws if taken else declared.draws[:1]
        return found

    @functools.cached_property
    def smallest(self) -> Case:
        """The case that every draw starts from. It raises if the pins, the target and the memory allow none."""
        pins, supports, reason = self.pins, self.supports, ""
        start = {name: getattr(supports, FIELDS[name].supports)[0] for name in LISTED}
        start_sizes = {"tokens": min(pins.tokens, default=1), "experts": pins.fields.get("top_k", 1)}
        needs_one = pins.rank is not None or supports.stage == "lora"
        adapters = {"ranks": (pins.rank or 1,) * (needs_one if pins.slots is None else pins.slots)}
        split = {"split": Split(pins.ep or 1, pins.tp or 1) if pins.splits else None}
        if self.processes and not self.shapes(self.processes):
            raise InputError(f"no split of {self.processes} ranks has the pinned --ep and --tp, and suits the target")
        for weight_format in supports.weight_formats:
            changes = start | {"weight_format": weight_format} | unused_fields(supports.stage)
            changes |= start_sizes | adapters | split | pins.fields | {"stage": supports.stage}
            try:
                case = self.suited(Case(1, 1, 1, 1, 1), changes)
            except InputError as error:
                reason = reason or str(error)
                continue
            if refusal := supports.refusal(case):
                reason = refusal
            elif (needed := self.bytes_for(replace(case, tokens=max(pins.tokens, default=1)))) > self.memory:
                reason = f"it needs {format_bytes(needed)}, and --memory leaves a case {format_bytes(self.memory)}"
            else:
                return case
        raise InputError(f"no case has the pinned values and suits the target: {reason}")


@functools.cache
def _kinds(stage: str) -> list[str]:
    """The fields that are drawn before any size."""
    drawn = [name for name, each in FIELDS.items() if each.draws and each.role != "data"]
    return [name for name in drawn if name not in unused_fields(stage)]


def _work(case: Case) -> tuple[int, ...]:
    T, H, I, E, k = sum((case.tokens, *case.calls)), case.hidden, case.intermediate, case.experts, case.top_k
    split, rank = case.split or Split(), case.rank
    if case.stage in ("route", "align"):
        return T * k * E * (case.slots + 1), E, 1, T * k, 1
    width = k * I + case.shared_intermediate
    groups = min(E * (case.slots + 1), T * k) * split.tp * (1 + case.relations) + case.slots * split.world
    padding = E * H // _PADDING_DISCOUNT if case.stage == "masked" else 0
    products, groups = (each * case.passes for each in (T * H * width, groups))
    return products, E * H * I, case.slots * E * rank * (H + I), T * max(k * H, width, padding), groups


class _Draft:
    """A case that grows by one choice at a time. A choice that does not fit gives way to the next smaller."""

    def __init__(self, space: Space, pick: Pick, scale: str, watch_memory: bool) -> None:
        self._space, self._pick, self._scale, self.case = space, pick, scale, space.smallest
        self._supports, self._pins, self._watch_memory = space.supports, space.pins, watch_memory
        # Pins and a target's multiples may by themselves be past the scale's limits.
        tokens = max(self._pins.tokens, default=8)
        pinned = self.case.at_stage(self.case.stage, tokens=tokens, ranks=self.case.ranks or (8,))
        self._limits = [max(limit, 8 * least) for limit, least in zip(_WORK[scale], _work(pinned), strict=True)]

    def finish(self) -> Case:
        self._choose_kinds()
        if self._scale == "thin":
            self._choose_thin_sizes()
        elif self._scale not in ("model", "huge") or not self._choose_real_size():
            self._choose_ranks()
            self._choose_sizes()
        self._choose_details()
        return self.case

    def _choose_kinds(self) -> None:
        if self._pins.tokens:
            self._try(tokens=self._pick("tokens", self._pins.tokens))
        for name in _kinds(self.case.stage):
            self._choose(name, self._space.options[name])
        formula = FORMULAS.get(self.case.activation)
        if formula and formula.settings and self._supports.activation_parameters:
            self._choose("activation_parameters", ((), *formula.settings))

    def _choose_thin_sizes(self) -> None:
        """Just past the tokens at which an engine starts another chunk, and so narrow that they cost little."""
        for name in ("hidden", "intermediate"):
            self._choose_size(name, (16, 8, 16, 17))
        self._choose_size("experts", (2, 3, 8), self._with_experts)
        self._choose_size("tokens", [chunk + more for chunk in CHUNK_TOKENS for more in (1, 3, 17, 130)])
        self._choose_size("top_k", (1, 2))
        if self._pins.slots is None and self._pick("adapters", (False, True)):
            self._try(ranks=(self._pins.rank or 4,) * 2)

    def _choose_real_size(self) -> bool:
        if self._scale == "huge":
            shape = self._pick("shape", _HUGE)
            changes = dict(zip(("tokens", "hidden", "intermediate", "experts", "top_k"), shape, strict=True))
            fits = self._try(**changes, routing="hot")
        else:
            real = vars(PRESETS[self._pick("preset", tuple(PRESETS))].case(self.case.tokens))
            sizes = {name: real[name] for name in ("hidden", "intermediate", "experts", "top_k")}
            kinds = {name: real[name] for name in ("weight_format", "activation", "bias")}
            if fits := self._try(**sizes, **kinds) or self._try(**sizes):
                self._choose_size("tokens", (*_TOKENS, *_LARGER[:3]))
        if fits:
            self._choose_adapters()
        else:
            self._limits = list(map(min, self._limits, _WORK["medium"]))
        return fits

    def _choose_ranks(self) -> None:
        """Whether the case is a whole layer, one rank's part, or all the ranks; and what calls follow the first."""
        processes = self._space.processes
        plans = [] if self._pins.splits else ["one call"] * 4 + ["relations", "sequence", "one rank"]
        plans += ["split"] * 2 * bool(self._space.shapes())
        plan = self._pick("plan", plans + ["processes"] * len(plans) * bool(processes))
        if plan == "relations":
            self._try(relations=True)
        elif plan == "sequence":
            self._try(calls=(self.case.tokens,))
        elif plan == "one rank":
            size = self._pick("tp", (1, 1, 2, 4))
            self._try(tp_size=size, tp_rank=self._pick("tp_rank", range(size)))
            if self._pins.ep is None:
                self._try(local_experts=(0,))
        elif plan != "one call":
            split = Split(*self._pick("split", self._space.shapes(processes * (plan == "processes"))))
            if split.world == processes:
                split = replace(split, transport=self._pick("transport", ("all-reduce", "all-to-all")))
            self._try(split=split)
            if split.tp > 1 and self._supports.sharded_adapters and self._pick("sharded", (False, True)):
                self._try(split=replace(split, sharded_adapters=True), ranks=self.case.ranks or (self._pins.rank or 1,))

    def _choose_sizes(self) -> None:
        without_matmul = self.case.stage in ("route", "align", "activate", "combine")
        larger = _LARGER if self._scale not in ("tiny", "small") or without_matmul else ()
        widths = self._supports.widths or (*_WIDTHS, *larger)
        # Widths first go to a size at which errors can be told apart. Then each size in turn has first call.
        for name in (name for name in ("hidden", "intermediate") if name not in self._pins.fields):
            self._try(**{name: 32})
        steps = [
            lambda: self._choose_size("tokens", (*_TOKENS, *larger, *dispatch_tokens(self.case))),
            lambda: self._choose_size("hidden", widths),
            self._choose_experts,
            lambda: self._choose_size("intermediate", widths),
            self._choose_adapters,
        ]
        if self._scale != "tiny":  # leave some of the room to each, or the first would take it all
            self._try(tokens=16, experts=4, top_k=2)
        first = self._pick("first size", range(len(steps)))
        for step in steps[first:] + steps[:first]:
            step()

    def _choose_details(self) -> None:
        case, light = self.case, self._scale in ("model", "huge", "thin")
        if self._scale != "huge":
            self._choose("routing", FIELDS["routing"].draws)
        self._choose_values([each for each in FIELDS["values"].draws if not light or each in VALUES[:3]])
        if self._supports.shared_expert and (case.shared_gate or self._pick("shared", RARELY)):
            self._choose_size("shared_intermediate", (case.intermediate, 2 * case.intermediate, 32, 48))
        if case.calls:
            lengths = self._pins.tokens or (case.tokens, 0, 1, 2 * case.tokens + 1, case.tokens // 2, 17, 65)
            calls = tuple(self._pick(f"call {n}", lengths) for n in range(self._pick("calls", (1, 2, 3))))
            self._try(calls=calls)
        self._place_experts()
        if case.backward:
            self._choose("strided_gradient", RARELY)
        if self._pick("past a limit", (False,) * 31 + (True,)):
            self._go_past_a_limit()
        self._try(seed=self._pick("seed", _SEEDS))

    def _choose_values(self, options: Sequence[str]) -> None:
        """Few cases are plain enough for an exact probe, so the case gives up its other features for one."""
        if "values" not in self._pins.fields and not self._try(values=(values := self._pick("values", options))):
            if values == "exact" and not self.case.split:
                self._try(values=values, **{name: DEFAULTS[name] for name in _NOT_IN_PROBES})

    def _choose_experts(self) -> None:
        limit = self._supports.max_experts
        self._choose_size("experts", (*_EXPERTS, *([limit] if limit else ())), self._with_experts)
        self._choose_size("top_k", _TOP_K)

    def _with_experts(self, experts: int) -> dict[str, Any]:
        return {"experts": experts, "top_k": min(self.case.top_k, experts)}

    def _choose_adapters(self) -> None:
        pins, least = self._pins, max(self.case.ranks, default=self._pins.rank or 1)
        if pins.slots is None:
            self._choose_size(
                "slots", [n for n in _SLOTS if n or pins.rank is None], lambda slots: {"ranks": (least,) * slots}
            )
        if not (slots := self.case.slots):
            return
        if pins.rank is None and self.case.stage != "align":
            tp = self.case.tp  # a rank of that leaves each shard one
            self._choose_size("rank", (*_RANKS, *[tp] * 6 * (tp > 1)), lambda rank: {"ranks": (rank,) * slots})
            if slots > 1 and self._pick("mixed ranks", (False, True)):
                largest, where = self.case.rank, self._pick("largest slot", range(slots))
                others = [rank for rank in _RANKS if rank <= largest]
                self._try(ranks=[largest if s == where else self._pick(f"rank {s}", others) for s in range(slots)])
        if self._pick("any disabled", RARELY):
            self._try(disabled=(self._pick("disabled", range(slots)),))
        self._choose("assignment", FIELDS["assignment"].draws)

    def _place_experts(self) -> None:
        case, E = self.case, self.case.experts
        ep = case.split.ep if case.split else 0 if case.local_experts is None else self._pick("ep", (2, 3, 4))
        if ep < 2:
            return
        how = self._pick("placement", ("contiguous", "round-robin", "uneven", "arbitrary", "empty rank"))
        salt = self._pick("salt", _SEEDS) if how == "arbitrary" else 0
        owner: dict[str, Callable[[int], int]] = {
            "round-robin": lambda e: e % ep,
            "uneven": lambda e: ep * e * e // (E * E),
            "arbitrary": lambda e: (e + salt) ** 3 * 2654435761 % 65537 % ep,
            "empty rank": lambda e: 1 + (ep - 1) * e // E,
        }
        split = replace(case.split or Split(ep), owners=tuple(map(owner[how], range(E))) if how in owner else ())
        if case.split:
            self._try(split=split)
        else:
            local = split.local_experts(E, self._pick("ep_rank", range(ep)))
            self._try(local_experts=local[:: -1 if how == "arbitrary" else 1])

    def _go_past_a_limit(self) -> None:
        """One more than the target declares, in a case that is otherwise small."""
        supports = self._supports
        options: list[dict[str, Any]] = []
        if supports.max_experts is not None:
            options.append({"experts": supports.max_experts + 1})
        if supports.max_slots is not None:
            options.append({"ranks": (1,) * (supports.max_slots + 1)})
        if supports.max_rank is not None and supports.max_slots != 0:
            options.append({"ranks": (supports.max_rank + 1,)})
        if options:
            before, self.case, self._limits = self.case, self._space.smallest, list(_WORK["medium"])
            for plain in ({"tokens": 40}, {"hidden": 32}, {"intermediate": 32}, {"routing": "hot"}):
                self._try(**plain)
            if not self._try(**self._pick("limit", options), past_limit=True):
                self.case = before

    def _choose(self, name: str, options: Sequence[Any]) -> None:
        if name not in self._pins.fields:
            self._try(**{name: self._pick(name, options)})

    def _choose_size(
        self, name: str, options: Sequence[int], changes: Callable[[int], dict[str, Any]] | None = None
    ) -> None:
        if name in self._pins.fields or (name == "tokens" and self._pins.tokens):
            return

        def attempt(sizes: Iterable[int]) -> bool:
            return any(self._try(**(changes(size) if changes else {name: size})) for size in sizes)

        # A second choice among the smaller ones, or all that do not fit would pile up just below the limit.
        for turn in (name, f"{name} again", f"{name} once more"):
            if not options or attempt([size := self._pick(turn, options)]):
                return
            options = [each for each in options if each < size]
        attempt(sorted(set(options) - {0}, reverse=True))

    def _try(self, **changes: Any) -> bool:
        if all(getattr(self.case, name) == value for name, value in changes.items()):
            return True
        try:
            case = self._space.suited(self.case, changes)
        except InputError:
            return False
        if not self._pins.hold_for(case) or self._supports.refusal(case) or case.top_k < changes.get("top_k", 1):
            return False
        if any(work > limit for work, limit in zip(_work(case), self._limits, strict=True)):
            return False
        if self._watch_memory and self._space.bytes_for(case) > self._space.memory:
            return False
        self.case = case
        return True
