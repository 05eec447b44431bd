"""A target in a process of its own, so that a segfault, an exit or a hang is a result and not the end."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

import psutil

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.harness.memory_estimate import PROCESS_BYTES
from moecheck.records.result import Detail, Result, of_tactic
from moecheck.system.host import SHARE_OF_FREE, allocator_settings, format_bytes, free_host_bytes, parse_bytes
from moecheck.system.spawning import LOAD_SECONDS, ending, spawn

_STDERR = 2
_GLANCE = 0.05  # seconds between looks at the clock and at the process's size
_TAIL_BYTES = 2**16
_PYTHON_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OUR_FILE = re.compile(r"^<|moecheck/(core|harness|interpreter|system)/")
_MOST_FRAMES = 10


class Worker:
    """Judges cases one at a time, and replaces its process when that dies. Use it in a `with` block.

    `number` chooses among several cards. At most `echo` bytes of what the target prints go on to stderr.
    With `timed`, a case that passes is timed too. `path` adds to the folders in which modules are looked for.
    `frugal` gives up some speed to hold less host memory, and is the default where `memory` is given.
    `rotate_configs` lets the interpreter spread a long list of autotune configs over many cases.
    """

    def __init__(
        self,
        target: str,
        device: str = "auto",
        timeout: float = 300,
        memory: str | None = None,
        number: int = 0,
        threads: int | None = None,
        echo: int = 2**20,
        timed: bool = False,
        path: Sequence[str] = (),
        frugal: bool | None = None,
        rotate_configs: bool = False,
    ) -> None:
        self.target, self._timeout, self._echo, self._timed = target, timeout, echo, timed
        limit = parse_bytes(memory) if memory else None
        self._settings = {"target": target, "device": device, "memory": limit, "number": number, "path": list(path)}
        self._settings["rotate_configs"] = rotate_configs
        # Threads that spin while they wait make the oracle's many small steps a hundred times slower on a busy machine.
        self._environment = {"OMP_WAIT_POLICY": "PASSIVE"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        self._environment |= allocator_settings(limit is not None if frugal is None else frugal)
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False
        self._tail = b""  # the end of what the process has printed
        self._most_resident = 0.0
        self.info: dict[str, Any] = {}  # device, limits, versions, commit, and the hashes of the code loaded so far

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def kill(self) -> None:
        """End it for good, from any thread. What a `run` in progress then returns means nothing."""
        self._killed = True
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def run(self, case: Case, limit: int | None = None, margin: float = 1, detail: Detail = "cause") -> Result:
        """The timeout counts the target's own time: not building, compiling Triton kernels, or judging.

        `limit` replaces the memory budget, and `margin` multiplies what the case reserves of it.
        Before its result the process may send `running` and `paused`, which start and stop the clock; `restart`, which
        sets the clock back to zero and may name a tactic; and `code`, with the hashes of what the target has just
        loaded.
        """
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._start()
        began, spent, running, tactic = time.monotonic(), 0.0, False, ""

        def ended(status: str, reason: str, signature: str = "") -> Result:
            return Result(case, status, of_tactic(reason, tactic), signature, seconds=time.monotonic() - began)

        try:
            request = {"case": case.to_dict(), "limit": limit, "margin": margin, "timed": self._timed, "detail": detail}
            self._connection.send_bytes(json.dumps(request).encode())
            while True:
                start = time.monotonic()
                arrived = self._connection.poll(_GLANCE)
                spent += (time.monotonic() - start) * running
                if arrived:
                    message = self._receive()
                    if message["kind"] == "result":
                        break
                    if message["kind"] == "restart":
                        spent, tactic = 0.0, message.get("tactic", tactic)
                    if message["kind"] in ("running", "paused"):
                        running = message["kind"] == "running"
                if spent > (allowed := self._timeout * case.passes):
                    self._stop()
                    return ended("timeout", f"The target did not finish in {allowed:g} s.", "timeout")
                if not arrived and (size := self._resident_bytes()) > self._most_resident:
                    self._stop()
                    return ended("oom", f"the process was stopped at {format_bytes(size)}, past the memory budget")
        except (EOFError, ConnectionError):
            how = self._stop(grace=5)
            place = _place_of_death(self._tail)
            when = "while the target ran" if running else "outside the target's call"
            said = "" if place else self._last_words()
            return ended("crash", f"The process {how}{place} {when}.{said}{_traceback(self._tail)}", how + place)
        if not message["healthy"]:
            self._stop()
        result = Result.from_dict(message["result"])
        if result.status == "crash" and case.split:  # a rank's process prints its traceback to the worker's output
            result = replace(result, reason=result.reason + _traceback(self._tail))
            self._tail = b""
        return result

    def run_for(self, case: Case, detail: Detail) -> Result:
        """As an investigation calls it."""
        return self.run(case, detail=detail)

    def _start(self) -> None:
        self._process, self._connection = spawn(
            "moecheck.harness.worker_main",
            self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        # However this process ends, its end of the pipe closes, and the shell then kills the worker's whole group.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=self._process.pid
        )
        self._tail = b""
        self._reader = threading.Thread(target=self._drain, args=(self._process.stdout,), daemon=True)
        self._reader.start()
        if self._killed:
            self.kill()
        try:
            self._connection.send_bytes(json.dumps(self._settings).encode())
            patience = max(LOAD_SECONDS, self._timeout)
            while (arrived := self._connection.poll(patience)) and (message := self._receive()).pop("kind") != "ready":
                pass  # the target compiled a kernel as it was imported
            if not arrived:
                self._stop()
                raise InputError(f"loading {self.target} took over {patience:g} s; a larger --case-timeout allows more")
        except (EOFError, ConnectionError):
            how = self._stop(grace=5)
            raise InputError(f"the process {how} while loading {self.target}.{self._last_words()}") from None
        self.info |= message | {"code": self.info.get("code", {})}
        room = message["memory"] if message["device_type"] == "cpu" else SHARE_OF_FREE * free_host_bytes()
        self._next_census, self._in_children = time.monotonic() + 1, 0.0
        self._idle_bytes = self._resident_bytes()
        self._most_resident = self._idle_bytes + PROCESS_BYTES["cpu"] // 2 + room

    def _drain(self, output: IO[bytes]) -> None:
        with output:
            while chunk := os.read(output.fileno(), 2**16):
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
                if self._echo > 0:
                    shown, self._echo = chunk[: self._echo], self._echo - len(chunk)
                    with contextlib.suppress(OSError):
                        os.write(_STDERR, shown + b"\n(further output of the target is dropped)\n" * (self._echo <= 0))

    def _last_words(self) -> str:
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return f" Its last output: {lines[-1][-300:]}" if lines else ""

    def _resident_bytes(self) -> int:
        """Of the process, and what its children, such as ranks, hold beyond as much as it began with."""
        with contextlib.suppress(psutil.Error):
            if self._process:
                process = psutil.Process(self._process.pid)
                if time.monotonic() > self._next_census:  # listing them reads all of /proc
                    self._next_census = time.monotonic() + 1
                    sizes = (child.memory_info().rss for child in process.children(recursive=True))
                    self._in_children = sum(max(0, size - 1.5 * self._idle_bytes) for size in sizes)
                return process.memory_info().rss + int(self._in_children)
        return 0

    def _receive(self) -> dict[str, Any]:
        message = json.loads(self._connection.recv_bytes())
        if message["kind"] == "refused":
            self._stop()
            raise InputError(message["message"])
        if code := message.get("code"):  # a file that has changed meanwhile keeps its first hash
            self.info["code"] = code | self.info.get("code", {})
        return message

    def _stop(self, grace: float = 0) -> str:
        """End the process and whatever it started, and say how it ended."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._watchdog.communicate()
        self._connection.close()
        self._reader.join(1)
        return ending(process.wait())


