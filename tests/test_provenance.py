"""A run is resumed only while all the code that it loaded stays the same."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from moecheck.fuzz.campaign.resuming import fingerprint, obstacle
from moecheck.records.code_hashes import code_hash
from tests.commands import ROOT

# The audit hook cannot be removed, so it gets a process of its own.
LOADING = """
import ctypes, json, sys, torch
from moecheck.harness.provenance import LoadedCode
announced = {}
code = LoadedCode("target.py:layer", announced.update)
code.hashes()
ctypes.CDLL("./by_ctypes.so")
torch.ops.load_library("by_torch.so")
open("compiled_later.cu").read()
ctypes.CDLL(sys.argv[1])
print(json.dumps([announced, code.hashes()]))
"""


def build(path, value, *options):
    source = f"int value(void) {{ return {value}; }}"
    subprocess.run(["cc", "-shared", "-o", path, "-x", "c", "-", *options], input=source, text=True, check=True)


def install(folder, text, version="1.0"):
    """As an installer leaves a wheel."""
    (info := folder / f"kernels-{version}.dist-info").mkdir(parents=True)
    (folder / "kernels.so").write_bytes(text)
    listed = base64.urlsafe_b64encode(hashlib.sha256(text).digest()).decode().rstrip("=")
    (info / "RECORD").write_text(f"kernels.so,sha256={listed},{len(text)}\n{info.name}/RECORD,,\n")
    return info


def why_not_resumed(code):
    run = {"command": "fuzz", "settings": {}, "code": code, "fingerprint": ""}
    return obstacle(run, run)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_whatever_is_loaded_late_is_followed(tmp_path):
    build(tmp_path / "needed.so", 1)
    build(tmp_path / "by_ctypes.so", 1, "-x", "none", "-Wl,--no-as-needed", tmp_path / "needed.so")
    build(tmp_path / "by_torch.so", 1)
    (tmp_path / "compiled_later.cu").write_text("// one")
    info = install(tmp_path / "site", (tmp_path / "needed.so").read_bytes())
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(info.parent), *sys.path])}
    command = [sys.executable, "-c", LOADING, info.parent / "kernels.so"]
    announced, code = json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))

    assert {str(tmp_path / "by_ctypes.so"), str(tmp_path / "by_torch.so"), str(info)} <= announced.keys()
    assert why_not_resumed(code) == ""
    for name in ("needed.so", "by_ctypes.so", "by_torch.so", "compiled_later.cu", "site/kernels.so"):
        before = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(before + b"!")
        assert why_not_resumed(code) == f"{name.replace('site/kernels.so', 'kernels-1.0')} has changed"
        (tmp_path / name).write_bytes(before)
    assert why_not_resumed(code) == ""


def test_a_distributions_hash_follows_its_contents_and_not_its_place(tmp_path):
    info, twin = install(tmp_path / "here", b"right"), install(tmp_path / "there", b"right")
    code = {str(info): code_hash(info)}
    assert code_hash(twin) == code_hash(info) != code_hash(install(tmp_path / "other", b"wrong"))

    (info.parent / "kernels.so").write_bytes(b"wrong")
    os.utime(info.parent / "kernels.so", ns=(0, (info / "RECORD").stat().st_mtime_ns + 10**9))
    assert why_not_resumed(code) == "kernels-1.0 has changed"
    shutil.rmtree(info)
    install(info.parent, b"right", "1.1")
    assert why_not_resumed(code) == "kernels-1.0 has changed"


def test_shards_may_differ_in_their_torch_and_not_in_their_kernels():
    ours = {"/a/torch-2.11.dist-info": "0", "/a/kernels-1.0.dist-info": "1"}
    assert fingerprint(ours) == fingerprint({"/b/torch-2.13.dist-info": "2", "/b/kernels-1.0.dist-info": "1"})
    assert fingerprint(ours) != fingerprint(ours | {"/a/kernels-1.0.dist-info": "3"})
