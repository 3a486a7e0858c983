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

from ruda.core import DeviceError, KernelError
from ruda.kernels._runtime import process, scratch
from ruda.kernels._runtime.opencl import pocl
from ruda.kernels._runtime.opencl.pocl_worker import Request, variant

_lock = threading.RLock()
_workers: dict[tuple[str, ...], "_Worker"] = {}


class _Worker:
    def __init__(self, identity: str, settings: dict[str, str]) -> None:
        self._folder = tempfile.mkdtemp(dir=scratch.with_room())
        self._log = os.path.join(self._folder, "log")
        variables = {
            **pocl.child_environment(),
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

    def ask(self, request: Request) -> bytes | str | None:
        """A binary, the compiler's complaint, or None if the worker has ended."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        if self._process.poll() is not None:
            return None
        try:
            pickle.dump(tuple(request), self._process.stdin)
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


def _settings(request: Request) -> dict[str, str]:
    """The variables that shape a binary. PoCL reads them once, so each combination has a worker."""
    # Code for any size of group is always compiled. It is as fast for one item, and up to a third slower for many.
    is_specialised = request.group != (1, 1, 1) and os.environ.get("POCL_WORK_GROUP_SPECIALIZATION") != "0"
    return {
        "POCL_BINARY_SPECIALIZE_WG": variant(request.group, "goffs0") if is_specialised else "",
        "POCL_EXTRA_BUILD_FLAGS": os.environ.get("POCL_EXTRA_BUILD_FLAGS", ""),
        "POCL_KERNEL_CACHE": "1",
    }


def compile_source(identity: str, name: str, request: Request) -> bytes:
    """A binary for the device with that `identity`, which PoCL can launch without compiling or linking again."""
    settings = _settings(request)
    key = identity, *settings.values()
    with _lock:
        while True:
            process.claim_driver()
            is_new, reply = key not in _workers, None
            if is_new:
                try:
                    _workers[key] = _Worker(identity, settings)
                except OSError as error:
                    raise DeviceError(f"{name}: cannot start PoCL's compiler: {error}") from error
            try:
                reply = _workers[key].ask(request)
            finally:
                said = _workers.pop(key).stop() if reply is None else ""
            if isinstance(reply, bytes):
                return reply
            if reply is not None:
                raise KernelError(f"{name}: PoCL cannot compile it: {reply}")
            if is_new:
                process.claim_driver()
                raise DeviceError(f"{name}: {pocl.diagnose(said)}")
