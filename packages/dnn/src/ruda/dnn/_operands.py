"""The checks that operators share."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.dtypes import FLOATS, HALVES, DType, as_dtype, float32
from ruda.core.metadata import image_like
from ruda.core.numbers import converted
from ruda.kernels.plan import Builder, Ref


def float_type(operator: str, wide: Collection[str] = ("bias",), /, **operands: Metadata | None) -> DType:
    """The one float type of the operands. The `wide` ones may be float32 beside half data."""
    (first, leader), *others = ((name, x) for name, x in operands.items() if x is not None)
    dtype = leader.dtype
    if dtype not in FLOATS:
        raise DTypeError(f"{operator}: {first} is {dtype}; cast it to one of {', '.join(map(str, FLOATS))}")
    for name, x in others:
        if x.dtype != dtype and not (name in wide and dtype in HALVES and x.dtype == float32):
            raise DTypeError(f"{operator}: {name} is {x.dtype} but {first} is {dtype}; cast one with astype")
    return dtype


def result_type(operator: str, out_dtype: Any, default: DType) -> DType:
    dtype = default if out_dtype is None else as_dtype(out_dtype, operator)
    if dtype not in FLOATS:
        raise DTypeError(f"{operator}: out_dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype}")
    return dtype


def check_image(operator: str, x: Metadata, rank: int, name: str = "x") -> None:
    if x.ndim != rank + 2:
        spatial = {1: "L", 2: "H, W", 3: "D, H, W"}.get(rank, f"and {rank} spatial axes")
        raise ShapeError(f"{operator}: {name} must have {rank + 2} axes, [N, C, {spatial}], but its shape is {x.shape}")
    if 0 in x.shape[2:]:
        raise ShapeError(f"{operator}: {name} has shape {x.shape}; only its batch and channels may be empty")


def check_shape(operator: str, name: str, layout: Metadata, shape: tuple[int, ...], whose: str) -> None:
    if layout.shape != shape:
        raise ShapeError(f"{operator}: {name} must have shape {shape}, as {whose}, but its shape is {layout.shape}")


def as_real(operator: str, name: str, given: Any, wanted: str, low: float, high: float) -> float:
    is_real = type(given) is float or (isinstance(given, numbers.Real) and not isinstance(given, bool))
    if not is_real or not low <= given <= high:
        raise OptionError(f"{operator}: {name} must be {wanted}, got {given!r}")
    return given if type(given) is float else converted(float, given)


def as_flag(operator: str, name: str, given: Any) -> bool:
    if not isinstance(given, bool | np.bool_):
        raise OptionError(f"{operator}: {name} must be True or False, got {given!r}")
    return bool(given)


def as_alignment(operator: str, align_corners: Any) -> bool:
    """None is PyTorch's default."""
    return align_corners is not None and as_flag(operator, "align_corners", align_corners)


def resized_like(plan: Builder, x: Metadata, sizes: Sequence[int]) -> Ref:
    """A new image with the batch, the channels and the memory format of `x`."""
    return plan.empty(image_like(x, (*x.shape[:2], *sizes)))


def check_image_grad(operator: str, x: Metadata, grad: Metadata, sizes: tuple[int, ...] | None = None) -> None:
    """Without `sizes`, any spatial sizes will do."""
    float_type(operator, x=x, grad=grad)
    if sizes is not None and grad.shape != x.shape[:2] + sizes:
        raise ShapeError(f"{operator}: grad must have the result's shape {x.shape[:2] + sizes}, got {grad.shape}")
    if grad.ndim != x.ndim or grad.shape[:2] != x.shape[:2]:
        raise ShapeError(
            f"{operator}: grad must have the batch, the channels and the {x.ndim} axes of x, whose shape is "
            f"{x.shape}; got {grad.shape}"
        )
