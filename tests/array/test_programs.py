"""Programs as people write them for NumPy, run with nothing changed but `np`."""

import numpy
import pytest

import ruda.array as xp
from ruda.kernels import get_runtime, jit
from tests.support.numpy_twin import assert_agrees

pytestmark = [pytest.mark.host, pytest.mark.float64]

NOISE = numpy.random.default_rng(0).normal(size=(16, 4))


def split_step(np, jit):
    x, dx = np.linspace(-5, 5, 32, endpoint=False, retstep=True)
    k = 2 * np.pi * np.fft.fftfreq(len(x), d=dx)
    psi = np.exp(-((x - 1) ** 2)).astype(complex)

    @jit
    def step(psi, dt):
        return np.fft.ifft(np.exp(-0.5j * k**2 * dt) * np.fft.fft(psi * np.exp(-0.5j * x**2 * dt)))

    while True:
        psi = step(psi, 0.01)
        yield psi


def softmax_regression(np, jit):
    X, y, W = np.array(NOISE), np.array([0, 2, 1, 1] * 4), np.zeros((4, 3))

    @jit
    def step(W):
        p = np.exp(X @ W)
        p /= np.sum(p, axis=1, keepdims=True)
        loss = -np.log(p[range(16), y]).sum()
        p[range(16), y] -= 1
        W -= 0.1 * np.dot(X.T, p)
        return loss

    while True:
        yield step(W), W


def mandelbrot(np, jit):
    y, x = np.ogrid[-1.4:1.4:12j, -2:0.8:12j]
    c = x + y * 1j
    z, shade, inside = np.zeros_like(c), np.zeros(c.shape), np.full(c.shape, True)
    while True:
        z[inside] = z[inside] ** 2 + c[inside]
        inside[np.abs(z) > 2] = False
        shade += inside
        yield z, np.uint8(shade)


def gaussian_elimination(np, jit):
    while True:
        M, x = np.c_[NOISE[:4], np.ones(4)], np.empty(4)
        for k in range(4):
            pivot = np.argmax(np.abs(M[k:, k])) + k
            M[[k, pivot]] = M[[pivot, k]]
            for i in range(k + 1, 4):
                factor = M[i, k] / M[k, k]
                M[i, k:] -= factor * M[k, k:]
        for i in reversed(range(4)):
            x[i] = (M[i, -1] - M[i, i + 1 : 4] @ x[i + 1 :]) / M[i, i]
        yield M, x


@pytest.mark.parametrize(
    ("program", "is_jitted"),
    [
        *[(each, False) for each in (split_step, softmax_regression, mandelbrot, gaussian_elimination)],
        *[(each, True) for each in (split_step, softmax_regression)],
    ],
)
def test_a_port_agrees_and_stops_compiling(program, is_jitted):
    ours, numpys = program(xp, jit if is_jitted else lambda f: f), program(numpy, lambda f: f)
    compiles = []
    for _ in range(5):
        assert_agrees(next(ours), next(numpys))
        compiles.append(get_runtime().stats().compiles)
    assert compiles[-1] == compiles[1]
