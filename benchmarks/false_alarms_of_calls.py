"""Judge drawn cases of a target that is known to be right, in this process, and count what became of them.

python benchmarks/false_alarms_of_calls.py moecheck.fuzz.faults.in_block:EAGER_BLOCK --cases 1000
"""

import argparse
from collections import Counter

from moecheck import load_target
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import numbered_case
from moecheck.harness.run_case import run_case
from moecheck.system.device import pick_device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target")
parser.add_argument("--cases", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

target, device, outcomes = load_target(options.target), pick_device(), Counter[str]()
space = Space(target.supports)
for number in range(options.cases):
    result = run_case(numbered_case(space, "small", options.seed, number), target, device, detail="status")
    outcomes[result.status if result.is_judged else f"{result.status}: {result.code or result.reason[:60]}"] += 1
    if result.is_failure or result.code == "marginal":
        print(result.case.to_dict(brief=True), result.budget_used, result.reason, flush=True)
for outcome, count in outcomes.most_common():
    print(f"{count:6} {outcome}")
