"""Triangles, rotations and ramps, without the decompositions' index for each element."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ruda import prim
from ruda.core import ShapeError
from ruda.core.dtypes import float32, float64
from ruda.kernels import Tensor, arange
from ruda.kernels.dsl import Value, where
from ruda.torch._aten.memory import fill_out
from ruda.torch._aten.reductions import axis_of
from ruda.torch._dispatch import composite, native, operators, register
from ruda.torch._folds import blocks
from ruda.torch._tensors import runtime, to_ruda

_MOST_POSITIONS = 2**21


def _triangle(keeps: Callable[..., Tensor], x: Tensor, diagonal: int) -> Tensor:
    """The mask is a view of one flag for each diagonal."""
    if x.ndim < 2:
        raise ShapeError(f"the input must have at least 2 axes, but its shape is {x.shape}")
    rows, columns = x.shape[-2:]
    if not x.size:
        return x
    flags = keeps(arange(1 - rows, columns, runtime=x.runtime), diagonal)
    return prim.where(flags.as_strided((rows, columns), (-1, 1), rows - 1), x, x.dtype.type(0).item())


native("tril")(functools.partial(_triangle, prim.less_equal))
native("triu")(functools.partial(_triangle, prim.greater_equal))


def _from_host(make: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    *sizes, dtype, layout, device, _ = arguments
    # The schema gives its default type as a number.
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64
    return make(*sizes, dtype=dtype, layout=layout, device="cpu").to(device)


composite("tril_indices")(functools.partial(_from_host, torch.tril_indices))
composite("triu_indices")(functools.partial(_from_host, torch.triu_indices))


def _eye_into(rows: int, columns: int | None = None, *, out: torch.Tensor) -> torch.Tensor:
    out.resize_(rows, rows if columns is None else columns).zero_().diagonal().fill_(1)
    return out


for _op in operators("eye.out eye.m_out"):
    register(_op, _eye_into)


@native("roll")
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if len(shifts) != max(len(dims), 1):
        raise ShapeError(f"shifts and dims must align, but they are {shifts} and {dims}")
    if dims and not x.ndim:
        raise IndexError(f"Dimension specified as {dims[0]} but tensor has no dimensions")
    return prim.roll(x, shifts, [axis_of(x, dim) for dim in dims] or None) if x.size else x


def _ramp(position: Value, start: Value, end: Value, step: Value, last: Value) -> Value:
    """Each half counts from its own end, so both ends are exact."""
    return where(2 * position <= last, start + step * position, end - step * (last - position))


_linear = prim.elementwise(_ramp)
_logarithmic = prim.elementwise(lambda base, *ramp: prim.power(base, _ramp(*ramp)))


def _ramp_into(out: torch.Tensor, formula: Callable[..., Any], start: float, end: float, steps: int) -> torch.Tensor:
    if steps < 0:
        raise RuntimeError(f"the number of steps must not be negative, got {steps}")
    out = out if out.numel() == steps else out.resize_(steps)
    line = out.view(steps) if out.is_contiguous() else out.new_empty(steps)
    wide, last = float64 if runtime().limits.float64 else float32, max(steps - 1, 1)
    for run in blocks(steps, 1, _MOST_POSITIONS):
        positions = arange(run.start, run.stop, dtype=wide, runtime=runtime())
        formula(positions, float(start), float(end), end / last - start / last, float(last), out=to_ruda(line)[run])
    return out if out.is_contiguous() else fill_out(out, line)


def _linspace_into(start: Any, end: Any, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    """Integers and complex numbers are made on the host, which truncates the former in a way of its own."""
    if out.is_floating_point():
        return _ramp_into(out, _linear, start, end, steps)
    return fill_out(out, torch.linspace(start, end, steps, dtype=out.dtype, device="cpu"))


def _logspace_into(start: Any, end: Any, steps: int, base: float = 10.0, *, out: torch.Tensor) -> torch.Tensor:
    if out.is_floating_point():
        return _ramp_into(out, functools.partial(_logarithmic, base), start, end, steps)
    return fill_out(out, torch.logspace(start, end, steps, base, dtype=out.dtype, device="cpu"))


register(torch.ops.aten.linspace.out, _linspace_into)
register(torch.ops.aten.logspace.out, _logspace_into)
