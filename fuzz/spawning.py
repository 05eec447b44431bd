"""Starting one of moecheck's modules in a new process, with a connection to it."""

import multiprocessing
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import moecheck
from moecheck.core.host import allocator_settings

LOAD_SECONDS = 180  # for importing torch and the target
_START = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop()); import moecheck; del sys.path[0]; "
    "runpy.run_module(sys.argv.pop(), run_name='__main__')"
)


def module_command(module: str, *arguments: str) -> list[str]:
    """Runs a module of this very moecheck, whatever else is on the path."""
    home = Path(moecheck.__file__).parent.parent
    # -P keeps the user's folder from shadowing libraries.
    return [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _START, *arguments, module, str(home)]


def spawn(module: str, environment: dict[str, str], **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """The module finds the connection's descriptor in `sys.argv[1]`. The user's own `environment` settings win."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            module_command(module, str(theirs.fileno())),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=allocator_settings() | environment | dict(os.environ),
            **options,
        )
    return process, ours


def ending(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
