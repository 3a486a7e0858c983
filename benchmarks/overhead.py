"""What the host spends on a small warm call and on each launch of a replay, against a bare launch."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.method import ROUNDS, Row, row_of
from ruda import dnn
from ruda.kernels import Tensor, asarray, get_runtime, synchronize
from ruda.kernels._runtime.cuda import devices, nvrtc
from ruda.kernels.plan import Recording, Replay
from ruda.kernels.storage import storage_of

_CALLS = 200
_REPLAYED_LAUNCHES = 50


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


def _replay(x: Tensor) -> Callable[[], object]:
    """A chain of tiny launches, each of which reads an input of its own, as the layers of a model do."""
    terms = [x + 1 for _ in range(_REPLAYED_LAUNCHES)]
    recording = Recording(x.runtime, [x, *terms])
    plan = recording.finish([recording.run(lambda: sum(terms, x))])
    assert plan is not None
    assert len(plan.calls) == _REPLAYED_LAUNCHES
    replay, inputs = Replay(plan), [storage_of(each) for each in (x, *terms)]
    return lambda: replay.run(inputs, None, ())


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
    # Each with the number by which its time is divided.
    calls: dict[str, tuple[Callable[[], object], int]] = {
        "tiny conv2d": (lambda: dnn.conv2d(x, weight, padding=1), 1),
        "tiny prepared conv": (lambda: prepared(x), 1),
        "tiny x + x": (lambda: x + x, 1),
        f"each of a replay's {_REPLAYED_LAUNCHES} tiny kernels": (_replay(x), _REPLAYED_LAUNCHES),
    }
    for name, (call, count) in calls.items():
        with runtime.context if on_cuda else contextlib.nullcontext():
            rounds = [(_per_call(call) / count, _per_call(bare)) for _ in range(5 * ROUNDS)]
        ours, peer = zip(*rounds, strict=True)
        yield row_of("overhead", f"{name}, against a bare launch", ours, {"": peer})
