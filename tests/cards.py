"""Compiling Triton launches for any card, with no GPU."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from moecheck import interpreter
from moecheck.optimized import cards

KIB = 1024
CARDS = {
    card.arch: card
    for card in (
        cards.Card("sm_80", 163 * KIB),  # A100
        cards.Card("sm_89", 99 * KIB),  # L40S, RTX 4090
        cards.Card("sm_90", 227 * KIB),  # H100
        cards.Card("sm_100", 227 * KIB),  # B200
        cards.Card("sm_120", 99 * KIB),  # RTX 5090
        cards.Card("gfx942", 64 * KIB),  # MI300X
    )
}


def triton_target(arch):
    return GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)


@contextlib.contextmanager
def compiling_for(arch):
    """Inside, a launch is compiled for that card, with its tiles, and not run. Yields the compiled kernels."""
    compiled, target = [], triton_target(arch)

    def compile_instead(kernel, *args, grid, warmup, **kwargs):
        backend = make_backend(target)
        bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **kwargs
        )
        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
        source = ASTSource(kernel, signature, constants, attributes)
        compiled.append(triton.compile(source, target=target, options=options.__dict__))

    interpreter.enable()
    with (
        mock.patch.object(JITFunction, "run", compile_instead),
        mock.patch.object(cards, "of", return_value=CARDS[arch]),
    ):
        yield compiled
