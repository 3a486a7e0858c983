"""What `ruda check` tries of the Fourier transforms."""

import functools
from typing import Any

import numpy as np

from ruda import fft
from ruda.core import float32, float64
from ruda.kernels.check import SINGLE_AND_DOUBLE, Case, Operand, Timing

_case = functools.partial(Case, tolerance={float32: 1e-6, float64: 1e-14}.__getitem__)


def _complex(*shape: int) -> Operand:
    return lambda rng: rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def _rfft_gradient(x: Any, grad: Any) -> Any:
    return np.fft.ifft(grad, x.shape[-1], norm="forward").real


FAMILIES = {
    "fft": [
        _case("fft.fft", "37 lines of 1024", [_complex(37, 1024)], fft.fft, np.fft.fft, SINGLE_AND_DOUBLE),
        _case("fft.ifft", "5 lines of the prime 1009", [_complex(5, 1009)], fft.ifft, np.fft.ifft),
        _case("fft.fft", "one line of 98,304", [_complex(98_304)], fft.fft, np.fft.fft),
        _case("fft.rfft2", "3 of 105×120", [(3, 105, 120)], fft.rfft2, np.fft.rfft2),
        _case(
            "fft.rfft_backward", "19 lines of 400", [(19, 400), _complex(19, 201)], fft.rfft_backward, _rfft_gradient
        ),
        _case("fft.fftshift", "105×121", [(105, 121)], fft.fftshift, np.fft.fftshift),
    ]
}
TIMINGS = [Timing("fft.rfft", fft.rfft, lambda scale: [(16 * scale, 2048)], lambda scale: 16 * scale * 2.5 * 2048 * 11)]
