"""Views whose elements overlap."""

from collections.abc import Sequence

from ruda.array import _missing
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.core import OptionError, ShapeError
from ruda.core.arguments import as_axis, as_integers, as_shape

__all__ = ["sliding_window_view"]
__dir__ = __all__.copy
__getattr__ = _missing.explaining(__name__)


def sliding_window_view(
    x: ArrayLike,
    window_shape: int | Sequence[int],
    axis: int | Sequence[int] | None = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Array:
    """A view of every window along each `axis`, whose own axes come last. It cannot be `writeable`."""
    name, x = "sliding_window_view", taken(x)
    window = as_shape(window_shape, name)
    axes = range(x.ndim) if axis is None else [as_axis(n, x.ndim, name) for n in as_integers(axis, name, "axis")]
    if writeable:
        raise OptionError(f"{name}: writeable=True is not supported, since the windows overlap")
    if len(window) != len(axes):
        raise ShapeError(f"{name}: window_shape {window} must have a size for each of {len(axes)} axes")
    counts, strides = list(x.shape), x.layout.strides
    for n, size in zip(axes, window, strict=True):
        if size > counts[n]:
            raise ShapeError(f"{name}: window_shape {window} does not fit in shape {x.shape}")
        counts[n] -= size - 1
    return wrapped(x.as_strided((*counts, *window), (*strides, *(strides[n] for n in axes))))
