"""Gathers, joining and padding."""

import functools
from collections.abc import Sequence
from typing import Any

from ruda import prim
from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import HALVES, UNSIGNED, bool_, compute_type, int32, int64, promote, uint8
from ruda.core.metadata import channels_last_order, dense, memory_order, narrow
from ruda.kernels import Padded, Tensor, Traits, arange, operator, zeros
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.assemble import emit_concatenate, emit_pad
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.reductions import axis_of, lifted
from ruda.torch._dispatch import native
from ruda.torch._layouts import Shape, elementwise_order, image, like
from ruda.torch._tensors import as_image, is_torch_channels_last, reinterpreted


def signed(index: Tensor) -> Tensor:
    if index.dtype not in (int32, int64) and index.size:
        raise DTypeError(f"an index must be int32 or int64, got {index.dtype}")
    return index


def unsigned(index: Tensor) -> Tensor:
    """Where PyTorch refuses a negative index, this makes it out of range."""
    return reinterpreted(lifted(signed(index)), UNSIGNED[index.dtype.itemsize])


def cropped(x: Tensor, shape: Sequence[int], whole: int | None = None) -> Tensor:
    if x.ndim != len(shape) or any(n > x.shape[axis] for axis, n in enumerate(shape) if axis != whole):
        raise ShapeError(f"an index of shape {tuple(shape)} does not fit a tensor of shape {x.shape}")
    return x[tuple(slice(None if axis == whole else n) for axis, n in enumerate(shape))]


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x.astype(bool_) if x.dtype == uint8 else x for x in indices)


def _indexed_axes(indices: list[Tensor | None]) -> list[bool]:
    """For each of the first axes, whether an index selects along it. A mask selects along as many as it has."""
    counts = (x.ndim if x is not None and x.dtype in (bool_, uint8) else 1 for x in indices)
    return [x is not None for x, count in zip(indices, counts, strict=True) for _ in range(count)]


