"""The program of a process that compiles for PoCL. `pocl_compiler` starts it, and says why.

It reads pickled `Request`s from standard input. To each it answers with a binary, or with the compiler's complaint.
A `Probe` gets an answer only if the worker survives it.
"""

import importlib
import os
import pickle
import select
import shutil
import signal
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ruda.kernels._ir import Triple
from ruda.kernels._runtime.opencl import devices, pocl

# The compiler holds over 100 MiB, which a program that has all its kernels should get back.
_IDLE_SECONDS = 60
# PoCL reserves this much address space to measure a binary, touches next to none of it, and crashes if it is refused.
_RESERVED_BYTES = 2**28
_FOR_ANY_GROUP = "0-0-0"
_PROBE_SECONDS = 120


class Request(NamedTuple):
    source: str
    options: list[str]
    entry: str
    group: Triple


class Probe(NamedTuple):
    """Run a kernel with vectors of this width, on the device with this index."""

    device: int
    vector_bytes: int


def variant(group: Triple, *assumptions: str) -> str:
    """PoCL's name for a kernel's machine code for one size of work-group."""
    return "-".join((*map(str, group), *assumptions))


def _compile(context: Any, folder: Path, request: Request) -> bytes | str:
    cl = devices.pyopencl()
    try:
        program = cl.Program(context, request.source).build(request.options, cache_dir=False)
    except cl.Error as error:
        return str(error)
    # A binary holds the variants that are in PoCL's folder, and a launch that does not find its own compiles it.
    # So each name that a launch may look for leads to the one variant that is compiled here.
    compiled = os.environ.get("POCL_BINARY_SPECIALIZE_WG") or _FOR_ANY_GROUP
    names = {variant(request.group, "goffs0"), variant(request.group, "goffs0", "smallgrid")}
    if request.group == (1, 1, 1):
        # These are launched once on each core, with their real grid as the offset.
        names = {variant(request.group, "smallgrid")}
    for bitcode in folder.glob("*/*/program.bc"):
        kernel = bitcode.parent / request.entry
        (kernel / compiled).mkdir(parents=True, exist_ok=True)
        for name in names - {compiled}:
            (kernel / name).symlink_to(compiled)
    return bytes(program.binaries[0])


def _probe(request: Probe) -> bytes:
    # The alarm ends a worker that hangs. The probe is written in the kernel language, which lies above the runtime.
    signal.alarm(_PROBE_SECONDS)
    importlib.import_module("ruda.kernels._probe").run(*request)
    signal.alarm(0)
    return b""


def _allow_reservation() -> None:
    import resource  # Windows has none, and imports this module too.

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft not in (hard, resource.RLIM_INFINITY):
        wanted = soft + _RESERVED_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


def main(identity: str) -> None:
    # An inherited "ignore" would hide the linker's exit status from PoCL.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _allow_reservation()
    warnings.simplefilter("ignore")
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    folder = Path(os.environ["POCL_CACHE_DIR"])
    os.dup2(2, 1)
    device = next(each for each in devices.handles() if devices.identity(each) == identity)
    context = devices.pyopencl().Context([device])
    if not select.select([requests], [], [], 0)[0]:
        # PoCL reads its library of built-ins at the first compile, which takes several times as long as a small kernel.
        options = [pocl.SKIP_HEADER] * pocl.is_pips(device.platform.version)
        devices.program(context, device, "__kernel void nothing() {}", options)
    while select.select([requests], [], [], _IDLE_SECONDS)[0] and requests.peek(1):
        for program in folder.glob("*/*/"):
            shutil.rmtree(program)
        kind, *fields = pickle.load(requests)
        reply = _probe(Probe(*fields)) if kind == "Probe" else _compile(context, folder, Request(*fields))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main(sys.argv[1])
