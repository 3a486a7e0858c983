"""What every transform does with its arguments: checks them, and queues a plan on the tensors."""

import functools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import COMPLEX_PART, DType, category, complex128, float32, float64
from ruda.fft._jobs import Parts
from ruda.fft._plans import MOST_PLANS, Transform, plan
from ruda.kernels import Tensor, TensorLike, tensors
from ruda.kernels._tensor import copying

# The power of the length that divides a forward transform. The inverse takes what is left of 1.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
_result = functools.lru_cache(maxsize=MOST_PLANS)(Transform.result)


def precision(dtype: DType) -> DType:
    return float64 if dtype in (float64, complex128) else float32


def check_real(operator: str, name: str, x: Tensor, advice: str = "") -> None:
    if x.dtype in COMPLEX_PART:
        raise DTypeError(f"{operator}: {name} must be real, got {x.dtype}; take its .real{advice}")


def as_length(operator: str, name: str, n: Any, least: int = 1) -> int:
    if isinstance(n, bool) or not isinstance(n, Integral):
        raise ShapeError(f"{operator}: {name} must be an integer, got {n!r}")
    if int(n) < least:
        raise ShapeError(f"{operator}: {name} must be at least {least}, got {n}")
    return int(n)


def _own_length(operator: str, name: str, shape: tuple[int, ...], axis: int, is_half: bool) -> int:
    n = 2 * (shape[axis] - 1) if is_half else shape[axis]
    if n < 1:
        raise ShapeError(f"{operator}: axis {axis} of shape {shape} gives a length of {max(n, 0)}; "
                         f"pass {name} to ask for at least 1")  # fmt: skip
    return n


def one_axis(operator: str, shape: tuple[int, ...], n: Any, axis: Any, is_half: bool) -> tuple[tuple[int, int]]:
    """The axis and its length. `is_half` says that it holds half a spectrum."""
    axis = as_axis(axis, len(shape), operator)
    return ((axis, _own_length(operator, "n", shape, axis, is_half) if n is None else as_length(operator, "n", n)),)


def several_axes(operator: str, shape: tuple[int, ...], s: Any, axes: Any, is_half: bool) -> list[tuple[int, int]]:
    """Each axis with its length, in the caller's order. `is_half` is about the last."""
    sizes = None if s is None else as_integers(s, operator, "s")
    if axes is None:
        axes = range(-len(shape if sizes is None else sizes), 0)
    found = [as_axis(axis, len(shape), operator) for axis in as_integers(axes, operator, "axes")]
    if sizes is None:
        halves = [is_half and place == len(found) - 1 for place in range(len(found))]
        return [(axis, _own_length(operator, "s", shape, axis, half)) for axis, half in zip(found, halves, strict=True)]
    if len(sizes) != len(found):
        raise ShapeError(f"{operator}: s {sizes} needs one length for each of the axes {tuple(found)}")
    return [
        (axis, as_length(operator, "each length in s", shape[axis] if n == -1 else n))
        for axis, n in zip(found, sizes, strict=True)
    ]


def scale_of(operator: str, norm: Any, axes: Sequence[tuple[int, int]], inverse: bool) -> float:
    if not (norm is None or isinstance(norm, str)) or norm not in _NORMS:
        raise OptionError(f'{operator}: norm must be None, "backward", "ortho" or "forward", got {norm!r}')
    power = 1 - _NORMS[norm] if inverse else _NORMS[norm]
    return math.pow(math.prod([n for _, n in axes]), -power)


def _parts(tensors: Sequence[Tensor]) -> Parts:
    first = tensors[0]
    if first.dtype not in COMPLEX_PART:
        return first, tensors[-1]
    return (first._view(Metadata((), (), 2 * first._offset, COMPLEX_PART[first.dtype])),) * 2


def _prepared(transform: Transform, x: Tensor, dtype: DType) -> Tensor:
    if COMPLEX_PART.get(x.dtype, x.dtype) == dtype:
        return x
    return copying.copy(x._view(transform.cropped(x._meta)), dtype)


def _check_out(operator: str, out: Tensor, result: Metadata) -> None:
    if out.shape != result.shape:
        raise ShapeError(f"{operator}: out must have the result's shape {result.shape}, got {out.shape}")
    if category(out.dtype) < category(result.dtype):
        raise DTypeError(f"{operator}: the result is {result.dtype}, which cannot be stored in out of {out.dtype}")
    copying.check_writable(out, operator)


def _is_direct(out: Tensor, x: Tensor, result: Metadata, transform: Transform) -> bool:
    """Whether the kernels can write to `out`. They read a line before they write it."""
    in_place = not transform.real and copying.same_elements(out, x)
    return out.dtype == result.dtype and (in_place or not copying.shares_memory(out, x))


def run(operator: str, transform: Transform, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    """`inputs` and the results are one tensor, or the two parts of a split spectrum."""
    runtime = inputs[0]._runtime
    dtype = float64 if float64 in [precision(x.dtype) for x in inputs] else float32
    result = _result(transform, inputs[0]._layout, dtype)
    runtime._check_size(operator, result)
    if out is not None:
        _check_out(operator, out, result)
    inputs = [_prepared(transform, x, dtype) for x in inputs]
    if inputs[0]._layout[:2] != inputs[-1]._layout[:2]:
        inputs = [copying.copy(x._view(transform.cropped(x._meta)), order=range(x.ndim)) for x in inputs]
    if out is not None and _is_direct(out, inputs[0], result, transform):
        outputs = [out]
    else:
        outputs = [Tensor._empty(runtime, result) for _ in range(1 + (transform.split and not transform.inverse))]
    if not result.size or not inputs[0].size:
        for each in outputs:
            copying.fill(each, 0)
    elif transform.axes:
        plan(runtime, transform, inputs[0]._layout, outputs[0]._layout).run(_parts(inputs), _parts(outputs))
    else:
        outputs[0][...] = inputs[0]
    return outputs if out is None or outputs[0] is out else [copying.write(out, outputs[0])]


def along_one(
    operator: str, x: TensorLike, n: Any, axis: Any, norm: Any, out: Any, *, inverse: bool, real: bool = False
) -> Tensor:
    x, out = _operands(operator, x, out, real and not inverse)
    axes = one_axis(operator, x.shape, n, axis, real and inverse)
    return run(operator, Transform(axes, inverse, real, scale_of(operator, norm, axes, inverse)), [x], out)[0]


def along_several(
    operator: str, x: TensorLike, s: Any, axes: Any, norm: Any, out: Any, *, inverse: bool, real: bool = False
) -> Tensor:
    x, out = _operands(operator, x, out, real and not inverse)
    lengths = several_axes(operator, x.shape, s, axes, real and inverse)
    if real and not lengths:
        raise ShapeError(f"{operator}: needs at least one axis to transform, got shape {x.shape} and axes {axes!r}")
    ordered = tuple(lengths if real and inverse else reversed(lengths))
    return run(operator, Transform(ordered, inverse, real, scale_of(operator, norm, ordered, inverse)), [x], out)[0]


def _operands(operator: str, x: TensorLike, out: Any, is_real: bool) -> tuple[Tensor, Tensor | None]:
    x, out = tensors(operator, x=x, out=out)
    if is_real:
        check_real(operator, "x", x, f", or call {operator[1:]}")
    return x, out
