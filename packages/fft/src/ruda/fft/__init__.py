"""Fast Fourier transforms of any length, with NumPy's conventions.

A result keeps the order of its operand's axes in memory. `out` needs the result's shape, and may be `x`. A NaN or an
infinity spoils only its own line. The relative error in the 2-norm is below 1e-6 in single precision and 1e-14 in
double, for prime lengths too. The gradient of `fft` is `ifft` of `grad`, and the other way round, with the norms
"backward" and "forward" exchanged.

Time grows as `n log n` for every length, and is least for those of `next_fast_len`. A prime factor above 13 on a GPU,
or 31 on a CPU, costs two transforms of about twice the length. A real transform of even length costs a complex one of
half that length. A few kernels serve every length on a CPU; a GPU compiles one for each. Their tables stay on the
device with the plans, and count in `runtime.stats().bytes_in_use`.
"""

from ruda.core import __version__ as __version__
from ruda.fft._api import (
    fft,
    fft2,
    fftn,
    ifft,
    ifft2,
    ifftn,
    irfft,
    irfft2,
    irfft_backward,
    irfft_split,
    irfftn,
    rfft,
    rfft2,
    rfft_backward,
    rfft_split,
    rfftn,
)
from ruda.fft._frequencies import fftfreq, fftshift, ifftshift, next_fast_len, rfftfreq

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "irfft",
    "irfft2",
    "irfft_backward",
    "irfft_split",
    "irfftn",
    "next_fast_len",
    "rfft",
    "rfft2",
    "rfft_backward",
    "rfft_split",
    "rfftfreq",
    "rfftn",
]
