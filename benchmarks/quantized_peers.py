"""Random cases of one kind of quantization on someone else's kernels. Each failure that no ledger has is printed.

python benchmarks/quantized_peers.py TARGET KIND [CASES [FIRST_SEED [EXPERTS]]]

A kind is a rule for the inputs, or a weight format with unquantized inputs. The cases are small enough for the
interpreter, and only a quarter of them may have adapters, which cost it the most. Few experts cost least.
"""

import json
import sys
from collections import Counter
from typing import Any

from moecheck.core.formats.base import WHOLE_ROW
from moecheck.core.input_quantization import RULES
from moecheck.core.pins import Pins
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import case_of_scale
from moecheck.harness.loading import is_built_in, load_target
from moecheck.harness.run_case import run_case
from moecheck.records.ledger import SHIPPED, Ledger
from moecheck.system.device import pick_device


def pinned(kind: str) -> dict[str, Any]:
    if kind not in RULES:
        return {"weight_format": kind, "input_quantization": "none"}
    if RULES[kind].codes != "int8":
        return {"input_quantization": kind}
    return {"input_quantization": kind, "weight_format": "int8", "group_size": RULES[kind].group or WHOLE_ROW}


def main(name: str, kind: str, cases: str = "300", first_seed: str = "0", experts: str = "") -> None:
    target, device = load_target(name), pick_device()
    ledger = Ledger.named(SHIPPED if is_built_in(name) else None, name)
    fields = pinned(kind) | ({"experts": int(experts)} if experts else {})
    free, bare = (Space(target.supports, Pins(slots=slots, fields=fields)) for slots in (None, 0))
    tally: Counter[str] = Counter()
    most = 0.0
    for seed in range(int(first_seed), int(first_seed) + int(cases)):
        case = case_of_scale(bare if seed % 4 else free, "small" if seed % 10 == 1 else "tiny", seed)
        if case.past_limit:
            continue
        result = run_case(case, target, device)
        if result.status == "pass":
            most = max(most, result.budget_used or 0)
        outcome = result.status
        if result.status not in ("pass", "skip", "inconclusive"):
            if entry := next((each for each in ledger.entries if each.excuses(result)), None):
                outcome = f"known ({entry.name})"
            else:
                print(f"{result.status}: {result.reason}\n{json.dumps(case.to_dict(brief=True))}", flush=True)
        tally[outcome] += 1
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common())
    print(f"{name} {kind}: {counts}; the passes used up to {most:.2f} of the budget")


if __name__ == "__main__":
    main(*sys.argv[1:])
