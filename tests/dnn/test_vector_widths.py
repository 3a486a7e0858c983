"""The CPU kernels for graphs and for decoding, with the vectors of other processors than this one."""

import dataclasses
import platform

import numpy as np
import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import float16
from ruda.kernels._render import PoclCpuPrinter
from tests.support import references
from tests.support.arrays import assert_close, exact, normal, on_device
from tests.support.runtimes import Planner, twin

pytestmark = [pytest.mark.opencl, pytest.mark.large]


@pytest.fixture(params=[64, 16], ids=["AVX-512", "NEON"])
def _other_processor(request, runtime):
    with rk.use(twin(runtime, "cpu", vector_bytes=request.param, vector_registers=32, compute_units=3)):
        yield


@pytest.mark.usefixtures("_other_processor")
def test_steady_convolutions_whose_channels_leave_part_of_a_vector(rng):
    def network(x, weights, conv2d, relu, **winograd):
        x = relu(conv2d(x, weights[0], stride=2, padding=1))
        x = conv2d(x, weights[1], padding=1, groups=24) + x
        return conv2d(x, weights[2], padding=1, **winograd)

    x, *hosts = (normal(rng, *shape) for shape in [(1, 3, 9, 53), (24, 3, 3, 3), (24, 1, 3, 3), (45, 24, 3, 3)])
    image, weights = on_device(x, "channels_last"), list(map(rk.asarray, hosts))
    traced = rk.jit(lambda x: network(x, weights, dnn.conv2d, prim.relu, strategy="winograd"))
    assert_close(traced(image), network(exact(x), list(map(exact, hosts)), F.conv2d, F.relu))
    assert all(name in traced.explain(image) for name in ("stem_cpu", "depthwise_cpu", "winograd_prepared_cpu"))


@pytest.mark.usefixtures("_other_processor")
@pytest.mark.parametrize(("rows", "layout"), [(20, "contiguous"), (7, "contiguous"), (3, "reversed_axes")])
def test_products_with_steady_halves(rows, layout, rng):
    x, weight, residual = (normal(rng, *shape, dtype=float16) for shape in [(rows, 67), (67, 115), (rows, 115)])
    steady = on_device(weight, layout)
    result = rk.jit(lambda x, residual: dnn.matmul(x, steady) + residual)(x, residual)
    assert_close(result, exact(x) @ exact(weight) + exact(residual), float16)


@pytest.mark.usefixtures("_other_processor")
def test_attention_for_one_query(rng):
    factors, mask = [normal(rng, 2, length, 22) for length in (1, 83, 83)], np.arange(83) % 3 > 0
    assert_close(dnn.attention(*factors, mask), references.attention(*map(exact, factors), mask, None))


@pytest.mark.usefixtures("_other_processor")
def test_attention_with_ragged_blocks_of_queries_and_keys(rng):
    factors, mask = [normal(rng, 2, length, 22) for length in (70, 101, 101)], np.arange(101) < 90
    assert_close(dnn.attention(*factors, mask), references.attention(*map(exact, factors), mask, None))


def test_avx512_converts_halves_without_calls(runtime):
    """A call in the inner loop would spill every sum. The kernel is only compiled, so any x86 processor will do."""
    if not (runtime._is_pocl_cpu and platform.machine() == "x86_64"):
        pytest.skip("it needs PoCL on x86")
    with rk.use(Planner("cpu")) as planner:
        planner.limits = dataclasses.replace(planner.limits, vector_bytes=64)
        dnn.linear(rk.empty((1, 64), float16), rk.empty((64, 64), float16))
    (function,) = planner.functions
    printer = PoclCpuPrinter(function, builtin_bytes=128, avx512=True, declares=runtime._skips_header)
    binary = runtime._compile_job(printer, printer.render())()
    assert b"vload_half" in binary, "single halves do call it"
    assert not any(name in binary for name in (b"load_half8", b"load_half16", b"store_half8", b"store_half16"))
