"""The three operators under `torch.fft`.

Their meta kernels give the strides of cuFFT's or MKL's results, or contiguous ones in a build with neither.
"""

from typing import Final

from ruda import fft
from ruda.kernels import Tensor
from ruda.torch._dispatch import native

# By ATen's number for the divisor: none, the root of the length, and the length.
_FORWARD: Final = ("backward", "ortho", "forward")
_INVERSE: Final = _FORWARD[::-1]


@native("_fft_c2c", overrules_meta=True)
def complex_to_complex(x: Tensor, dims: list[int], divisor: int, is_forward: bool) -> Tensor:
    if not dims:
        return x
    return fft.fftn(x, None, dims, _FORWARD[divisor]) if is_forward else fft.ifftn(x, None, dims, _INVERSE[divisor])


@native("_fft_r2c", overrules_meta=True)
def real_to_complex(x: Tensor, dims: list[int], divisor: int, is_onesided: bool) -> Tensor:
    return (fft.rfftn if is_onesided else fft.fftn)(x, None, dims, _FORWARD[divisor])


@native("_fft_c2r", overrules_meta=True)
def complex_to_real(x: Tensor, dims: list[int], divisor: int, length: int) -> Tensor:
    return fft.irfftn(x, [*(x.shape[dim] for dim in dims[:-1]), length], dims, _INVERSE[divisor])
