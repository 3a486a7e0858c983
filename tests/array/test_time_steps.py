"""A scientist's time step under `jit`: NumPy's values, a few launches, and one recording."""

import numpy as np
import pytest

import ruda.array as xp
from ruda.array import roll, sin
from ruda.kernels import asarray, jit
from ruda.kernels.graph import Trace
from ruda.kernels.graph._nodes import Map
from ruda.kernels.graph._passes import optimized
from tests.support.jitted import launches

pytestmark = [pytest.mark.host, pytest.mark.float64]
N = 16


@pytest.fixture(autouse=True)
def no_warning(caplog):
    yield
    assert not caplog.get_records("call")


def navier_stokes(np):
    kx, ky = np.fft.fftfreq(N, 1 / N)[:, None], np.fft.rfftfreq(N, 1 / N)
    k2 = kx**2 + ky**2
    inverse = 1 / np.where(k2 == 0, 1, k2)

    def step(w):
        psi = w * inverse
        u, v, wx, wy = (np.fft.irfft2(1j * k * z) for k, z in ((ky, psi), (-kx, psi), (kx, w), (ky, w)))
        return (w - 0.01 * np.fft.rfft2(u * wx + v * wy) * (k2 < 25)) * np.exp(-1e-5 * k2)

    return step


def richardson_lucy(estimate, image, otf):
    blurred = xp.real(xp.fft.ifft2(xp.fft.fft2(estimate) * otf))
    return estimate * xp.fft.ifft2(xp.fft.fft2(image / xp.maximum(blurred, 1e-12)) * xp.conj(otf)).real


def work_of(function, *hosts):
    """For each node of a warm call, whether it is a map. Nothing is compiled."""
    trace = Trace()
    arguments = [trace.argument(xp.asarray(x)) for x in hosts]
    graph = optimized(trace.finish([trace.run(lambda: function(*arguments))]))
    assert all(node.is_fixed for node in graph.nodes)
    return [isinstance(node, Map) for node in graph.nodes if node.writes[0].array not in graph.invariant]


def test_there_is_one_map_between_transforms():
    real, spectrum = np.ones((N, N)), np.ones((N, N), complex)
    assert work_of(richardson_lucy, real, real, spectrum) == [False, True] * 4
    assert work_of(navier_stokes(xp), spectrum[:, : N // 2 + 1].copy()) == [True, False] * 5 + [True]


def test_the_parts_of_computed_numbers_are_fused(rng):
    def power(z, k):
        return (z * z.conj()).real * k[:, None] + (1j * z).imag.astype("float32") + z.real

    z, k = rng.normal(size=(N, N)) + 1j * rng.normal(size=(N, N)), rng.normal(size=N)
    function = jit(power)
    assert launches(function, xp.asarray(z), xp.asarray(k)) == 1
    np.testing.assert_allclose(function(xp.asarray(z), xp.asarray(k)).numpy(), power(z, k), atol=1e-12)


def test_the_namespace_is_pure_however_it_is_reached(rng):
    recordings = 0

    def step(module, u, t):
        nonlocal recordings
        recordings += 1
        slope = np.gradient(u, axis=0) + xp.diff(np.pad(u, ((0, 0), (1, 0)), "wrap"))
        return sin(roll(u, 1, 0)) * np.sin(np.pi * t) + module.multiply(slope, module.pi)

    host, function = rng.normal(size=(5, 20)), jit(step)
    for t in 0.1, 0.2, 0.3:
        slope = np.gradient(host, axis=0) + host - np.roll(host, 1, 1)
        expected = np.sin(np.roll(host, 1, 0)) * np.sin(np.pi * t) + np.pi * slope
        np.testing.assert_allclose(function(xp, xp.asarray(host), t).numpy(), expected, atol=1e-12)
    assert recordings == 1
    assert launches(function, xp, xp.asarray(host), 0.4) == 1


@pytest.mark.parametrize(
    "function",
    [lambda u, h: u + h / 3, lambda u, h: xp.asarray(h / 3) + u, lambda u, h: xp.add(u, np.divide(h.ravel(), 3))],
)
@pytest.mark.parametrize("given", [xp.asarray, asarray, np.asarray])
def test_host_arrays_promote_as_without_jit(function, given, runtime):
    if given is not xp.asarray:
        function = lambda u, h, inner=function: inner(xp.asarray(u), h)  # noqa: E731
    u, jitted = np.linspace(0, 1, 5), jit(function)
    for h in np.arange(5), np.arange(5) + 1:
        compiles = runtime.stats().compiles
        got = jitted(given(u), h)
        assert type(got) is xp.Array
        np.testing.assert_allclose(got.numpy(), u + h / 3, rtol=1e-15)
    assert runtime.stats().compiles == compiles
    assert "divide + " in jitted.explain(given(u), h)
