"""The ways in which indices pick elements, and the checks on those indices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, ShapeError
from ruda.core.arguments import as_axis, broadcast_shapes
from ruda.core.dtypes import INTEGERS, int64
from ruda.core.metadata import expand, select_axes
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.indexing import Selection, Selector

Select = Callable[[str, Ref, int | None, Ref], Selection]


class MismatchError(ShapeError, IndexError):
    """Indices have shapes that do not fit. NumPy raises an IndexError for that."""


def _is_empty(data: Any) -> bool:
    return isinstance(data, list | tuple | range) and all(map(_is_empty, data))


def as_indices(indices: Any) -> Any:
    """An empty list has no type of its own, and would become float32."""
    return np.array(indices, int64) if _is_empty(indices) else indices


def _selector(name: str, x: Ref, axis: int, given: Ref, label: str) -> Selector:
    if given.dtype not in INTEGERS:
        raise DTypeError(f"{name}: indices must be integers, got {given.dtype}")
    complaint = f"{name}: index {{value}} is out of range for {label}, which has size {{bound}}"
    return Selector(given, x.shape[axis], x.strides[axis], complaint, given)


def by_axes(
    name: str, x: Ref, picked: Sequence[int], indices: Sequence[Ref], at: int, labels: Sequence[str]
) -> Selection:
    """The `picked` axes of `x` give way to the shape that their indices broadcast to, which starts at axis `at`."""
    try:
        block = broadcast_shapes([each.shape for each in indices], name)
    except ShapeError as error:
        raise MismatchError(str(error).replace("shapes", "indices of shapes", 1)) from None
    kept = select_axes(x, [axis for axis in range(x.ndim) if axis not in picked])
    shape, after = (*kept.shape[:at], *block, *kept.shape[at:]), kept.ndim - at
    selectors = []
    for axis, each, label in zip(picked, indices, labels, strict=True):
        selector = _selector(name, x, axis, expand(each, block), label)
        strides = (0,) * at + selector.given.strides + (0,) * after
        selectors.append(selector._replace(indices=each._replace(shape=shape, strides=strides)))
    return Selection(x, shape, kept.strides[:at] + (0,) * len(block) + kept.strides[at:], tuple(selectors))


def _axis_and_label(name: str, x: Ref, axis: int | None) -> tuple[int, str]:
    along = 0 if axis is None else as_axis(axis, x.ndim, name)
    return along, "the flattened x" if axis is None else f"axis {along}"


def of_slices(name: str, x: Ref, axis: int | None, indices: Ref) -> Selection:
    """That of `take`. With no `axis`, `x` must have been flattened."""
    along, label = _axis_and_label(name, x, axis)
    return by_axes(name, x, [along], [indices], along, [label])


def along_axis(name: str, x: Ref, axis: int | None, indices: Ref) -> Selection:
    """That of `take_along_axis`. With no `axis`, `x` must have been flattened."""
    along, label = _axis_and_label(name, x, axis)
    if indices.ndim != x.ndim:
        raise ShapeError(
            f"{name}: indices need {x.ndim} axes, as x of shape {x.shape} has, but have shape {indices.shape}"
        )
    lines = x._replace(shape=(*x.shape[:along], 1, *x.shape[along + 1 :]))
    if any(n != m and 1 not in (n, m) for n, m in zip(lines.shape, indices.shape, strict=True)):
        raise MismatchError(
            f"{name}: indices of shape {indices.shape} must broadcast with x, of shape {x.shape}, except along {label}"
        )
    shape = broadcast_shapes([lines.shape, indices.shape], name)
    selector = _selector(name, x, along, indices, label)._replace(indices=expand(indices, shape))
    return Selection(x, shape, expand(lines, shape).strides, (selector,))
