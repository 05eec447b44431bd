"""Targets that go wrong in ways the command line must survive."""

import ctypes
import os
import time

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
