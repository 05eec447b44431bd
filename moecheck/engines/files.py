"""The problem that an engine's call should have been, from the checkpoint and the adapters' files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.case import DTYPES, MAX_SLOTS, Case
from moecheck.core.case_parts import AdapterFile
from moecheck.core.dtypes import dtype_name
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Problem
from moecheck.engines.calls import EngineCall
from moecheck.inputs.adapter_folder import AdapterFolder
from moecheck.inputs.adapters import StoredAdapter
from moecheck.inputs.building import build
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.experts import StoredExperts, moe_layers

_MOST_WEIGHTS = 2**28  # read at once, unless one token's experts have more


class ModelFiles:
    """Nothing is held between calls but names and shapes."""

    def __init__(self, checkpoint: str, adapters: Sequence[AdapterFile]) -> None:
        """The adapters' `layer` is ignored. Files that cannot be used are refused here, before any model runs."""
        if len(adapters) > MAX_SLOTS:
            raise InputError(f"at most {MAX_SLOTS} adapters can be watched; got {len(adapters)}")
        self.adapters, self._checkpoint = tuple(adapters), Checkpoint(checkpoint)
        self.layers = moe_layers(self._checkpoint)
        self._adapted = [AdapterFolder(each.path).expert_layers() for each in adapters]
        for file, layers in zip(adapters, self._adapted, strict=True):
            if strays := sorted(layers - set(self.layers)):
                raise InputError(f"{file.path} adapts experts in layer {strays[0]}, where {checkpoint} has none")
        for layer in {self.layers[0], *map(min, self._adapted)}:
            self._case(layer, "float32")

    def adapters_in(self, layer: int) -> list[int]:
        """Those that change this layer's experts. They are its problems' slots, in this order."""
        return [number for number, layers in enumerate(self._adapted) if layer in layers]

    def samples(self, call: EngineCall, most_tokens: int) -> Iterator[Tensor]:
        """Sets of tokens whose experts fit into memory together. Every adapter of the call has a token in one."""
        case = self._case(call.layer, "float32")
        most_experts = _MOST_WEIGHTS // ((2 + case.gated) * case.hidden * case.intermediate)
        wanted, kinds = _spread_by_adapter(call.adapters.cpu(), most_tokens), call.adapters.tolist()
        while wanted:
            chosen: list[int] = []
            experts: set[int] = set()
            for token in wanted:
                more = experts | set(call.topk_ids[token].tolist())
                if not chosen or len(more) <= most_experts:
                    chosen, experts = [*chosen, token], more
            yield torch.tensor(sorted(chosen), device=call.x.device)
            wanted = [token for token in wanted if kinds[token] not in {kinds[each] for each in chosen}]

    def problem(self, call: EngineCall, tokens: Tensor) -> Problem:
        """With only those tokens, and only their experts."""
        if dtype_name(call.x.dtype) not in DTYPES:
            raise InputError(f"the experts' input is {call.x.dtype}, and only {', '.join(DTYPES)} can be judged")
        case, ids = self._case(call.layer, dtype_name(call.x.dtype)), call.topk_ids[tokens].int()
        if call.x.shape[1] != case.hidden or int(ids.max()) >= case.experts:
            raise InputError(
                f"the checkpoint has {case.experts} experts with H = {case.hidden}, and the model has others"
            )
        p = build(replace(case, local_experts=tuple(ids[ids >= 0].unique().tolist())), call.x.device)
        slots = torch.full_like(call.adapters[tokens], -1)
        for slot, number in enumerate(self.adapters_in(call.layer)):
            slots[call.adapters[tokens] == number] = slot
        weights = call.topk_weights[tokens].float()
        p = replace(p, x=call.x[tokens], topk_ids=ids, topk_weights=weights, token_slot=slots.int())
        stored, rules = StoredExperts.find(self._checkpoint, call.layer), call.input_rules
        if rules and rules[0].has_given_scale and rules[0].name == stored.input_rule:
            rules = stored.static_input_rules()
        return with_inputs(replace(p, weight_on_input=call.weight_on_input), rules)

    def _case(self, layer: int, dtype: str) -> Case:
        case = StoredExperts.find(self._checkpoint, layer).case(1, dtype=dtype)
        files = tuple(replace(self.adapters[number], layer=layer) for number in self.adapters_in(layer))
        return replace(case, adapters=files, ranks=tuple(StoredAdapter(file, case).rank for file in files))


def with_inputs(p: Problem, rules: Sequence[InputQuantization] | None) -> Problem:
    """A scale for the whole batch cannot be followed on a sample of it. With FP8 weights it counts as noise."""
    if rules is None:
        return p
    if rules[0].scaling != "tensor":
        return p.with_input_quantization(*rules)
    if rules[0].codes != "fp8":
        raise InputError(f"the inputs are quantized by {rules[0].name}, which needs the whole batch to be judged")
    return replace(p, fp8_activations=p.up.format == "fp8")


def _spread_by_adapter(adapters: Tensor, count: int) -> list[int]:
    """Tokens from the last to the first of each adapter, with the adapters in turn."""
    kinds = adapters.unique().tolist()
    places = []
    for kind in kinds:
        own = torch.where(adapters == kind)[0]
        evenly = torch.linspace(len(own) - 1, 0, min(len(own), max(1, count // len(kinds)))).round().long()
        places += list(enumerate(own[evenly].tolist()))
    return [token for _, token in sorted(places)]
