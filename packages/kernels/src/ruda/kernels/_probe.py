"""Runs one kernel on a driver that may abort the process: `python -m ruda.kernels._probe INDEX BYTES`."""

import sys

import numpy as np

from ruda.core import DeviceError
from ruda.kernels import asarray, empty_like
from ruda.kernels._runtime.opencl import pocl
from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime
from ruda.kernels.dsl import Pointer, exp, kernel


@kernel
def probe(x: Pointer, out: Pointer, lanes: int) -> None:
    out.store(1, exp(x.load(1, lanes)))


def main(index: int, vector_bytes: int) -> None:
    """Print `pocl.WORKS`, or why no width would work."""
    lanes = vector_bytes // 4
    host = np.linspace(-1, 1, lanes + 1, dtype=np.float32)
    x = asarray(host, runtime=OpenCLRuntime._unprobed(index, vector_bytes))
    out = empty_like(x)
    try:
        probe.launch(x, out, lanes, grid=1, group=1)
    except DeviceError as error:
        print(str(error).removeprefix("probe: "))
        return
    if not np.allclose(out.numpy()[1:], np.exp(host[1:])):
        sys.exit("error: a wrong result")
    print(pocl.WORKS)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
