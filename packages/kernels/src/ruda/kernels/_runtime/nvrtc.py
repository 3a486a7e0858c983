"""Compiles CUDA C++ to a cubin with NVRTC, which needs no driver and no GPU."""

import functools
from typing import Any, NamedTuple

from ruda.core import KernelError


class Output(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


@functools.cache
def _library() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def version() -> tuple[int, int]:
    """Raises ImportError, OSError or RuntimeError where NVRTC is missing."""
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def architectures() -> list[int]:
    return list(_library().nvrtcGetSupportedArchs()[1])


def _fetch(program: Any, what: str) -> bytes:
    nvrtc = _library()
    data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return bytes(data)


def compile_source(source: str, name: str, architecture: str) -> Output:
    """`architecture` is a name such as "sm_80". The log has each kernel's registers and spills."""
    nvrtc = _library()
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"{name}: NVRTC cannot compile it for {architecture}:\n{log}")
        return Output(_fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
