"""Reductions over any set of axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ruda.kernels import Tensor, TensorLike
from ruda.prim._reductions import plan

Axes: TypeAlias = int | Sequence[int] | None


def sum(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`: an int, a tuple of them, or None for all axes. `keepdims` leaves those with size 1.

    Bools and integers give int64, except that uint64 stays. With `dtype`, the elements are cast to it first.

    >>> sum([[1.0, 2.0], [3.0, 4.0]], 0).numpy()
    array([4., 6.], dtype=float32)
    """
    return plan.total.named("sum")(x, axis, keepdims, dtype, False)


def prod(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, with the options and types of `sum`."""
    return plan.total.named("prod")(x, axis, keepdims, dtype, True)


def mean(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or NaN of no elements. Bools and integers give float32."""
    return plan.mean(x, axis, keepdims, dtype)


def var(x: TensorLike, axis: Axes = None, *, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean over `axis`, divided by their number less `ddof`. It is real."""
    return plan.variance.named("var")(x, axis, keepdims, dtype, ddof, False)


def std(x: TensorLike, axis: Axes = None, *, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return plan.variance.named("std")(x, axis, keepdims, dtype, ddof, True)


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, or NaN if there is one."""
    return plan.extreme.named("min")(x, axis, keepdims, False)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, or NaN if there is one."""
    return plan.extreme.named("max")(x, axis, keepdims, True)


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is not 0."""
    return plan.truth.named("any")(x, axis, keepdims, False)


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element over `axis` is 0."""
    return plan.truth.named("all")(x, axis, keepdims, True)


def argmin(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `argmax`, for the smallest element."""
    return plan.locate.named("argmin")(x, axis, keepdims, False)


def argmax(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The int64 position of the first NaN, else of the first largest element. Several axes count in row-major order.

    >>> argmax([1, 5, 5]).item()
    1
    """
    return plan.locate.named("argmax")(x, axis, keepdims, True)


def reduce(
    x: TensorLike, op: Callable[[Any, Any], Any], identity: Any, axis: Axes = None, *, keepdims: bool = False
) -> Tensor:
    """The elements over `axis` combined in row-major order by `op`, a formula of two values of the type of `x`.

    `op` must be associative but need not commute. `identity` must leave the other operand as it is, on either side.

    `identity` may be applied many times, and for integers an infinity stands for the end of their range. A plain `+`,
    `*`, `&`, `|`, `^`, `minimum` or `maximum` is recognised, and runs in the faster order of memory.

    >>> reduce([12, 10, 9], lambda a, b: a ^ b, 0).item()
    15
    """
    return plan.reduce(x, axis, keepdims, op, identity)
