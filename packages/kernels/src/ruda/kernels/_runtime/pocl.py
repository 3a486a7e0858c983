"""Keeps PoCL, the OpenCL driver for CPUs, from crashing or running slowly."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ruda.kernels._runtime import cache

PLATFORM = "Portable Computing Language"
SYSTEM_PACKAGE = "pocl-opencl-icd on Debian and Ubuntu, pocl on Fedora, Arch and conda-forge"
# The include guard of Clang's opencl-c.h. pip's build parses every prototype there for each kernel, which is most of a
# small one's compile. With its LLVM, the types and macros are in a second header that it includes by itself.
SKIP_HEADER = "-D_OPENCL_H_"
_UNKNOWN_CPU = "unknown target CPU"


@contextmanager
def start_up_environment() -> Iterator[None]:
    """The variables that PoCL reads once, as it starts. The user's own settings win."""
    settings = {}
    if scratch := cache.scratch():
        # It crashes on a truncated file in its cache, and offers no device without a writable one.
        settings["POCL_CACHE_DIR"] = os.environ.get("POCL_CACHE_DIR") or scratch
    # PoCL pins worker N to core N, whether or not this process may use that core.
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
        limited = any(name in os.environ for name in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"))
        settings["POCL_AFFINITY"] = os.environ.get("POCL_AFFINITY", "0" if limited else "1")
    with environment(**settings):
        yield


@contextmanager
def environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _version(platform_version: str) -> tuple[int, int] | None:
    found = re.search(r"pocl (\d+)\.(\d+)", platform_version, re.IGNORECASE)
    return (int(found[1]), int(found[2])) if found else None


def is_fragile(platform_version: str) -> bool:
    """Whether this is pip's build, or as old: one that needs a linker and may not know the CPU."""
    version = _version(platform_version)
    return version is not None and version <= (3, 0)


def is_pips(platform_version: str) -> bool:
    """Whether this is the very PoCL and LLVM that pip installs."""
    return _version(platform_version) == (3, 0) and "LLVM 14." in platform_version


def probe(index: int, identity: str, vector_bytes: int) -> int | str:
    """The widest vectors, in bytes, at which a kernel runs in a subprocess; or why none does."""
    key = cache.key("probe", identity, vector_bytes, shutil.which("ld"))
    known = (cache.load(key) or b"").decode(errors="replace")
    if known in ("16", "32", "64"):
        return int(known)
    said = ""
    for width in sorted({vector_bytes, min(vector_bytes, 32), 16}, reverse=True):
        try:
            run = subprocess.run(
                [sys.executable, "-m", "ruda.kernels._probe", str(index), str(width)],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUDA_LOG": ""},
                stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=120, check=False,
            )  # fmt: skip
        except (OSError, subprocess.TimeoutExpired) as error:
            said = str(error)
            break
        if run.returncode == 0:
            cache.store(key, str(width).encode())
            return width
        lines = run.stderr.strip().splitlines() or [f"exit status {run.returncode}"]
        # The compiler's own message says more than the traceback around it.
        said = next((line for line in lines if re.match(r"error\b|\S+ error:", line)), lines[-1]).strip()[:200]
        if shutil.which("ld") is None or "link" in run.stderr.lower():
            return (
                f"this PoCL cannot link kernels ({said}); install gcc and binutils, or a system PoCL ({SYSTEM_PACKAGE})"
            )
        if _UNKNOWN_CPU in said:
            break
    return f"this PoCL cannot run kernels on this CPU ({said}); install a newer one ({SYSTEM_PACKAGE})"