def _indexed_order(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    """The other axes keep their order. The indices' axes come first, unless the indexed ones are adjacent."""
    x, indices = arguments
    indexed = [axis for axis, is_indexed in enumerate(_indexed_axes(indices)) if is_indexed]
    strides = [stride for axis, stride in enumerate(x.strides) if axis not in indexed]
    first = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0
    strides[first:first] = [0] * (len(shape) - len(strides))
    return elementwise_order(shape, Metadata(shape, tuple(strides)))


@native("index.Tensor", _indexed_order)
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """The last axes, which no index reaches, are gathered in the order that they have in memory."""
    reached = len(_indexed_axes(indices))
    last = [axis - x.ndim for axis in memory_order(x.layout) if axis >= reached]
    result = prim.index(x.permute(*range(x.ndim - len(last)), *last), _key(indices))
    first = result.ndim - len(last)
    return result.permute(*range(first), *(first + last.index(axis) for axis in sorted(last)))


@native("_index_put_impl_")
def index_put(x: Tensor, indices: list[Tensor | None], values: Any, accumulate: bool, unsafe: bool) -> None:
    prim.index_put(x, _key(indices), values, accumulate=accumulate)


@native("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise ShapeError(f"the index must be a vector, but its shape is {index.shape}")
    taken = prim.take(lifted(x), unsigned(index), axis_of(x, dim))
    return taken if x.ndim else taken.reshape(())


@native("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return prim.take(x, signed(index))


@native("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    axis, places = axis_of(x, dim), unsigned(index)
    if not index.size:
        return zeros(index.shape, x.dtype, runtime=x.runtime)
    return prim.take_along_axis(cropped(lifted(x), places.shape, axis), places, axis).reshape(index.shape)


@native("nonzero", lambda shape, arguments: (1, 0))
def nonzero(x: Tensor) -> Tensor:
    return prim.stack(prim.nonzero(lifted(x)))[: x.ndim].swapaxes(0, 1)


@native("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes([x.shape, mask.shape], "masked_select")
    return prim.compress(mask.expand(shape).reshape(-1), x.expand(shape))


@native("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None) -> Tensor:
    total = int(prim.sum(repeats))
    if output_size not in (None, total) or (repeats.size and int(prim.min(repeats)) < 0):
        raise ShapeError("repeats cannot be negative, and must add up to output_size")
    return prim.searchsorted(prim.cumsum(repeats), arange(total, runtime=repeats.runtime), "right").astype(
        repeats.dtype
    )


@operator
def _cat(plan: Builder, tensors: Sequence[Ref], dim: int) -> Ref:
    dtype = functools.reduce(promote, (x.dtype for x in tensors))
    # An empty vector may stand beside any shape.
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    axis = axis_of(parts[0], dim) if parts[0].shape != (0,) else 0
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1 or not parts[0].ndim:
        raise ShapeError(f"sizes must match except in dimension {dim}, got {[x.shape for x in parts]}")
    shape = [*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :]]
    order = channels_last_order(len(shape)) if all(map(is_torch_channels_last, parts)) else None
    out = plan.empty(dense(shape, dtype, order))
    emit_concatenate(plan, out, parts, axis)
    return out


@native("cat", None)
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    return _cat(tensors, dim)


def _cropped(x: Ref, padding: Sequence[int], value: Scalar) -> Padded:
    """A negative width crops, and the others are left to pad."""
    if len(padding) % 2 or len(padding) > 2 * x.ndim:
        raise ShapeError(f"padding {list(padding)} must have an even length of at most {2 * x.ndim}")
    pairs = [(0, 0)] * (x.ndim - len(padding) // 2) + list(zip(padding[-2::-2], padding[::-2], strict=True))
    kept = [range(max(-before, 0), n + min(after, 0)) for (before, after), n in zip(pairs, x.shape, strict=True)]
    if any(span.start > span.stop for span in kept):
        raise ShapeError(f"padding {list(padding)} is too much for a tensor of shape {x.shape}")
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return Padded(narrow(x, range(x.ndim), kept), widths, [value])


@operator(traits=Traits(padded=lambda arguments: _cropped(**arguments)))
def _constant_pad(plan: Builder, x: Ref, padding: Sequence[int], value: Scalar) -> Ref:
    inner, widths, values = _cropped(x, padding, value)
    order = channels_last_order(x.ndim) if is_torch_channels_last(x) else None
    shape = [n + sum(pair) for n, pair in zip(inner.shape, widths, strict=True)]
    out = plan.empty(dense(shape, x.dtype, order if max(padding, default=0) > 0 else memory_order(inner)))
    emit_pad(plan, out, inner, [before for before, _ in widths], values)
    return out


@native("constant_pad_nd", None)
def constant_pad(x: Tensor, padding: list[int], value: Any) -> Tensor:
    return _constant_pad(x, padding, as_element(value, x.dtype) if max(padding, default=0) > 0 else 0)


@native("flip", like(0))
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return prim.flip(x, tuple(dims)) if x.ndim else x


def _widths(mode: str, x: Tensor, padding: list[int]) -> list[tuple[int, int]]:
    pairs = [(0, 0)] * (x.ndim - len(padding) // 2) + list(zip(padding[-2::-2], padding[::-2], strict=True))
    if any(
        sum(pair) <= -n < 0 or (mode == "reflect" and max(pair) >= n > 0)
        for pair, n in zip(pairs, x.shape, strict=True)
    ):
        raise ShapeError(f"padding {padding} is too much for a tensor of shape {x.shape}")
    return pairs


def _pad(mode: str, x: Tensor, padding: list[int]) -> Tensor:
    """A negative width crops."""
    pairs = _widths(mode, x, padding)
    padded = prim.pad(as_image(x), [(max(a, 0), max(b, 0)) for a, b in pairs], mode)
    return padded[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)]


def take_backward(grad: Tensor, sources: Tensor, axis: int, length: int) -> Tensor:
    """The gradient of taking `sources` from an axis of that `length`."""
    sums = zeros((*grad.shape[:axis], length, *grad.shape[axis + 1 :]), grad.dtype, runtime=grad.runtime)
    return prim.index_add(sums, sources, grad, axis, out=sums)


def _pad_backward(mode: str, grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    padded = [(axis, pair) for axis, pair in enumerate(_widths(mode, x, padding)) if any(pair)]
    # Between two axes, the sums must not be rounded to a half type.
    sums = grad.astype(compute_type(grad.dtype)) if len(padded) > 1 and grad.dtype in HALVES else grad
    for axis, pair in padded:
        sums = take_backward(sums, _pad(mode, arange(x.shape[axis], runtime=x.runtime), [*pair]), axis, x.shape[axis])
    return sums if sums.dtype == grad.dtype else sums.astype(grad.dtype)


# In three dimensions the meta kernels drop the channels-last format, which the CPU keeps.
for _name, _mode in {"reflection": "reflect", "replication": "edge"}.items():
    for _rank in (1, 2, 3):
        native(f"{_name}_pad{_rank}d", image(0), overrules_meta=_rank == 3)(functools.partial(_pad, _mode))
        native(f"{_name}_pad{_rank}d_backward")(functools.partial(_pad_backward, _mode))
