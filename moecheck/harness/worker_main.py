"""The inside of a worker process: load the target, then judge each case that arrives."""

import contextlib
import gc
import json
import resource
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from moecheck import interpreter
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.harness.autotuning import sweep
from moecheck.harness.calling import REFUSED
from moecheck.harness.launches import launches
from moecheck.harness.loading import load_target, require_device
from moecheck.harness.parallel.processes import RankProcesses
from moecheck.harness.provenance import LoadedCode, versions
from moecheck.harness.run_case import is_refused, own_error, run_case
from moecheck.harness.timing import timed, timing_bytes
from moecheck.harness.undeclared import UndeclaredLimits
from moecheck.inputs.building import build
from moecheck.oracle import expect
from moecheck.system.device import describe_device, is_healthy, pick_device
from moecheck.system.memory import MemoryBudget
from moecheck.system.memory_meter import MemoryMeter

# A process that has come to hold this share of the budget between cases, within these bounds, is replaced.
_LEAK_SHARE, _LEAK_BOUNDS = 1 / 4, (2**27, 2**30)


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._running = connection, False

    def send(self, kind: str, **values: Any) -> None:
        self._connection.send_bytes(json.dumps({"kind": kind, **values}).encode())

    def start(self) -> None:
        settings = json.loads(self._connection.recv_bytes())
        self.device = pick_device(settings["device"])
        if self.device.type == "cpu":
            interpreter.enable()
        else:
            if ":" not in settings["device"]:
                self.device = torch.device("cuda", settings["number"] % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self._rotates = settings["rotate_configs"]
        sweep().on_new_round = lambda: self.send("restart")
        sweep().on_tactic = lambda name: self.send("restart", tactic=name)
        self.launches = launches()
        self.launches.watch_compiling(
            lambda: self.send("paused"), lambda: self.send("running" if self._running else "paused")
        )
        self.budget = MemoryBudget.of(self.device, settings["memory"])
        sys.path[:0] = [folder for folder in settings["path"] if folder not in sys.path]
        self.code = LoadedCode(settings["target"], lambda code: self.send("code", code=code))
        self.target = load_target(settings["target"])
        require_device(self.target, settings["target"], self.device.type)
        self.undeclared = UndeclaredLimits(
            self.target.supports, lambda case: is_refused(case, self.target, self.device, self._clock)
        )
        self.processes = RankProcesses(settings["target"], self.device)
        if self.device.type == "cuda":  # the oracle's tables and cuBLAS's workspace belong to no case
            p = build(Case(1, 8, 8, 1, 1), self.device)
            expect(p).judge(p.x, diagnose=False)
        gc.freeze()  # so that collecting after each case does not walk all of torch
        self.send(
            "ready",
            device=describe_device(self.device),
            device_type=self.device.type,
            memory=self.budget.limit,
            supports=asdict(self.target.supports),
            precision=self.target.precision.to_dict(),
            target_notes=list(getattr(self.target, "notes", ())),
            versions=versions(),
            code=self.code.hashes(),
            **self.code.commit(getattr(self.target, "source", None)),
        )

    def serve(self) -> None:
        meter, at_rest, sent = MemoryMeter(self.device), None, 0
        meter.settle(fully=True)
        while True:
            request = json.loads(self._connection.recv_bytes())
            budget = replace(self.budget, limit=request["limit"] or self.budget.limit)
            sweep().may_rotate = self._rotates and request["detail"] in ("cause", "figures")
            self.launches.take()
            self.processes.kernels.clear()
            case = Case.from_dict(request["case"])
            try:
                result = run_case(
                    case,
                    self.target,
                    self.device,
                    budget,
                    self._clock,
                    self.processes,
                    request["margin"],
                    request["detail"],
                )
                if result.signature == REFUSED and (limits := self.undeclared.explaining(case)):
                    result = replace(result, declined=True, limits=limits)
                # The interpreter's times say nothing about a kernel's.
                if request["timed"] and (self.device.type == "cuda" or not self.launches.finished):
                    with budget.reserve(min(budget.limit, timing_bytes(result, self.device))):
                        result = timed(result, self.target, self.device, self._clock)
            except InputError:
                raise
            except Exception as error:
                result = own_error(case, error)
            kernels, compiling = self.launches.take()
            kernels = sorted({*kernels, *self.processes.kernels})
            result = replace(result, kernels=tuple(kernels), compile_seconds=compiling)
            if healthy := is_healthy(self.device):
                peak, held = meter.peak(), meter.settle(fully=at_rest is None)
                at_rest = held if at_rest is None else at_rest  # the first case also loads libraries
                leaked = held - at_rest > min(max(_LEAK_SHARE * budget.limit, _LEAK_BOUNDS[0]), _LEAK_BOUNDS[1])
                result = replace(result, peak_bytes=peak, leaked_bytes=(held - at_rest) * leaked)
                healthy = not leaked and result.status != "oom"
            code = self.code.hashes()
            self.send("result", result=result.to_dict(), code=code if len(code) > sent else None, healthy=healthy)
            sent = len(code)

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        self._running = True
        self.send("running")
        try:
            yield
        finally:
            self._running = False
            self.send("paused")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a night of segfaults would fill the disk with cores
    server = _Server(Connection(int(sys.argv[1])))
    try:
        server.start()
        server.serve()
    except (InputError, interpreter.UnsoundInterpreter) as error:
        server.send("refused", message=str(error))
    except (EOFError, BrokenPipeError):
        pass
