"""A target in a process of its own, so that a segfault, an exit or a hang is a result and not the end."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import moecheck
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.fuzz.result import Result

_STDERR = 2
_START = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop()); import moecheck; del sys.path[0]; "
    "runpy.run_module('moecheck.fuzz.serving', run_name='__main__')"
)


class Worker:
    """Judges cases one at a time, and replaces its process when that dies. Use it in a `with` block."""

    def __init__(self, target: str, device: str = "auto", timeout: float = 300, memory: str | None = None) -> None:
        self.target, self._timeout = target, timeout
        self._settings = {"target": target, "device": device, "memory": memory}
        self._process: subprocess.Popen[bytes] | None = None
        self.info: dict[str, Any] = {}  # device, versions, commit, and the hashes of the code loaded so far

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, case: Case) -> Result:
        """The timeout counts the target's own time: not building, compiling Triton kernels, or judging."""
        if self._process is None:
            self._start()
        spent, running = 0.0, False
        try:
            self._connection.send_bytes(case.to_json().encode())
            while True:
                start = time.monotonic()
                if not self._connection.poll(max(0, self._timeout - spent) if running else None):
                    self._stop()
                    return Result(case, "timeout", f"The target did not finish in {self._timeout:g} s.", "timeout")
                spent += (time.monotonic() - start) * running
                message = self._receive()
                if message["kind"] == "result":
                    break
                running = message["kind"] == "running"
        except (EOFError, ConnectionError):
            ending = self._stop(grace=5)
            when = "while the target ran" if running else "outside the target's call"
            return Result(case, "crash", f"The process {ending} {when}.", ending)
        self.info["code"] = message["code"]
        if not message["healthy"]:
            self._stop()
        return Result.from_dict(message["result"])

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        home = Path(moecheck.__file__).parent.parent
        # -P keeps the user's folder from shadowing libraries. What the target prints must not mix with our table.
        command = [sys.executable, "-P", "-X", "faulthandler", "-c", _START, str(theirs.fileno()), str(home)]
        with theirs:
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=_STDERR, start_new_session=True
            )
        try:
            self._connection.send_bytes(json.dumps(self._settings).encode())
            while (message := self._receive()).pop("kind") != "ready":
                pass  # the target compiled a kernel as it was imported
        except (EOFError, ConnectionError):
            raise InputError(f"the process {self._stop(grace=5)} while loading {self.target}") from None
        self.info |= message

    def _receive(self) -> dict[str, Any]:
        message = json.loads(self._connection.recv_bytes())
        if message["kind"] == "refused":
            self._stop()
            raise InputError(message["message"])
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
        self._connection.close()
        code = process.wait()
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
