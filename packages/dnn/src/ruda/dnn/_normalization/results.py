"""What the norms give besides a tensor."""

from typing import NamedTuple

from ruda.kernels import Tensor


class NormResult(NamedTuple):
    """`rstd` is `1 / sqrt(variance + eps)`. The statistics are at least float32."""

    output: Tensor
    mean: Tensor
    rstd: Tensor


class RMSNormResult(NamedTuple):
    """`rstd` is `1 / sqrt(mean(x ** 2) + eps)`, and at least float32."""

    output: Tensor
    rstd: Tensor


class NormGradients(NamedTuple):
    """Each is None if it was not needed, as that of an absent weight is.

    That of the bias has the type `bias_dtype`, by default that of the weight, or else of `x`.
    """

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class RMSNormGradients(NamedTuple):
    """Each is None if it was not needed, or its input is absent."""

    x: Tensor | None
    weight: Tensor | None
