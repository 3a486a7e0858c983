"""Fast Fourier transforms of any length, with NumPy's conventions. `docs/fft.md` is the guide."""

from ruda.fft._frequencies import fftfreq, fftshift, ifftshift, next_fast_len, rfftfreq
from ruda.fft._real import irfft_backward, irfft_split, rfft_backward, rfft_split
from ruda.fft._transforms import fft, fft2, fftn, ifft, ifft2, ifftn, irfft, irfft2, irfftn, rfft, rfft2, rfftn

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft", "irfft2",
    "irfft_backward", "irfft_split", "irfftn", "next_fast_len", "rfft", "rfft2", "rfft_backward", "rfft_split",
    "rfftfreq", "rfftn",
]  # fmt: skip
