"""What the host spends on a small warm call, against a bare launch."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.method import ROUNDS, Row
from ruda import dnn
from ruda.kernels import asarray, get_runtime, synchronize
from ruda.kernels._runtime.cuda import devices, nvrtc

_CALLS = 200


def _bare_opencl_launch(runtime: Any) -> Callable[[], object]:
    import pyopencl as cl

    queue = runtime.queue
    kernel = cl.Program(queue.context, "__kernel void nothing(__global float *x) {}").build().nothing
    kernel.set_scalar_arg_dtypes([None])
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
    return lambda: kernel(queue, (1,), (1,), buffer)


def _bare_cuda_launch(runtime: Any) -> Callable[[], object]:
    from pycuda import driver

    source = 'extern "C" __global__ void __launch_bounds__(1) nothing(float *x) {}'
    cubin = nvrtc.compile_source(source, "nothing", devices.architecture(runtime.context.index)).cubin
    with runtime.context:
        function = driver.module_from_buffer(cubin).get_function("nothing").prepare("P")
    return lambda: function.prepared_async_call((1, 1), (1, 1, 1), None, 0)


def _per_call(call: Callable[[], object]) -> float:
    call()
    synchronize()
    began = time.perf_counter()
    for _ in range(_CALLS):
        call()
    synchronize()
    return (time.perf_counter() - began) / _CALLS


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x, weight = (asarray(rng.standard_normal(shape, np.float32)) for shape in ((1, 4, 8, 8), (4, 4, 3, 3)))
    prepared = dnn.prepare_conv(weight, padding=1)
    # The peer is an empty kernel with one buffer, launched by the back end's own library.
    runtime: Any = get_runtime()
    on_cuda = runtime.device.backend == "cuda"
    bare = (_bare_cuda_launch if on_cuda else _bare_opencl_launch)(runtime)
    calls: dict[str, Callable[[], object]] = {
        "tiny conv2d": lambda: dnn.conv2d(x, weight, padding=1),
        "tiny prepared conv": lambda: prepared(x),
        "tiny x + x": lambda: x + x,
    }
    for name, call in calls.items():
        with runtime.context if on_cuda else contextlib.nullcontext():
            rounds = [(_per_call(call), _per_call(bare)) for _ in range(5 * ROUNDS)]
        ours, peer = map(statistics.median, zip(*rounds, strict=True))
        yield Row("overhead", f"{name}, against a bare launch", ours, peer, statistics.median(b / a for a, b in rounds))
