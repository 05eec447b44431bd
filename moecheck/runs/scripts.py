"""A failure as a script that needs only its engine, and a trial of that script."""

import contextlib
import inspect
import pprint
import re
import runpy
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from moecheck import reference
from moecheck.core import formulas
from moecheck.core.bare_call import BareCall
from moecheck.core.case import Case
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem
from moecheck.core.target import Target
from moecheck.harness.loading import load_target
from moecheck.inputs.building import build
from moecheck.oracle import expect
from moecheck.records.result import FAILURES, Result
from moecheck.runs.plain_formula import formula, is_right
from moecheck.system.spawning import ending, module_command

SCRIPT, TENSORS = "reproduce.py", "tensors.safetensors"
_MOST_WEIGHTS, _MOST_PAIRS, _TRIAL_SECONDS = 2**24, 2**14, 600
_SIGMAS = 6  # a token of one element passes these once in 10⁹ times, and a wider one still less often
_HEAD = f'''"""Compares one call of an engine's MoE kernels with the formula. It reads {TENSORS} from its own folder."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
'''
_MAIN = """
if __name__ == "__main__":
    saved = load_file(Path(__file__).with_name("{tensors}"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    given = {{name.removeprefix("engine."): each.to(device) for name, each in saved.items() if "engine." in name}}
    expected = formula(saved, functools.partial({activation}, **{parameters!r}), weight_on_input={weight_on_input})
    {start}
    output = {function}(given, SETTINGS)
    torch.ones((), device=device)  # raises if CUDA refused a launch, and the engine did not check
    sys.exit(0 if is_right(output, expected, saved["allowed"]) else 1)
"""


@dataclass(frozen=True)
class Trial:
    shows_it: bool
    output: str  # its last lines
    in_interpreter: bool


def write_script(target: Target, failure: Result, folder: Path) -> None:
    """Raises `Unsupported`, with the reason, if there can be none."""
    case = failure.case
    if not getattr(target, "bare_call", None):
        raise Unsupported("the target offers no call that is free of moecheck")
    if case.stage != "layer" or case.split or case.calls or case.relations:
        raise Unsupported("the failure needs several ranks or calls, or is of one stage")
    if failure.output:
        raise Unsupported("the failure is in a gradient")
    if case.experts * case.hidden * case.intermediate > _MOST_WEIGHTS or case.tokens * case.top_k > _MOST_PAIRS:
        raise Unsupported("the case is too large for a plain formula")
    if case.shared_intermediate or case.padded_tokens or case.activation not in formulas.ALL_ACTIVATIONS:
        raise Unsupported("the plain formula has no shared expert, no padding and no activation of a target's own")
    p = build(case)
    call = _bare_call(target, p, _failed_tactic(failure))
    tensors = _for_the_formula(p) | {f"engine.{name}": each for name, each in call.tensors.items()}
    expectation = expect(p, target.precision)
    unquantized = formula(tensors, p.activation.gating, p.weight_on_input)
    tensors["allowed"] = _SIGMAS * expectation.sigma.norm(dim=1) + (unquantized - expectation.truth).norm(dim=1)
    save_file({name: each.cpu().contiguous().clone() for name, each in tensors.items()}, folder / TENSORS)
    (folder / SCRIPT).write_text(_text(call, p))


def try_script(name: str, failure: Result, folder: Path) -> Trial:
    """In a new process. On a GPU that is plain Python, with none of moecheck loaded."""
    script, has_gpu = str(folder / SCRIPT), torch.cuda.is_available()
    command = [sys.executable, script] if has_gpu else module_command(__name__, name, failure.case.to_json(), script)
    try:
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return Trial(failure.status == "timeout", f"It had not ended after {_TRIAL_SECONDS} s.", not has_gpu)
    if ran.returncode < 0:
        return Trial(failure.status == "crash", f"It {ending(ran.returncode)}.", not has_gpu)
    if re.search("^(WRONG|RIGHT)", ran.stdout, re.MULTILINE):
        return Trial(failure.status == "fail" and ran.returncode == 1, _last_lines(ran.stdout, 9), not has_gpu)
    # Any other exception would be a fault of the script's.
    raised = re.findall(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w+)(?::|$)", ran.stderr, re.MULTILINE)
    is_the_same = any(kind in failure.signature.split() for kind in raised) or (
        failure.signature == "out of bounds" and "OutOfBounds" in ran.stderr
    )
    return Trial(is_the_same, _last_lines(ran.stderr, 4), not has_gpu)


def _failed_tactic(failure: Result) -> str:
    return next((name for name, status in (failure.tactics or {}).items() if status in FAILURES), "")


def _bare_call(target: Any, p: Problem, tactic: str = "") -> BareCall:
    return target.bare_call(p, **target.tactics.get(tactic, {}))


def _for_the_formula(p: Problem) -> dict[str, Tensor]:
    tensors = {
        "x": p.x,
        "experts": reference.local_ids(p.topk_ids, p.expert_map),
        "weights": p.topk_weights.double(),
        "slots": reference.token_slots(p.token_slot, p.slot_enabled),
    }
    for name, q in p.projections.items():
        parts = {"weight": q.dense(slice(None)), "bias": q.bias, "lora_a": q.lora_a, "lora_b": q.lora_b}
        tensors |= {f"{name}.{part}": each for part, each in parts.items() if each is not None}
    return tensors


def _text(call: BareCall, p: Problem) -> str:
    activation = p.activation.formula.function
    called = [vars(formulas)[name] for name in activation.__code__.co_names if name in formulas.FORMULAS]
    functions: list[Callable[..., Any] | None] = [call.start, *call.helpers, call.function, *called, activation]
    sources = map(inspect.getsource, dict.fromkeys(filter(None, [*functions, formula, is_right])))
    main = _MAIN.format(
        tensors=TENSORS,
        activation=activation.__name__,
        parameters=p.activation.parameters,
        weight_on_input=p.weight_on_input,
        start=f"{call.start.__name__}()" if call.start else "",
        function=call.function.__name__,
    )
    settings = f"SETTINGS = {pprint.pformat(call.settings, width=108, sort_dicts=False)}\n"
    return "\n\n".join([f"{_HEAD}\n{settings}", *sources, main.lstrip()])


def _last_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def _run_with_stand_ins(name: str, case_json: str, script: str) -> None:
    call = _bare_call(load_target(name), build(Case.from_json(case_json)))
    with (call.stand_ins or contextlib.nullcontext)():
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _run_with_stand_ins(*sys.argv[1:])
