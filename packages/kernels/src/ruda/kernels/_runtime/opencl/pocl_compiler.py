"""Compiles for PoCL in worker processes.

PoCL aborts its process if its linker is missing or is interrupted, if it cannot wait for that linker, or if the disk
or the memory runs out. A worker has a session of its own, so a terminal's Ctrl-C does not reach it, and its death is
an exception here.
"""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

from ruda.core import DeviceError, KernelError
from ruda.kernels._ir import Triple
from ruda.kernels._runtime import cache, process, scratch, workers
from ruda.kernels._runtime.opencl import pocl
from ruda.kernels._runtime.opencl.pocl_worker import Probe, Request, variant

# Workers with other settings than are now in demand may stay, up to this many.
_MOST_SPARE = 3
# More would be wasted on a program with few kernels.
_STARTED_EARLY = 2
_ONE_ITEM = (1, 1, 1)

_lock = threading.RLock()
_idle: list["_Worker"] = []


class _Worker:
    def __init__(self, identity: str, settings: dict[str, str]) -> None:
        self.identity, self.settings = identity, settings
        self._folder = tempfile.mkdtemp(dir=scratch.with_room())
        self._log = os.path.join(self._folder, "log")
        variables = {
            **process.child_environment(),
            **settings,
            "POCL_CACHE_DIR": self._folder,
            "POCL_AFFINITY": "0",
            # Each thread and each arena takes address space, which may be limited.
            "POCL_MAX_PTHREAD_COUNT": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "MALLOC_ARENA_MAX": "1",
            "TMPDIR": self._folder,
        }
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ruda.kernels._runtime.opencl.pocl_worker", identity],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        process.at_exit(self.stop)

    def ask(self, request: Request | Probe) -> bytes | str | None:
        """The answer, or None if the worker has ended."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        if self._process.poll() is not None:
            return None
        try:
            pickle.dump((type(request).__name__, *request), self._process.stdin)
            self._process.stdin.flush()
            reply: bytes | str = pickle.load(self._process.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            return None
        return reply

    def stop(self) -> str:
        """End the worker and its linker, and give what they printed."""
        with contextlib.suppress(OSError), self._process:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        said = ""
        with contextlib.suppress(OSError), open(self._log, errors="replace") as log:
            said = log.read()
        shutil.rmtree(self._folder, ignore_errors=True)
        return said or f"exit status {self._process.returncode}"


def _settings(group: Triple) -> dict[str, str]:
    """The variables that shape a binary. PoCL reads them once, so each combination has its own workers."""
    # Code for any size of group is always compiled. It is as fast for one item, and up to a third slower for many.
    is_specialised = group != _ONE_ITEM and os.environ.get("POCL_WORK_GROUP_SPECIALIZATION") != "0"
    return {
        "POCL_BINARY_SPECIALIZE_WG": variant(group, "goffs0") if is_specialised else "",
        "POCL_EXTRA_BUILD_FLAGS": os.environ.get("POCL_EXTRA_BUILD_FLAGS", ""),
        "POCL_KERNEL_CACHE": "1",
        "PATH": os.environ.get("PATH", os.defpath),
    }


def start_early(identity: str) -> None:
    """A worker takes most of a second to start, which it can spend while the first kernels are traced."""
    # If none starts, the first compile says why.
    with contextlib.suppress(OSError, DeviceError), _lock:
        for _ in range(min(workers.jobs(), _STARTED_EARLY) - len(_idle)):
            _idle.append(_Worker(identity, _settings(_ONE_ITEM)))


def _ask(identity: str, settings: dict[str, str], request: Request | Probe) -> tuple[bytes | str | None, str]:
    """A worker's answer or, if even a new one ends over `request`, None and what it printed."""
    while True:
        process.claim_driver()
        with _lock:
            worker = next((x for x in reversed(_idle) if (x.identity, x.settings) == (identity, settings)), None)
            if worker is not None:
                _idle.remove(worker)
        is_new, reply = worker is None, None
        try:
            worker = worker or _Worker(identity, settings)
        except OSError as error:
            raise DeviceError(f"cannot start PoCL's compiler: {error}") from error
        try:
            reply = worker.ask(request)
        finally:
            said = worker.stop() if reply is None else ""
        if reply is not None:
            with _lock:
                _idle.append(worker)
                if len(_idle) > workers.jobs() + _MOST_SPARE:
                    _idle.pop(0).stop()
        if reply is not None or is_new:
            process.claim_driver()
            return reply, said


def job(identity: str, name: str, request: Request) -> Callable[[], bytes]:
    """Gives a binary for the device with that `identity`, which PoCL can launch without compiling or linking again."""
    settings = _settings(request.group)

    def compile_source() -> bytes:
        try:
            reply, said = _ask(identity, settings, request)
        except DeviceError as error:
            raise DeviceError(f"{name}: {error}") from error
        if reply is None:
            raise DeviceError(f"{name}: {pocl.diagnose(said)}")
        if isinstance(reply, str):
            raise KernelError(f"{name}: PoCL cannot compile it: {reply}")
        return reply

    return compile_source


def probe(index: int, identity: str, vector_bytes: int) -> int | str:
    """The widest vectors, in bytes, at which a kernel runs in a worker; or why none does."""
    key = cache.key("probe", identity, vector_bytes, shutil.which("ld"))
    known = (cache.load(key) or b"").decode(errors="replace")
    if known in ("16", "32", "64"):
        return int(known)
    for width in sorted({vector_bytes, min(vector_bytes, 32), 16}, reverse=True):
        try:
            reply, said = _ask(identity, _settings(_ONE_ITEM), Probe(index, width))
        except DeviceError as error:
            return str(error)
        if reply is not None:
            cache.store(key, str(width).encode())
            return width
        if "unknown target CPU" in said or "link" in said.lower():
            break
    return pocl.diagnose(said)
