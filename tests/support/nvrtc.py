"""Compiles traced kernels for the CUDA architectures that ruda supports."""

import functools

from ruda.kernels._render import CudaPrinter
from ruda.kernels._runtime import nvrtc

ARCHITECTURES = ("sm_75", "sm_80", "sm_90a")

_compile = functools.cache(nvrtc.compile_source)


def compile_for(function, architecture):
    return _compile(CudaPrinter(function).render(), function.name, architecture)


@functools.cache
def compile_everywhere(function):
    for architecture in ARCHITECTURES:
        assert compile_for(function, architecture).cubin.startswith(b"\x7fELF")
