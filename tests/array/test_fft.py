import numpy as np
import pytest

import ruda.array as xp
from ruda.core import OptionError
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host

REAL = np.random.default_rng(0).standard_normal((8, 8))
COMPLEX = REAL + 1j * REAL.T


@pytest.mark.parametrize("name", ["fft", "ifft", "irfft", "hfft", "rfft", "ihfft"])
@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_transforms_along_one_axis(name, norm):
    x = REAL if name in ("rfft", "ihfft") else COMPLEX
    assert_like_numpy(lambda m, x: getattr(m.fft, name)(x, 8, -1, norm), x)


@pytest.mark.parametrize("name", ["fft2", "ifft2", "irfft2", "rfft2", "fftn", "ifftn", "irfftn", "rfftn"])
def test_transforms_along_several_axes(name):
    assert_like_numpy(lambda m, x: getattr(m.fft, name)(x, (8, 8), (0, 1)), REAL if name[0] == "r" else COMPLEX)


def test_integers_and_lists_are_transformed_in_double_precision():
    assert_like_numpy(
        lambda m, x: [m.fft.rfft(x), m.fft.rfft(REAL.tolist())], np.arange(64, dtype=np.int8).reshape(8, 8)
    )


def test_out_gets_the_result():
    assert_like_numpy(lambda m, x, out: m.fft.ihfft(x, out=out), REAL, COMPLEX[:, :5])


def test_frequencies_are_doubles_and_their_spacing_may_be_on_the_device():
    assert_like_numpy(lambda m, d: [m.fft.fftfreq(7, 0.1), m.fft.rfftfreq(7), m.fft.fftfreq(7, d)], 0.1)
    assert_agrees(xp.fft.fftfreq(6, dtype=xp.float32), np.fft.fftfreq(6).astype(np.float32))


def test_shifts():
    assert_like_numpy(lambda m, x: [m.fft.fftshift(x), m.fft.ifftshift(x, 1)], REAL[:5, :7])


def test_an_unknown_norm_is_named():
    with pytest.raises(OptionError, match="hfft: norm must be"):
        xp.fft.hfft(COMPLEX, norm="unitary")
