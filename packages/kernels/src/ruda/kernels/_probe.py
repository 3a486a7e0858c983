"""Runs one kernel on a driver that may abort the process, which is therefore one of its compile workers."""

import sys
from typing import Any

import numpy as np

from ruda.kernels import asarray, empty_like
from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime
from ruda.kernels.dsl import Pointer, exp, kernel


@kernel
def probe(x: Pointer, out: Pointer, lanes: int) -> None:
    out.store(1, exp(x.load(1, lanes)))


class _InProcess(OpenCLRuntime):
    """Compiles here, and keeps nothing."""

    def _compile_job(self, *_: Any) -> None:
        return None

    def _binary(self, handle: Any) -> bytes:
        return b""


def run(index: int, vector_bytes: int) -> None:
    """Return if vectors of this width work on the device, and otherwise end the process."""
    lanes = vector_bytes // 4
    host = np.linspace(-1, 1, lanes + 1, dtype=np.float32)
    x = asarray(host, runtime=_InProcess._unprobed(index, vector_bytes))
    out = empty_like(x)
    probe.launch(x, out, lanes, grid=1, group=1)
    if not np.allclose(out.numpy()[1:], np.exp(host[1:])):
        sys.exit("error: a wrong result")
