"""From the options of `moecheck check` to its cases."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

from moecheck.core.case import BACKWARD_FLAGS, DEFAULTS, MAX_SLOTS, STAGES, Case, size_step, unused_fields
from moecheck.core.case_parts import AdapterFile, Split
from moecheck.core.chunks import CHUNK_TOKENS
from moecheck.core.conditions import holds
from moecheck.core.errors import InputError
from moecheck.core.formats import find_format
from moecheck.core.formats.fp8 import FP8_FORMATS
from moecheck.core.input_quantization import RULES, UNQUANTIZED
from moecheck.core.pins import Pins
from moecheck.core.resizing import Resizer
from moecheck.core.supports import Supports
from moecheck.inputs.presets import find_preset
from moecheck.runs.declared import Trait, declared_cases
from moecheck.runs.standard import at_stage, standard_cases

ALL_LAYERS: Final = "all"
Layers = tuple[int, ...] | Literal["all"]

_MODEL_TOKENS = {"cpu": (1, 4), "cuda": (1, 16, 1024)}
_TRAINING_TOKENS = 9
_MODEL_RANKS = (16,) * 6
_OF_GROUPS = ("group_size", "zero_points")
_CHANGE_A_PROBE = ("activation", "top_k", "weight_format", "input_quantization", *_OF_GROUPS)


@dataclass(frozen=True)
class Plan:
    cases: tuple[Case, ...]
    notes: tuple[str, ...] = ()  # where the values come from
    covers_all: bool = False  # whether it is meant to have everything that the target declares
    input_rule: str = UNQUANTIZED  # how the checkpoint says that its inputs are quantized

    def is_meant_to_cover(self, feature: Trait) -> bool:
        return self.covers_all or any(holds(feature.condition, case) for case in self.cases)


def plan(
    pins: Pins,
    device_type: str,
    model: str | None = None,
    layers: Layers = (),
    prompt: str | None = None,
    supports: Supports | None = None,
    adapters: Sequence[str] = (),
    lora_a_side: str | None = None,
    lora_b_layout: str | None = None,
) -> Plan:
    """The standard cases are resized to fit `supports`, as far as the pins let them. Those that it implies follow."""
    preset = find_preset(model) if model and not os.path.isfile(os.path.join(model, "config.json")) else None
    stage = supports.stage if supports else "layer"
    if (prompt is not None or (layers and not adapters)) and (preset or not model):
        raise InputError("--layer and --prompt need --model with a checkpoint: a folder or a hub id")
    if adapters and (not model or pins.slots is not None or pins.rank is not None):
        raise InputError("--adapter needs --model, and sets the slots and ranks itself")
    if adapters and preset and preset.activation == "swiglu_oai" and not preset.interleaves:
        raise InputError(f"--adapter needs the checkpoint of {model}: with a preset it would be read as gpt-oss's")
    if lora_b_layout is not None and not adapters:
        raise InputError("--lora-b-layout needs --adapter")
    if stage in STAGES and (adapters or (model and not preset)):
        raise InputError(f"the {stage} stage is judged on generated values: --model can only be a preset")
    tokens = pins.tokens or _MODEL_TOKENS[device_type]
    if not model:
        standard = moved_standard_cases(standard_cases(stage, pins.backward), pins, supports)
        declared = declared_cases(supports, pins) if supports else ()
        return Plan(tuple(dict.fromkeys((*standard, *declared))), covers_all=True)
    if preset:
        resized = pins.fields.keys() & {"hidden", "intermediate", "experts", "top_k"}
        note = f"{model} at {'the pinned sizes' if resized else 'full size'}, with generated values"
        note += f"; left out: {preset.left_out}" if preset.left_out else ""
        base = Plan(tuple(preset.case(T, ranks=_MODEL_RANKS) for T in tokens), (note,))
    else:
        base = _from_checkpoint(model, layers, prompt, tokens if pins.tokens or prompt is None else (), adapters)
    if adapters:
        files = [AdapterFile(path, 0, lora_a_side, lora_b_layout) for path in adapters]
        base = _with_files(base, files, layers, more_tokens=not pins.tokens and prompt is None)
    cases = dict.fromkeys(each for case in base.cases for each in _pinned(case, pins, stage))
    if pins.backward and not pins.splits:  # a training loop's further passes, on few tokens
        most = max(cases, key=lambda case: case.tokens)
        few = min(most.tokens, _TRAINING_TOKENS)
        cases[replace(most, tokens=few, calls=(few,))] = None
    if supports:
        cases = dict.fromkeys(_on_model(case, supports, pins, base.input_rule) for case in cases)
    other_rules = {case.input_quantization for case in cases if case.source} - {UNQUANTIZED, base.input_rule}
    uncalibrated = [name for name in sorted(other_rules) if RULES[name].has_given_scale]
    notes = (f"the checkpoint has no scales for {name} inputs, so fixed ones are used" for name in uncalibrated)
    return replace(base, cases=tuple(cases), notes=(*base.notes, *notes))


def moved_standard_cases(chosen: Sequence[Case], pins: Pins, supports: Supports | None) -> tuple[Case, ...]:
    stage = supports.stage if supports else "layer"
    cases = dict.fromkeys(each for case in chosen for each in _pinned(_fitted(case, pins), pins, stage))
    return tuple(dict.fromkeys(_within(case, supports, pins) for case in cases) if supports else cases)


def _on_model(case: Case, supports: Supports, pins: Pins, own_rule: str) -> Case:
    """Only generated adapters and scales, and how inputs are quantized, are ours to change. The checkpoint's own rule
    is tried before the target's others."""
    rules = () if "input_quantization" in pins.fields else (own_rule, *supports.input_quantizations)
    for rule in dict.fromkeys((case.input_quantization, *rules)):
        with contextlib.suppress(InputError):
            moved = _with_suitable_adapters(replace(case, input_quantization=rule), supports, pins)
            if not supports.refusal(moved):
                return moved
    return case


