"""Ranks as real torch.distributed processes, kept from case to case: NCCL with a card each, else gloo."""

import contextlib
import json
import subprocess
import tempfile
from multiprocessing.connection import Connection, wait

import torch
from safetensors.torch import load
from torch import Tensor

from moecheck.core.case import Case
from moecheck.harness.calling import Clock, Ended
from moecheck.system.spawning import LOAD_SECONDS, ending, spawn


class RankProcesses:
    """They start at first use, and again after a failure or when a case has another number of ranks."""

    def __init__(self, target: str, device: torch.device) -> None:
        self._target, self._device = target, device
        self._ranks: dict[Connection, subprocess.Popen[bytes]] = {}
        self._cleanup = contextlib.ExitStack()
        self.kernels: set[str] = set()  # launched since the caller last cleared this

    def run(self, case: Case, home: torch.device, clock: Clock) -> tuple[list[Tensor], Tensor]:
        """Each rank's output, and their sum as the ranks worked it out, on the device `home`."""
        assert case.split is not None
        try:
            if len(self._ranks) != case.split.world:
                self._start(case.split.world)
            answers = self._ask([case.to_json()] * case.split.world, clock)
        except BaseException:
            self.stop()  # the others may be waiting in a collective
            raise
        sums = answers[:: case.split.tp] if case.split.transport == "all-to-all" else answers[-1:]
        total = torch.cat([each["sum"] for each in sums])
        return [each["part"].to(home) for each in answers], total.to(home)

    def stop(self) -> None:
        for connection, process in self._ranks.items():
            process.kill()
            process.wait()
            connection.close()
        self._ranks = {}
        self._cleanup.close()

    def _start(self, world: int) -> None:
        self.stop()
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="moecheck-ranks-"))
        card_each = self._device.type == "cuda" and torch.cuda.device_count() >= world
        common = {"target": self._target, "world": world, "store": f"file://{folder}/store"}
        common["backend"] = "nccl" if card_each else "gloo"
        for _ in range(world):
            process, connection = spawn("moecheck.harness.parallel.rank_process", {"GLOO_SOCKET_IFNAME": "lo"})
            self._ranks[connection] = process
        devices = [f"cuda:{rank}" if card_each else str(self._device) for rank in range(world)]
        settings = [json.dumps(common | {"rank": rank, "device": device}) for rank, device in enumerate(devices)]
        self._ask(settings, contextlib.nullcontext, LOAD_SECONDS)

    def _ask(self, requests: list[str], clock: Clock, patience: float | None = None) -> list[dict[str, Tensor]]:
        connections = list(self._ranks)
        answers: dict[Connection, dict[str, Tensor]] = {}
        compiling: set[Connection] = set()
        try:
            for connection, request in zip(connections, requests, strict=True):
                connection.send_bytes(request.encode())
            while waiting := [each for each in connections if each not in answers]:
                with contextlib.nullcontext() if compiling else clock():
                    ready = wait(waiting, patience)
                if not ready:
                    raise Ended("timeout", f"The ranks did not start in {patience} s.", "timeout")
                connection = next(each for each in waiting if each in ready)
                message = json.loads(connection.recv_bytes())
                if message["kind"] == "ended":
                    raise Ended(*message["arguments"])
                compiling = compiling | {connection} if message["kind"] == "compiling" else compiling - {connection}
                if message["kind"] in ("ready", "done"):
                    self.kernels.update(message.get("kernels", ()))
                    answers[connection] = load(connection.recv_bytes()) if message["kind"] == "done" else {}
        except (EOFError, ConnectionError):
            how = ending(self._ranks[connection].wait())
            raise Ended("crash", f"The process of rank {connections.index(connection)} {how}.", how) from None
        return [answers[each] for each in connections]
