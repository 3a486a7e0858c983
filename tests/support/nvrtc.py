"""Compiles traced kernels for the CUDA architectures that ruda supports."""

import functools
import inspect
import pickle
import zlib

from ruda.kernels._render import CudaPrinter
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.cuda import nvrtc

ARCHITECTURES = ("sm_75", "sm_80", "sm_90a")
_TOOL = inspect.getsource(nvrtc)
_seen = set()


@functools.cache
def _compile(source, name, architecture):
    """The workers of a run share their results through the disk."""
    key = cache.key(nvrtc.version(), _TOOL, source, architecture)
    if stored := cache.load(key, "nvrtc"):
        return pickle.loads(stored)
    output = nvrtc.compile_source(source, name, architecture)
    cache.store(key, pickle.dumps(output), "nvrtc")
    return output


def compile_for(function, architecture):
    return _compile(CudaPrinter(function).render(), function.name, architecture)


@functools.cache
def compile_everywhere(function, every_variant=True):
    """A kernel's first variant is compiled for every architecture. Unless `every_variant`, the others take turns."""
    turn = zlib.crc32(CudaPrinter(function).render().encode()) % len(ARCHITECTURES)
    architectures = ARCHITECTURES if every_variant or function.name not in _seen else [ARCHITECTURES[turn]]
    _seen.add(function.name)
    for architecture in architectures:
        assert compile_for(function, architecture).cubin.startswith(b"\x7fELF")
