"""Compiling Triton launches for sm_90 on a machine with no GPU."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from moecheck import interpreter
from moecheck.optimized import stages

HOPPER = GPUTarget("cuda", 90, 32)


@contextlib.contextmanager
def compiling_for_hopper():
    """Inside, a launch is compiled as it would be on an H100 and not run. Yields the compiled kernels."""
    compiled = []

    def compile_instead(kernel, *args, grid, warmup, **kwargs):
        backend = make_backend(HOPPER)
        bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **kwargs
        )
        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
        source = ASTSource(kernel, signature, constants, attributes)
        compiled.append(triton.compile(source, target=HOPPER, options=options.__dict__))

    interpreter.enable()
    with (
        mock.patch.object(JITFunction, "run", compile_instead),
        mock.patch.object(stages, "emits_ptx", return_value=True),
    ):
        yield compiled
