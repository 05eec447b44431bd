"""Running the command line as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BAD, EXAMPLE = ROOT / "tests/bad_targets.py", ROOT / "examples/my_layer.py"
ORDINARY = ROOT / "tests/ordinary_targets.py"


def start(folder, *arguments, **options):
    command = [sys.executable, "-m", "moecheck", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "TMPDIR": str(folder)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True, **options)


def run(folder, *arguments, **options):
    process = start(folder, *arguments, **options)
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
