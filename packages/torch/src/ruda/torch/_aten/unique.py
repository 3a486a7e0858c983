"""The distinct elements or slices of a tensor. Their number is the result's size, so each operator waits for it."""

import functools
from typing import Any

from ruda import prim
from ruda.core.dtypes import int64
from ruda.kernels import Tensor, zeros
from ruda.torch._aten.reductions import axis_of
from ruda.torch._dispatch import native


def _unique_slices(consecutive: bool, x: Tensor, dim: int, *options: bool) -> Any:
    return prim.unique(x, False, True, True, axis_of(x, dim), equal_nan=False, consecutive=consecutive)


native("unique_dim")(functools.partial(_unique_slices, False))
native("unique_dim_consecutive")(functools.partial(_unique_slices, True))


def _unique_elements(consecutive: bool, x: Tensor, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    """A result that is not asked for is empty."""
    found = prim.unique(x, False, with_inverse, with_counts, equal_nan=False, consecutive=consecutive)
    parts = iter(found if with_inverse or with_counts else [found])
    wanted = True, with_inverse, with_counts
    return tuple(next(parts) if is_wanted else zeros(0, int64, runtime=x.runtime) for is_wanted in wanted)


@native("_unique _unique2")
def unique(x: Tensor, is_sorted: bool, with_inverse: bool, with_counts: bool | None = None) -> tuple[Tensor, ...]:
    return _unique_elements(False, x, with_inverse, bool(with_counts))[: 2 if with_counts is None else 3]


@native("unique_consecutive")
def unique_consecutive(x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> Any:
    if dim is not None and x.ndim:
        return _unique_slices(True, x, dim)
    return _unique_elements(True, x, with_inverse, with_counts)
