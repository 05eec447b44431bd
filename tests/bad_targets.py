"""Targets that go wrong in ways the command line must survive."""

import ctypes
import os
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

import moecheck
from moecheck import reference


def right(p):
    return reference.layer(p).to(p.x.dtype)


def zeros(p):
    return torch.zeros_like(p.x)


def refuses_everything(p):
    raise moecheck.Unsupported("nothing [bold]today\x1b[2J")


def refuses_one_token(p):
    if p.tokens == 1:
        raise moecheck.Unsupported("one token is too few")
    return right(p)


def dies_by_token_count(p):
    if p.tokens == 1:
        raise KeyError("a missing tile")
    if p.tokens == 2:
        ctypes.string_at(0)
    if p.tokens == 3:
        os._exit(0)
    if p.tokens == 4:
        time.sleep(1000)
    return right(p)


def tiled_without_bias(p):
    return right(p.with_projections(lambda _, q: replace(q, bias=None)))


tiled_without_bias.supports = moecheck.Supports(hidden_multiple=128, intermediate_multiple=128, max_experts=8)


def three_faults(p):
    if not p.tokens:
        raise ZeroDivisionError("no tokens")
    unclamped = replace(p.activation, limit=float("inf"))
    return right(replace(p, down=p.down.without_adapters(), activation=unclamped))


def segfaults_with_adapters(p):
    if p.slots:
        ctypes.string_at(0)
    return right(p)


def prints_for_ever(p):
    while True:
        os.write(1, b"still here " * 1000)


_hoard = []


def leaks(p):
    _hoard.append(torch.ones(50 * 2**20, dtype=torch.uint8, device=p.x.device))
    return right(p)


def leaks_without_end(p):
    while True:
        _hoard.append(torch.ones(2**24, dtype=torch.uint8))
        time.sleep(0.005)


def hangs_with_a_child(p):
    """On the fourth call of a process, and only while a file called hang exists."""
    _hoard.append(None)
    if len(_hoard) == 4 and os.path.exists("hang"):
        if os.fork():
            os.rename("hang", "hanging")
        time.sleep(1000)
    return right(p)


def poisons_its_process_at_two_tokens(p):
    """On a GPU with a device assert, after which its CUDA context is of no use."""
    if p.tokens == 2:
        return p.x[p.topk_ids[:, 0] + 10**6] if p.x.is_cuda else ctypes.string_at(0)
    return refuses_one_token(p)


def read_address_zero():
    ctypes.string_at(0)


def forks_a_helper_and_segfaults(p):
    if not os.fork():
        time.sleep(1000)
    read_address_zero()


def restarts_its_clock(p):
    """Takes 0.4 s for each token, and after each asks for its time back, as the judging of autotune configs does."""
    with Connection(os.dup(int(sys.argv[1]))) as parent:
        for _ in range(p.tokens):
            time.sleep(0.4)
            parent.send_bytes(b'{"kind": "restart"}')
    time.sleep(1000 * (p.tokens == 1))
    return right(p)
