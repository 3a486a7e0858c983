"""Keeps PoCL, the OpenCL driver for CPUs, from crashing or running slowly."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ruda.kernels._runtime import process, scratch

PLATFORM = "Portable Computing Language"
SYSTEM_PACKAGE = "pocl-opencl-icd on Debian and Ubuntu, pocl on Fedora, Arch and conda-forge"
# The include guard of Clang's opencl-c.h. pip's build parses every prototype there for each kernel, which is most of a
# small one's compile. With its LLVM, the types and macros are in a second header that it includes by itself.
SKIP_HEADER = "-D_OPENCL_H_"


@contextmanager
def start_up_environment() -> Iterator[None]:
    """The variables that PoCL reads once, as it starts. The user's own settings win."""
    settings = {}
    if folder := scratch.folder():
        # It crashes on a truncated file in its cache, and offers no device without a writable one.
        settings["POCL_CACHE_DIR"] = os.environ.get("POCL_CACHE_DIR") or folder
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


def has_known_calls(platform_version: str) -> bool:
    """Whether the dispatcher has been checked against the way in which this version calls its kernels."""
    # The compilers of 5.0 and 6.0 crash on it.
    return is_pips(platform_version) or _version(platform_version) in ((3, 1), (7, 1))


def repeats_loads(platform_version: str) -> bool:
    """Whether this version may load a value again after a barrier; see `Pocl7Printer`."""
    return (_version(platform_version) or (0, 0)) > (6, 0)


def diagnose(printed: str) -> str:
    """Why PoCL's compiler ended its process, from what it printed, and the fix."""
    lines = printed.strip().splitlines()
    # The compiler's own message says more than the traceback around it.
    said = next((line for line in lines if re.match(r"error\b|\S+ error:", line)), lines[-1]).strip()[:200]
    if "link" in printed.lower():
        return f"this PoCL cannot link kernels ({said}); install gcc and binutils, or a system PoCL ({SYSTEM_PACKAGE})"
    if process.has_address_limit():
        return f"PoCL's compiler stopped ({said}), and may need more memory than `ulimit -v` allows; raise that limit"
    return f"this PoCL cannot run kernels on this CPU ({said}); install a newer one ({SYSTEM_PACKAGE})"
