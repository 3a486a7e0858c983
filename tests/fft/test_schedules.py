"""One problem for each way through the kernels, in every environment; and the choices of other devices."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import fft
from ruda.core import float32, float64, int64
from ruda.kernels.dsl import _kernel
from tests.support import nvrtc
from tests.support.runtimes import Planner, twin
from tests.support.spectra import KINDS, assert_agrees, check, signal

IN_ONE_KERNEL = {
    "two stages": ("ifft", (19, 60), None, -1, "contiguous", float32),
    "one stage between two moves": ("fft", (5, 7), None, -1, "offset", float64),
    "columns, padded": ("fft", (2, 20, 18), 24, 1, "contiguous", float32),
    "real pairs, padded by half a pair": ("rfft", (3, 37), 40, -1, "flipped", float32),
    "back to real pairs, cropped": ("irfft", (17, 30), 48, -1, "contiguous", float32),
    "odd real columns": ("rfft", (9, 21), None, 0, "contiguous", float32),
    "a convolution, back to an odd length": ("irfft", (3, 19), 37, -1, "sliced", float32),
}
IN_PASSES = {
    "two passes, padded": ("ifft", (2, 250), 256, -1),
    "real pairs": ("rfft", (2, 512), None, -1),
    "back to real pairs": ("irfft", (2, 257), None, -1),
    "a prime": ("fft", (2, 127), None, -1),
}


@pytest.mark.parametrize(("name", "shape", "n", "axis", "layout", "dtype"), IN_ONE_KERNEL.values(), ids=IN_ONE_KERNEL)
def test_a_length_that_fits_one_kernel(name, shape, n, axis, layout, dtype, rng):
    check(name, signal(rng, name, *shape, dtype=dtype), n, axis, "ortho", layout=layout)


@pytest.fixture(scope="module")
def cramped():
    """A device that holds no more than 128 points of a line."""
    runtime = rk.get_runtime()
    return twin(runtime, vector_bytes=16, local_bytes=5120 if runtime.schedule == "cpu" else 2048)


@pytest.mark.parametrize(("name", "shape", "n", "axis"), IN_PASSES.values(), ids=IN_PASSES)
def test_a_length_that_takes_several_passes(name, shape, n, axis, cramped, rng):
    before = cramped.stats().launches
    with rk.use(cramped):
        check(name, signal(rng, name, *shape), n, axis)
    assert cramped.stats().launches > before + 1


@pytest.mark.host
@pytest.mark.parametrize(("name", "shape", "n", "axis"), [("fft", (9001,), 2**16, 0), ("irfft", (300, 5), 1001, 0)])
def test_three_passes_and_odd_real_columns(name, shape, n, axis, cramped, rng):
    with rk.use(cramped):
        check(name, signal(rng, name, *shape), n, axis)


@pytest.mark.large
@pytest.mark.gpu_schedule
@pytest.mark.parametrize(
    ("name", "n"), [("fft", 4096), ("rfft", 2 * 17)], ids=["a full group", "a convolution of pairs"]
)
def test_the_gpus_own_cases(name, n, rng):
    check(name, signal(rng, name, 3, n))


def test_irfft_does_not_assume_a_hermitian_spectrum():
    spectrum = np.zeros((17, 30), np.complex64)
    spectrum[:, 0], spectrum[:, 24] = complex(48, np.nan), complex(0, 500)
    assert_agrees(fft.irfft(spectrum, 48), np.ones((17, 48)))


@pytest.mark.host
def test_avx2_with_64_bit_indices(runtime, rng, monkeypatch):
    monkeypatch.setattr(_kernel, "NARROW_INDEX_LIMIT", 0)
    with rk.use(twin(runtime, "cpu", vector_bytes=32, vector_registers=16, local_bytes=2**15)) as wide:
        for name in KINDS:
            check(f"{name}2", signal(rng, name, 2, 41, 66))
        check("fft", signal(rng, "fft", 3, 1000))
    assert all(any(scalar.type.dtype == int64 for scalar in function.scalars) for function in wide._programs)


@pytest.fixture
def _rows_of_any_batch(monkeypatch):
    monkeypatch.setattr("ruda.fft._cpu.rows._LEAST_POINTS", 0)


@pytest.mark.usefixtures("_rows_of_any_batch")
@pytest.mark.parametrize(
    ("vector_bytes", "dtype", "lengths"),
    [
        pytest.param(16, float32, [20], marks=pytest.mark.oclgrind),
        pytest.param(32, float64, [16, 20, 4 * 31], marks=pytest.mark.host),
        pytest.param(64, float32, [64, 8 * 15, 256, 16 * 17, 16 * 120, 2**14], marks=pytest.mark.host),
    ],
)
def test_contiguous_lines_one_at_a_time(runtime, rng, vector_bytes, dtype, lengths):
    with rk.use(twin(runtime, "cpu", vector_bytes=vector_bytes)) as cpu:
        for n in lengths:
            for name, points, given in (
                ("fft", n, n),
                ("ifft", n, n + 3),
                ("rfft", 2 * n, 2 * n),
                ("irfft", 2 * n, n + 1),
            ):
                check(name, signal(rng, name, 3, given, dtype=dtype), points, -1, "ortho")
    assert {function.name for function in cpu._programs} == {"fft_rows"}


@pytest.mark.host
def test_contiguous_lines_in_place_with_odd_edges_and_in_gradients(rng):
    host = signal(rng, "fft", 2, 5, 2048)
    x = rk.asarray(host)[:, 1:]
    assert_agrees(fft.ifft(x, out=x), np.fft.ifft(host[:, 1:].astype(complex)))
    spectrum, real = host[0, :, :1025].astype(complex), signal(rng, "rfft", 5, 2048)
    weights = np.r_[1, [2] * 1023, 1] / 2048
    assert_agrees(fft.irfft_backward(host[0, :, :1025], real), np.fft.rfft(real.astype(float64)) * weights)
    assert_agrees(fft.rfft_backward(real, host[0, :, :1025]), np.fft.irfft(spectrum / weights))
    host[0, :, :1025:1024].imag = np.nan
    assert_agrees(fft.irfft(host[0, :, :1025]), np.fft.irfft(spectrum))


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("fft", (4096, 8192), "c8"),
        ("rfft", (4096, 1009), "f4"),
        ("irfft", (4096, 961), "c16"),
        ("fft", (16, 2**20), "c8"),
    ],
)
def test_an_h100s_kernels_keep_their_points_in_registers(name, shape, dtype):
    with rk.use(Planner("gpu")) as planner:
        getattr(fft, name)(rk.empty(shape, dtype))
    assert len(planner.functions) == (2 if shape[1] > 8192 else 1)
    for function in planner.functions:
        assert " 0 bytes stack frame, 0 bytes spill stores" in nvrtc.compile_for(function, "sm_90a").log
