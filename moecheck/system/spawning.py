"""Starting one of moecheck's modules in a new process, with a connection to it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import moecheck
from moecheck.system.host import GC_THRESHOLD, allocator_settings

LOAD_SECONDS = 180  # for importing torch and the target
_START = (
    f"import gc, runpy, sys; gc.set_threshold({GC_THRESHOLD}); "
    "sys.path.insert(0, sys.argv.pop()); import moecheck; del sys.path[0]; "
    "runpy.run_module(sys.argv.pop(), run_name='__main__')"
)


def module_command(module: str, *arguments: str) -> list[str]:
    """Runs a module of this very moecheck, whatever else is on the path."""
    home = Path(moecheck.__file__).parent.parent
    # -P keeps the user's folder from shadowing libraries.
    return [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _START, *arguments, module, str(home)]


def spawn(module: str, environment: dict[str, str], **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """The module finds the connection's descriptor in `sys.argv[1]`. The user's own `environment` settings win.

    The connection ends when the process does, even if a helper that it forked still holds a copy.
    """
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
    process = subprocess.Popen(
        module_command(module, str(theirs.fileno())),
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        env=allocator_settings() | environment | dict(os.environ),
        **options,
    )
    threading.Thread(target=_hang_up_after, args=(process.pid, theirs), daemon=True).start()
    return process, Connection(ours.detach())


def _hang_up_after(pid: int, end: socket.socket) -> None:
    """Unlike closing a socket, shutting it down acts on every copy. What was sent before can still be read."""
    with end:
        with contextlib.suppress(ChildProcessError):  # it has ended, and its status was collected
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(OSError):  # our own end is closed already
            end.shutdown(socket.SHUT_RDWR)


def ending(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
