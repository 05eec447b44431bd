"""`moecheck replay` of a call that holds what its kernel returned."""

from moecheck.cli.display import say, say_outcome
from moecheck.core.saved_call import SavedCall
from moecheck.oracle import judge
from moecheck.system.device import pick_device

_EXIT_STATUS = {"pass": 0, "fail": 1}


def judge_recorded(saved: SavedCall, device_name: str) -> int:
    assert saved.output is not None
    device, p = pick_device(device_name), saved.problem
    verdict = judge(p.to(device), saved.output.to(device), saved.precision)
    status = _EXIT_STATUS.get(verdict.status, 2)
    sizes = f"T={p.tokens} E={p.local_experts} of {p.experts} k={p.top_k} H={p.hidden} I={p.intermediate}"
    say_outcome(status, f"the recorded output of {saved.origin or 'a kernel'}  {sizes}")
    for line in verdict.reason.splitlines():
        say(f"  {line}")
    say(f"  Precision contract: {saved.precision}.")
    say("  No kernel was run: --target runs one on these tensors.")
    return status
