"""The CPU kernels that multiply bfloat16s in pairs. On a processor that cannot, they run in their portable form."""

import dataclasses
import platform

import numpy as np
import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import bfloat16, float32
from ruda.kernels._render import PoclCpuPrinter
from tests.support import references
from tests.support.arrays import assert_close, assert_same, differentiated, normal, on_device
from tests.support.runtimes import Planner, twin


@pytest.fixture(scope="module")
def pairing():
    runtime = rk.get_runtime()
    if runtime.schedule != "cpu":
        pytest.skip("only the CPU schedule has pairs")
    # So little local memory cuts K into several blocks.
    return twin(runtime, "cpu", bfloat16_pairs=True, local_bytes=min(runtime.limits.local_bytes, 2**16))


@pytest.fixture(autouse=True)
def _in_pairs(pairing):
    with rk.use(pairing):
        yield


def among_nans(host, is_transposed=False):
    """A view whose rows, or columns, are contiguous, begin at odd and even places, and have NaNs all around."""
    stored = np.swapaxes(host, -1, -2) if is_transposed else host
    around = np.pad(stored.astype(float32), [(0, 0)] * (host.ndim - 2) + [(1, 1)] * 2, constant_values=np.nan)
    view = rk.asarray(around.astype(host.dtype))[..., 1:-1, 1:-1]
    return view.permute(*range(host.ndim - 2), host.ndim - 1, host.ndim - 2) if is_transposed else view


def whole_numbers(rng, *shape):
    """Their sums are exact in float32, but not in bfloat16."""
    return rng.integers(-99, 100, shape).astype(bfloat16)


@pytest.mark.parametrize(
    ("m", "form", "is_steady"), [(23, "NT", False), (23, "TN", False), (23, "NN", True), (3, "NT", False)]
)
def test_products_are_exact_and_read_nothing_beyond_an_odd_k(m, form, is_steady, rng, environment):
    for k in (17, 67) if environment == "oclgrind" else (17, 67, 600, 1501):
        a, b = whole_numbers(rng, m, k), whole_numbers(rng, k, 29)
        left, right = among_nans(a, form[0] == "T"), among_nans(b, form[1] == "T")

        def product(left, right=right):
            return dnn.matmul(left, right, out_dtype=float32)

        assert_same((rk.jit(product) if is_steady else product)(left), a.astype(float32) @ b.astype(float32))


@pytest.mark.parametrize("layout", ["channels_last", pytest.param("contiguous", marks=pytest.mark.large)])
def test_convolutions_with_odd_numbers_of_channels_and_positions(layout, rng):
    x, weight = normal(rng, 1, 11, 3, 19, dtype=bfloat16), normal(rng, 13, 11, 3, 3, dtype=bfloat16)
    expected, grad, (_, weight_grad) = differentiated(lambda x, w: F.conv2d(x, w, padding=1), rng, x, weight)
    x, weight, grad = (on_device(host, layout) for host in (x, weight, grad))
    options = {"padding": 1, "strategy": "implicit_gemm"}
    assert_close(dnn.prepare_conv(weight, **options)(x), expected, bfloat16)
    assert_close(dnn.conv2d_weight_backward(x, weight, grad, **options), weight_grad, bfloat16)


@pytest.mark.parametrize("queries", [1, 11])
def test_attention_with_odd_sizes_and_nans_in_the_hidden_keys(queries, rng):
    mask = np.arange(15) % 3 > 0
    hosts = [normal(rng, length, width, dtype=bfloat16) for length, width in ((queries, 35), (15, 35), (15, 5))]
    expected, grad, gradients = differentiated(lambda *x: references.attention(*x, mask, None), rng, *hosts)
    clean = dnn.attention(*map(among_nans, hosts), mask)
    assert_close(clean, expected, bfloat16)
    hosts[1][~mask], hosts[2][~mask] = np.nan, np.inf
    factors = list(map(among_nans, hosts))
    output, stats = dnn.attention_with_stats(*factors, mask)
    assert_same(output, clean.numpy())
    if queries > 1:
        found = dnn.attention_backward(*factors, among_nans(grad), output, stats, attn_mask=mask)
        for ours, theirs in zip(found, gradients, strict=False):
            assert_close(ours, theirs, bfloat16)


@pytest.mark.large
def test_the_instruction_compiles(runtime):
    """The kernel is not run, so any x86 processor will do."""
    if not (runtime._is_pocl_cpu and platform.machine() == "x86_64"):
        pytest.skip("it needs PoCL on x86")
    with rk.use(Planner("cpu")) as planner:
        planner.limits = dataclasses.replace(planner.limits, vector_bytes=64, bfloat16_pairs=True)
        dnn.linear(rk.empty((1, 64), bfloat16), rk.empty((64, 64), bfloat16))
    (function,) = planner.functions
    printer = PoclCpuPrinter(function, 128, avx512=True, declares=runtime._skips_header, bfloat16_pairs=True)
    source = printer.render()
    assert "vdpbf16ps" in source
    assert runtime._compile_job(printer, source)()