def _place_of_death(output: bytes) -> str:
    """The innermost line of Python outside any library, from the traceback that a fatal signal leaves."""
    _, found, trace = output.decode(errors="replace").rpartition("Current thread")
    frames = _PYTHON_FRAME.findall(trace) if found else []
    frames = [frame for frame in frames if not re.search(r"/lib/python|harness/(guards|launches)", frame[0])] or frames
    return f" at {Path(frames[0][0]).name}:{frames[0][1]}" if frames else ""


def _traceback(output: bytes) -> str:
    """The target's frames in what a fatal signal leaves, as further lines of a reason, in Python's usual order."""
    _, found, dump = output.decode(errors="replace").rpartition("Fatal Python error")
    threads = [part for part in dump.split("\n\n") if "(most recent call first)" in part] if found else []
    if not threads:
        return ""
    # If the signal came in a thread that runs no Python, the main thread, which is listed last, says the most.
    thread = next((each for each in threads if "Current thread" in each), threads[-1])
    frames = [
        traceback.FrameSummary(file, int(line), function)
        for file, line, function in _PYTHON_FRAME.findall(thread)
        if not _OUR_FILE.search(file)
    ]
    lines = traceback.format_list(frames[:_MOST_FRAMES][::-1])
    return "\nTraceback (most recent call last):\n" + "".join(lines).rstrip() if lines else ""