def _with_suitable_adapters(case: Case, supports: Supports, pins: Pins) -> Case:
    takes_fp8 = case.weight_format in FP8_FORMATS and case.input_quantization == UNQUANTIZED
    options: list[dict[str, Any]] = [{}, {"fp8_activations": takes_fp8}]
    if case.storage.has_global_scales and case.source is None:
        options.append({"equal_global_scales": True})
    if not case.adapters and pins.slots is None:
        options.append({"ranks": case.ranks[: supports.max_slots]})
    if not case.adapters and pins.slots is None and supports.one_adapter:
        options.append({"ranks": case.ranks[:1]})
    if supports.one_adapter:
        options.append({"assignment": "single"})
    if not case.adapters and case.stage == "layer":
        options.append({"shared_a": supports.shared_a})
    for count in range(1, len(options) + 1):
        with contextlib.suppress(InputError):
            moved = replace(case, **{name: value for each in options[:count] for name, value in each.items()})
            if not supports.refusal(moved):
                return moved
    return case


def _within(case: Case, supports: Supports, pins: Pins) -> Case:
    """A case that is there for an opt-in, or that would need a pin changed, stays as it is and is skipped."""
    changes: dict[str, Any] = {"bias": case.bias and supports.bias}
    if case.dtype not in supports.dtypes:
        changes["dtype"] = supports.dtypes[case.tokens % len(supports.dtypes)]
    if case.gated and case.activation not in supports.activations:
        changes["activation"] = supports.activations[case.tokens % len(supports.activations)]
    if case.weight_format in Supports().weight_formats and case.weight_format not in supports.weight_formats:
        changes["weight_format"] = supports.weight_formats[0]
    if case.storage.has_groups and case.group_size not in supports.group_sizes:
        changes["group_size"] = supports.group_sizes[case.tokens % len(supports.group_sizes)]
    rules: list[dict[str, Any]] = [{"input_quantization": name} for name in supports.input_quantizations]
    if case.input_quantization == UNQUANTIZED and UNQUANTIZED not in supports.input_quantizations:
        changes |= rules[case.tokens % len(rules)]
    if case.indices == "int32":
        changes["indices"] = supports.indices[0]
    experts = min(case.experts, supports.max_experts or case.experts)
    ranks = tuple(min(rank, supports.max_rank or rank) for rank in case.ranks[: supports.max_slots])
    changes |= {"experts": experts, "top_k": min(case.top_k, experts), "ranks": ranks}
    changes["disabled"] = tuple(slot for slot in case.disabled if slot < len(ranks))
    if case.split and not ranks:
        changes["split"] = replace(case.split, sharded_adapters=False)
    changes["local_experts"] = case.local_experts and tuple(e for e in case.local_experts if e < experts)
    ways_round: list[dict[str, Any]] = [{}, {"bias": False}, {"dtype": supports.dtypes[0]}, {"local_experts": None}]
    if UNQUANTIZED not in supports.input_quantizations:
        ways_round += rules
    for more in ways_round:
        with contextlib.suppress(InputError):
            wanted = {name: value for name, value in (changes | more).items() if name not in unused_fields(case.stage)}
            moved = Resizer(supports, pins).suited(case, wanted)
            if pins.hold_for(moved) and not supports.refusal(moved):
                return moved
        if not supports.excludes:
            break
    return case


