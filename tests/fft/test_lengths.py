"""Every length is exact. A few kernels serve them all on a CPU, so sweeps cost little there."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import fft
from ruda.core import float32, float64
from tests.support.spectra import KINDS, assert_agrees, check, signal

# A GPU compiles a kernel for each length.
everywhere = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=mark, id=f"{dtype}-{mark.name}")
        for dtype in (float32, float64)
        for mark in (pytest.mark.host, pytest.mark.slow)
    ],
)


@everywhere
@pytest.mark.parametrize("name", KINDS)
def test_every_length_to_128(name, dtype, rng):
    for n in range(1, 129):
        check(name, signal(rng, name, 19, n, dtype=dtype), n)


@everywhere
@pytest.mark.parametrize("name", KINDS)
def test_a_sample_of_longer_lengths(name, dtype, rng):
    drawn = np.exp(rng.uniform(np.log(129), np.log(2**16), 6)).astype(int).tolist()
    for n in (*drawn, *map(fft.next_fast_len, drawn), 1009, 4096, 65537, 2 * 10007, 1009 * 64, 3**9):
        check(name, signal(rng, name, 2, n, dtype=dtype), n)


@pytest.mark.host
@pytest.mark.parametrize(("name", "n"), [("fft", 2**22), ("irfft", 2**21), ("rfft", 1000003)])
def test_millions_of_points(name, n, rng):
    """The square of an index passes 2^32 long before the last of these."""
    check(name, signal(rng, name, n), n)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_a_sample_up_to_2_to_the_22(name, dtype, rng):
    for n in (*rng.integers(2**17, 2**22, 3).tolist(), 2**22, 4194301):
        check(name, signal(rng, name, n, dtype=dtype), n)


@pytest.mark.host
@pytest.mark.parametrize(("name", "shape"), [("fft", (2100, 1024)), ("irfft", (3300, 1001)), ("rfft", (67, 20000))])
def test_batches_larger_than_the_caches(name, shape, rng):
    check(name, signal(rng, name, *shape))


@pytest.mark.host
def test_a_batch_of_prime_columns_takes_little_scratch(runtime, rng):
    host = signal(rng, "fft", 10007, 600)
    x = rk.asarray(host)
    runtime.reset_peak()
    before = runtime.stats().bytes_in_use
    spectrum = fft.fft(x, axis=0)
    assert runtime.stats().peak_bytes - before <= 3 * host.nbytes + 2**26
    assert_agrees(spectrum[:, ::59], np.fft.fft(host[:, ::59].astype(np.complex128), axis=0))


@pytest.mark.large
def test_pieces_of_a_batch_may_start_at_odd_elements(rng, monkeypatch):
    monkeypatch.setattr("ruda.fft._passes._CONVOLVED_BYTES", 1)
    host = signal(rng, "rfft", 3, 2 * 10007 + 1)
    assert_agrees(fft.rfft(host, 2 * 10007), np.fft.rfft(host.astype(float64), 2 * 10007))


@pytest.mark.host
def test_pieces_of_a_batch_in_place_and_in_two_tensors(rng, monkeypatch):
    """Seven lines are three pieces of two, and one more."""
    n = 3**9
    monkeypatch.setattr("ruda.fft._passes._CACHED_BYTES", 2 * 8 * n)
    host, real = signal(rng, "fft", 7, n), signal(rng, "rfft", 7, 2 * n)
    x = rk.asarray(host)
    assert_agrees(fft.fft(x, out=x), np.fft.fft(host.astype(complex)))
    parts = fft.rfft_split(real)
    assert_agrees(parts[0] + 1j * parts[1], np.fft.rfft(real.astype(float64)))
    assert_agrees(fft.irfft_split(*parts), real)


@pytest.mark.host
def test_new_lengths_compile_nothing_on_a_cpu(runtime, rng):
    check("fft", signal(rng, "fft", 8))
    before = runtime.stats().compiles
    for n in (130, 331, 2310, 2**15):
        check("ifft", signal(rng, "ifft", n, 3), None, 0)
    assert runtime.schedule != "cpu" or runtime.stats().compiles == before
