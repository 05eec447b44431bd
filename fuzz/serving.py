"""The inside of a worker process: load the target, then judge each case that arrives."""

import contextlib
import ctypes
import json
import signal
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import triton

from moecheck import interpreter
from moecheck.core.case import Case
from moecheck.core.device import describe_device, pick_device
from moecheck.core.errors import InputError
from moecheck.core.loading import load_target
from moecheck.core.memory import MemoryBudget, parse_bytes
from moecheck.fuzz.provenance import LoadedCode, versions
from moecheck.fuzz.trial import run_case

_PR_SET_PDEATHSIG = 1


def serve(connection: Connection) -> None:
    def send(kind: str, **values: Any) -> None:
        connection.send_bytes(json.dumps({"kind": kind, **values}).encode())

    @contextlib.contextmanager
    def clock() -> Iterator[None]:
        send("running")
        try:
            yield
        finally:
            send("paused")

    triton.knobs.runtime.jit_cache_hook = lambda **_: send("paused")
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: send("running")
    settings = json.loads(connection.recv_bytes())
    try:
        device = pick_device(settings["device"])
        if device.type == "cpu":
            interpreter.enable()
        else:
            torch.cuda.set_device(device)
        budget = MemoryBudget.of(device, parse_bytes(settings["memory"]) if settings["memory"] else None)
        code = LoadedCode(settings["target"])
        target = load_target(settings["target"])
        send("ready", device=describe_device(device), device_type=device.type, versions=versions(), **code.commit())
        while True:
            result = run_case(Case.from_json(connection.recv_bytes()), target, device, budget, clock)
            send("result", result=result.to_dict(), code=code.hashes(), healthy=_is_healthy(device))
    except (InputError, interpreter.UnsoundInterpreter) as error:
        send("refused", message=str(error))


def _is_healthy(device: torch.device) -> bool:
    """An illegal access or a device assert leaves the CUDA context unusable."""
    try:
        return device.type != "cuda" or bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive the command
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    with contextlib.suppress(EOFError):
        serve(Connection(int(sys.argv[1])))
