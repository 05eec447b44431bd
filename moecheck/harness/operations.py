"""The built-in operations: where each gets its problem, what it returns, and who judges that."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck import oracle, reference
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.masked import MaskedProblem
from moecheck.core.operation import Batching, Operation, Output
from moecheck.core.precision import Precision
from moecheck.core.stages import ProjectProblem, RouteProblem, Stage
from moecheck.core.target import Target
from moecheck.inputs import stage_inputs
from moecheck.inputs.building import build
from moecheck.oracle import Verdict
from moecheck.oracle.block import expect_block
from moecheck.oracle.masked import MaskedExpectation
from moecheck.oracle.sampled import expect_any_size

_BY_TOKEN = (Output("output", ("token", "column")),)
_BY_PAIR = (Output("output", ("token", "pair", "column")),)
_TOKEN_FIELDS = ("v", "gate", "up", "outputs", "topk_ids", "topk_weights", "token_slot")  # of the stages' problems
_ROUTING = (Output("topk_ids", ("token", "pair")), Output("topk_weights", ("token", "pair")))
_ALIGNMENT = (
    Output("sorted_ids", ("slot", "position"), is_unique=False),
    Output("block_experts", ("slot", "block"), is_unique=False),
    Output("padded_count", ("slot",)),
)


def _judge_route(p: RouteProblem, output: Any, precision: Precision) -> Verdict:
    dtype = p.logits.dtype if "routing_weight" in precision.rounds else torch.float32
    verdict = oracle.judge_routing(**vars(p), topk_ids=output[0], topk_weights=output[1], dtype=dtype)
    return replace(verdict, cause=verdict.test and f"router {verdict.test}")


def _select(p: Any, tokens: Tensor) -> Any:
    if hasattr(p, "select"):
        return p.select(tokens)
    by_token = {name: value for name, value in vars(p).items() if name in _TOKEN_FIELDS and isinstance(value, Tensor)}
    return replace(p, **{name: value[tokens] for name, value in by_token.items()})


def _local_rows(p: ProjectProblem, output: Tensor) -> list[Tensor]:
    return [output.masked_fill(reference.local_ids(p.topk_ids, p.expert_map)[:, :, None] < 0, 0)]


_IN_ROWS = Batching(_select, lambda _, output: [output] if isinstance(output, Tensor) else list(output))
_IN_SLABS = Batching(
    lambda p, rows: MaskedProblem.of(p.valid_rows().select(rows)), lambda p, output: [output[~p.padding]]
)


def _from_stage(
    stage: Stage, outputs: tuple[Output, ...] = (), reference: str = "", batching: Batching | None = _IN_ROWS
) -> Operation:
    def expect(problem: Any, precision: Precision) -> Callable[..., Verdict]:
        def judge(output: Any, **_: bool) -> Verdict:
            if not isinstance(verdict := stage.judge(problem, output, precision), Verdict):
                got = f"{verdict!r:.60}"
                raise InputError(f"the judge of the {stage.name} stage must return a moecheck.Verdict; got {got}")
            return verdict

        return judge

    return Operation(stage.name, outputs, stage.problem, expect, reference, batching)


OPERATIONS = {
    each.name: each
    for each in (
        Operation(
            "layer", _BY_TOKEN, build, lambda p, precision: expect_any_size(p, precision).judge, "layer", _IN_ROWS
        ),
        _from_stage(Stage("route", stage_inputs.route_problem, _judge_route), _ROUTING, "route"),
        _from_stage(
            Stage("align", stage_inputs.align_problem, lambda p, output, _: oracle.judge_alignment(p, output)),
            _ALIGNMENT,
            "align",
            batching=None,
        ),
        _from_stage(Stage("lora", stage_inputs.lora_problem, oracle.judge_lora), _BY_PAIR, "adapter_terms"),
        _from_stage(
            Stage("project", stage_inputs.project_problem, oracle.judge_projection),
            _BY_PAIR,
            "project_pairs",
            Batching(_select, _local_rows),
        ),
        _from_stage(Stage("activate", stage_inputs.activate_problem, oracle.judge_activation), _BY_TOKEN, "activate"),
        _from_stage(
            Stage("combine", stage_inputs.combine_problem, oracle.judge_combination), _BY_TOKEN, "combine_local"
        ),
        Operation(
            "block",
            _BY_TOKEN,
            stage_inputs.block_problem,
            expect=lambda p, precision: expect_block(p, precision).judge,
            reference="block",
            batching=_IN_ROWS,
            later_problem=stage_inputs.later_block,
        ),
        Operation(
            "masked",
            (Output("output", ("expert", "token", "column")),),
            stage_inputs.masked_problem,
            expect=lambda p, precision: MaskedExpectation(p, precision).judge,
            reference="masked_experts",
            batching=_IN_SLABS,
            later_problem=stage_inputs.later_masked,
        ),
    )
}


def operation_of(target: Target, case: Case) -> Operation:
    own = getattr(target, "stage", None)
    return _from_stage(own, batching=None) if isinstance(own, Stage) else OPERATIONS[case.stage]
