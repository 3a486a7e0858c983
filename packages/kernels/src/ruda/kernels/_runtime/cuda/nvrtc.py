"""Compiles CUDA C++ to a cubin with NVRTC, which needs no driver and no GPU."""

import functools
import re
import struct
from typing import Any, NamedTuple

from ruda.core import KernelError

# In a cubin: the type of the sections of attributes, the form that has a payload, and a parameter's attribute.
_INFO_SECTION, _SIZED, _PARAMETER_INFO = 0x70000000, 4, 0x17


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


def last_parameter_offset(cubin: bytes) -> int:
    """Where a kernel's last parameter lies. For one that is aligned to 64 bytes, that is not where C would put it."""
    (table,), (entry_bytes, sections) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    offsets = []
    for section in range(sections):
        kind, at, length = struct.unpack_from("<4xI16xQQ", cubin, table + section * entry_bytes)
        end = at + length * (kind == _INFO_SECTION)
        while at < end:
            form, attribute, size = struct.unpack_from("<BBH", cubin, at)
            if attribute == _PARAMETER_INFO:
                offsets.append(struct.unpack_from("<H", cubin, at + 10)[0])
            at += 4 + size * (form == _SIZED)
    return int(max(offsets))


def _fetch(program: Any, what: str) -> bytes:
    nvrtc = _library()
    data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return bytes(data)


def compile_source(source: str, name: str, architecture: str) -> Output:
    """`architecture` is a name such as "sm_80". The log has each kernel's registers and spills."""
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
    output = _compile(source, name, architecture, options)
    if re.search(r"[1-9]\d* bytes spill stores", output.log):
        # ptxas spills a few registers if one more block then fits on a multiprocessor, unless it is told how many do.
        return _compile(source, name, architecture, [*options, b"--ptxas-options=--minnctapersm=1"])
    return output


def _compile(source: str, name: str, architecture: str, options: list[bytes]) -> Output:
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"{name}: NVRTC cannot compile it for {architecture}:\n{log}")
        return Output(_fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
