"""Describes a transform over several axes, and plans it as one batch of one-dimensional transforms for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.dtypes import COMPLEX_PART, DType, category, complex128, float32, float64
from ruda.core.metadata import dense, memory_order
from ruda.fft._passes import emit_passes
from ruda.fft._problem import FftProblem, Lines
from ruda.kernels.elementwise import complex_type
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_copy, emit_fill
from ruda.kernels.skeletons.map import copied
from ruda.kernels.skeletons.streams import is_worth_streaming


class Transform(NamedTuple):
    """The `axes` in the order in which they are transformed, each with its length.

    The real axis is the first if the transform is forward, and else the last. Its first bin, and the last of an
    even length, are multiplied by `edge`. A `split` spectrum is two real tensors.
    """

    axes: tuple[tuple[int, int], ...]
    inverse: bool
    real: bool
    scale: float
    edge: float = 1.0
    split: bool = False

    def is_real(self, step: int) -> bool:
        return self.real and step == (len(self.axes) - 1 if self.inverse else 0)

    def reads(self, step: int) -> int:
        """How many points of each line this step reads."""
        _, n = self.axes[step]
        return n // 2 + 1 if self.is_real(step) and self.inverse else n

    def shape_after(self, shape: tuple[int, ...], step: int) -> tuple[int, ...]:
        axis, n = self.axes[step]
        return _resized(shape, axis, n // 2 + 1 if self.is_real(step) and not self.inverse else n)

    def result(self, x: Metadata, dtype: DType) -> Metadata:
        """The layout of the result, whose axes lie in memory in the order of those of `x`."""
        shape = x.shape
        for step in range(len(self.axes)):
            shape = self.shape_after(shape, step)
        is_real = self.split or (self.real and self.inverse)
        return dense(shape, dtype if is_real else complex_type(dtype), memory_order(x))

    def cropped(self, x: Ref) -> Ref:
        """Only what is read of `x`."""
        shape = list(x.shape)
        for step, (axis, _) in reversed(list(enumerate(self.axes))):
            shape[axis] = min(x.shape[axis], self.reads(step))
        return x._replace(shape=tuple(shape))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _problem(transform: Transform, step: int, sources: Sequence[Ref], targets: Sequence[Ref]) -> FftProblem:
    """The one-dimensional transforms of one step."""
    (axis, n), inverse, is_last = transform.axes[step], transform.inverse, step == len(transform.axes) - 1
    source, target = sources[0], targets[0]
    shape = _resized(source.shape, axis, min(source.shape[axis], transform.reads(step)))
    sources = [x._replace(shape=shape) for x in sources]
    problem = FftProblem(
        dtype=COMPLEX_PART.get(target.dtype, target.dtype),
        batch=target.shape[:axis] + target.shape[axis + 1 :],
        n=n,
        source=Lines.of(sources, axis),
        target=Lines.of(targets, axis),
        inverse=inverse,
        scale=transform.scale if is_last else 1.0,
        edge=transform.edge,
        streamed=len(transform.axes) == 1 and is_worth_streaming([sources[0], target]),
    )
    if not transform.is_real(step):
        return problem
    if n % 2:
        # Going back, each bin but the first stands for its mirror image too.
        weight = 2 if inverse else 1
        return problem._replace(real=True, scale=problem.scale * weight, edge=problem.edge / weight)
    problem = problem._replace(n=n // 2, real=True, paired=True)
    if inverse:
        return problem._replace(target=problem.target.paired())
    return problem._replace(source=problem.source.paired(), scale=problem.scale / 2)


def _emit_steps(plan: Builder, transform: Transform, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
    """A step that keeps the shape works in place, so there is scratch memory only where a later one changes it."""
    out, order = outputs[0], memory_order(inputs[0])
    sources: Sequence[Ref] = [transform.cropped(x) for x in inputs]
    shapes = [sources[0].shape]
    for step in range(len(transform.axes)):
        shapes.append(transform.shape_after(shapes[-1], step))
    for step, shape in enumerate(shapes[1:]):
        later = shapes[step + 2 :]
        if not later or (out.dtype in COMPLEX_PART and all(each == shape for each in later)):
            targets = outputs
        elif step and shape == shapes[step]:
            targets = sources
        else:
            targets = [plan.empty(dense(shape, complex_type(COMPLEX_PART.get(out.dtype, out.dtype)), order))]
        emit_passes(plan, _problem(transform, step, sources, targets))
        sources = targets


def _emit_readable(plan: Builder, transform: Transform, inputs: Sequence[Ref], dtype: DType) -> list[Ref]:
    """`inputs` as the kernels can read them: in the precision `dtype`, and with the same strides."""

    def cropped(x: Ref, order: Sequence[int] | None = None) -> Ref:
        return copied(plan, transform.cropped(x), dtype, order)

    cast = [x if COMPLEX_PART.get(x.dtype, x.dtype) == dtype else cropped(x) for x in inputs]
    return cast if cast[0].strides == cast[-1].strides else [cropped(x, range(x.ndim)) for x in cast]


def _check_out(operator: str, out: Metadata, result: Metadata) -> None:
    if out.shape != result.shape:
        raise ShapeError(f"{operator}: out must have the result's shape {result.shape}, got {out.shape}")
    if category(out.dtype) < category(result.dtype):
        raise DTypeError(f"{operator}: the result is {result.dtype}, which cannot be stored in out of {out.dtype}")


def emit_transform(
    plan: Builder, transform: Transform, inputs: Sequence[Ref], out: Ref | None = None
) -> tuple[Ref, ...]:
    """The result of `transform`, in `out` if that is given. `out` may be the input.

    `inputs` and the results are one array, or the real and the imaginary parts of a split spectrum.
    """
    dtype = float64 if any(x.dtype in (float64, complex128) for x in inputs) else float32
    result = transform.result(inputs[0], dtype)
    outputs = tuple(plan.empty(result) for _ in range(1 + (transform.split and not transform.inverse)))
    if out is not None:
        _check_out(plan.name, out, result)
        # The kernels read a line before they write it, but a real line does not lie where its spectrum does.
        if out.dtype == result.dtype and not (transform.real and out == inputs[0]):
            outputs = (out,)
    if not result.size or not inputs[0].size:
        for each in outputs:
            emit_fill(plan, each, 0)
    elif transform.axes:
        _emit_steps(plan, transform, _emit_readable(plan, transform, inputs, dtype), outputs)
    elif outputs[0] != inputs[0]:
        emit_copy(plan, outputs[0], *_emit_readable(plan, transform, inputs, dtype))
    if out is None or out is outputs[0]:
        return outputs
    emit_copy(plan, out, outputs[0])
    return (out,)