def _from_checkpoint(
    model: str, layers: Layers, prompt: str | None, tokens: tuple[int, ...], adapters: Sequence[str]
) -> Plan:
    # These import torch, which the command otherwise leaves to its worker.
    from moecheck.inputs.capture import tokenize
    from moecheck.inputs.checkpoint import Checkpoint
    from moecheck.inputs.experts import StoredExperts, moe_layers, routers_without_experts

    checkpoint = Checkpoint(model)
    if prompt is not None:
        length = len(tokenize(checkpoint, prompt))
        if max(tokens, default=0) > length:
            raise InputError(f"the prompt has {length} tokens, fewer than the {max(tokens)} asked for")
        tokens = tokens or (length,)
    if layers == ALL_LAYERS and checkpoint.lack:
        raise InputError(f"--layer all cannot be met: {checkpoint.lack}")
    if layers == ALL_LAYERS and (routers := routers_without_experts(checkpoint)):
        raise InputError(f"--layer all cannot be met: {model} has {routers[0]}, but no experts in that layer")
    present = moe_layers(checkpoint)
    available = _adapted_layers(adapters) if adapters else present
    chosen, doubts = _chosen_layers(layers, available), []
    if extra := [layer for layer in available if layer not in present]:
        where = f"layer{'s' * (len(extra) > 1)} {', '.join(map(str, extra))}"
        doubts.append(f"the adapter has experts in {where}, and {model} has none there: it may be for another model")
        if set(extra) & set(chosen):
            raise InputError(doubts[0])
    stored = [StoredExperts.find(checkpoint, layer) for layer in chosen]
    notes = [stored[0].describe()]
    if len(stored) > 1:
        notes.append(f"and the experts of layer{'s' * (len(stored) > 2)} {', '.join(map(str, chosen[1:]))}")
    notes += doubts
    notes += dict.fromkeys(caveat for each in stored for caveat in each.caveats())
    inputs = "generated inputs" if prompt is None else "activations and routing captured from the prompt"
    notes.append(f"{inputs}{'; generated adapters' * (not adapters)}; routed experts only")
    cases = tuple(each.case(T, prompt, ranks=_MODEL_RANKS) for each in stored for T in tokens)
    rule = next((each.input_rule for each in stored if each.input_rule in RULES), UNQUANTIZED)
    return Plan(cases, tuple(notes), input_rule=rule)


def _chosen_layers(layers: Layers, available: Sequence[int]) -> Sequence[int]:
    return available if layers == ALL_LAYERS else layers or available[:1]


def _adapted_layers(paths: Sequence[str]) -> list[int]:
    from moecheck.inputs.adapter_folder import AdapterFolder

    if layers := set.intersection(*(AdapterFolder(path).expert_layers() for path in paths)):
        return sorted(layers)
    raise InputError("there is no layer in which all the adapters have expert tensors")


def _with_files(base: Plan, files: Sequence[AdapterFile], layers: Layers, more_tokens: bool) -> Plan:
    """With `more_tokens`, the largest batch is raised to one that holds every adapter and a base token."""
    from moecheck.inputs.adapters import StoredAdapter

    paths = [file.path for file in files]
    if len(paths) > MAX_SLOTS:
        raise InputError(f"--adapter is given {len(paths)} times; the limit is {MAX_SLOTS}")
    cases, notes, most = [], dict.fromkeys(base.notes), max(case.tokens for case in base.cases)
    for case in base.cases:
        for layer in (case.source.layer,) if case.source else _chosen_layers(layers, _adapted_layers(paths)):
            stored = [StoredAdapter(replace(file, layer=layer), case) for file in files]
            notes |= dict.fromkeys(f"slot {slot}: {each.describe()}" for slot, each in enumerate(stored))
            slots = {"ranks": tuple(each.rank for each in stored), "adapters": tuple(each.file for each in stored)}
            tokens = max(most, len(paths) + 1) if more_tokens and case.tokens == most else case.tokens
            cases.append(replace(case, **slots, tokens=tokens, shared_a=all(each.shares_a for each in stored)))  # type: ignore[arg-type]
    return replace(base, cases=tuple(cases), notes=tuple(notes))


