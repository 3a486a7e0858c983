"""Batch norm with running statistics, on the device: `(x - mean) * scale + bias`.

The mean is subtracted first. Folded into the bias, one that is far beyond the spread would cost digits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.metadata import channels_last_order, is_dense
from ruda.kernels.dsl import Pointer, Value, sqrt
from ruda.kernels.dsl.arguments import pointer, scalar
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index


class Parameters(NamedTuple):
    """Each has an element for each channel."""

    mean: Ref
    variance: Ref
    weight: Ref | None
    bias: Ref | None


def are_pixels(*images: Ref) -> bool:
    """Whether each is a run of pixels without gaps, whose channels are adjacent."""
    return all(is_dense(image, channels_last_order(image.ndim)) for image in images)


def scale_of(variance: Value, eps: Value, weight: Value | None = None) -> Value:
    """`weight / sqrt(variance + eps)`."""
    rstd = 1 / sqrt(variance + eps)
    return rstd if weight is None else rstd * weight


def affine(x: Value, mean: Value, scale: Value, bias: Value | None) -> Value:
    return (x - mean) * scale if bias is None else (x - mean) * scale + bias


@dataclass(frozen=True)
class Channels:
    """`Parameters` as a kernel's argument. Each is a pointer and a stride, and is `aligned` for vectors or not."""

    vectors: tuple[tuple[Pointer, Index] | None, ...]
    eps: Value
    aligned: bool

    @staticmethod
    def of(parameters: Parameters, eps: Scalar, aligned: bool = False) -> Channels:
        vectors = tuple(None if x is None else (pointer(x), axes.stride_of(x.strides[0])) for x in parameters)
        return Channels(vectors, scalar(eps), aligned)

    def coefficients(self, first: Index, lanes: int) -> tuple[Value, Value, Value | None]:
        """The mean, the scale and the bias of `lanes` channels from `first` on."""
        mean, variance, weight, bias = (
            None if x is None else axes.load_lanes(x[0], first * x[1], x[1], lanes, self.aligned) for x in self.vectors
        )
        assert mean is not None
        assert variance is not None
        return mean, scale_of(variance, self.eps, weight), bias