def _fitted(case: Case, pins: Pins) -> Case:
    """A standard case with the pinned fields, and with its other fields moved as far as the pins require."""
    values = {name: getattr(case, name) for name in ("hidden", "intermediate", "experts", "top_k", "weight_format")}
    if pins.fields.get("fp8_activations") and case.weight_format not in FP8_FORMATS:
        values["weight_format"] = "fp8-channel"
    if pins.fields.get("base_gradients"):
        values["weight_format"] = "plain"
    if pins.fields.keys() & _OF_GROUPS and not case.storage.has_groups:
        values["weight_format"] = "int4"
    values |= pins.fields
    if case.values == "exact" and (pins.slots or pins.fields.keys() & _CHANGE_A_PROBE):
        values["values"] = "unit"  # a probe is exact only as it was made
    if "top_k" not in pins.fields:
        values["top_k"] = min(values["top_k"], values["experts"])
    elif "experts" not in pins.fields:
        values["experts"] = max(values["top_k"], values["experts"])
    if (
        pins.ep
        or pins.tp
        or pins.slots is not None
        or pins.rank
        or set(pins.fields) - {"seed", "dtype", *BACKWARD_FLAGS}
    ):
        values["split"] = None  # a standard split fits only the sizes that it was made for
    tp = pins.tp or (1 if "intermediate" in pins.fields or pins.ep else case.tp_size)
    sizes = {"hidden": 1, "intermediate": tp}
    if not pins.fields.keys() & {"weight_format", *_OF_GROUPS}:
        if any(pins.fields.get(name, 0) % size_step(case.weight_format, parts) for name, parts in sizes.items()):
            values["weight_format"] = "plain"
    values = _with_dependents(case, values)
    now = vars(case) | values
    for name, parts in (sizes | {"shared_intermediate": tp}).items():
        if name not in pins.fields:
            step = size_step(now["weight_format"], parts, now["group_size"], now["input_quantization"])
            values[name] = now[name] + -now[name] % step
    if now["weight_format"] not in FP8_FORMATS or now["input_quantization"] != UNQUANTIZED:
        values["fp8_activations"] = False
    local = case.local_experts and tuple(e for e in case.local_experts if e < values["experts"])
    return replace(case, **values, local_experts=local, tp_size=tp, tp_rank=min(case.tp_rank, tp - 1))


def _with_dependents(case: Case, changes: dict[str, Any]) -> dict[str, Any]:
    """The settings of a weight format or an activation do not outlive it."""
    stale: list[str] = []
    if not find_format(changes.get("weight_format", case.weight_format)).has_groups:
        stale += _OF_GROUPS
    if changes.get("activation", case.activation) != case.activation:
        stale.append("activation_parameters")
    return {name: DEFAULTS[name] for name in stale} | changes


def _pinned(case: Case, pins: Pins, stage: str) -> Iterator[Case]:
    ranks = case.ranks
    if pins.slots is not None:
        ranks = ((ranks or _MODEL_RANKS) * MAX_SLOTS)[: pins.slots]
    if pins.rank is not None:
        ranks = (pins.rank,) * len(ranks)
    disabled = tuple(slot for slot in case.disabled if slot < len(ranks))
    case = replace(case, **_with_dependents(case, pins.fields), ranks=ranks, disabled=disabled)
    if pins.ep or pins.tp:
        case = replace(case, local_experts=None, tp_size=1, tp_rank=0)
    if pins.splits:
        case = replace(case, split=Split(pins.ep or 1, pins.tp or 1), relations=False, calls=())
    for tokens in pins.tokens or (case.tokens,):
        for each in at_stage(replace(case, tokens=tokens), stage):
            if stage != "layer" and not replace(pins, tokens=()).hold_for(each):
                raise InputError(f"an option pins something that the {stage} stage does not have")
            yield each


@functools.cache
def small_check_cases(supports: Supports, backward: bool = False) -> tuple[Case, ...]:
    """The cases of `check` without the thin ones, for which a planted fault's model has no room."""
    cases = plan(Pins.of(backward=backward), "cpu", supports=supports).cases
    return tuple(case for case in cases if case.tokens <= min(CHUNK_TOKENS))
