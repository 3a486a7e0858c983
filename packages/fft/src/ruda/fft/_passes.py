"""Breaks a transform that is too long for one kernel into passes that are not.

One kernel takes a line of about 7,500 points on a CPU with AVX-512, or some contiguous ones of up to 512 KiB, and on a
GPU 8,192, or 4,096 in double precision. A longer line is a matrix, whose columns and then rows take a pass each. A
large prime factor takes Bluestein's convolution.
"""

import functools
import math
from typing import Protocol

from ruda.core.dtypes import DType
from ruda.core.metadata import narrow
from ruda.fft import _cpu, _gpu, _tables
from ruda.fft._lengths import convolution_length, divisors, largest_prime
from ruda.fft._pointwise import emit_pointwise
from ruda.fft._problem import FftProblem, Lines
from ruda.kernels import Runtime, Tensor, asarray, operator
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.elementwise import complex_type
from ruda.kernels.plan import Builder, InOut, Ref
from ruda.kernels.skeletons import emit_fill
from ruda.kernels.skeletons.axes import round_up
from ruda.kernels.skeletons.streams import as_parts

# Factors that are multiples of this fill whole tiles and whole lines of the cache.
_TILE = 16
# So many lines at a time that what one pass writes is still in a CPU's cache when the next reads it.
_CACHED_BYTES = 2**21
# Bluestein's algorithm takes about five times its lines' size in scratch memory.
_CONVOLVED_BYTES = 2**23


class _Schedule(Protocol):
    def longest_factor(self, runtime: Runtime, dtype: DType) -> int: ...
    def fits(self, runtime: Runtime, problem: FftProblem) -> bool: ...
    def prefers_passes(self, runtime: Runtime, problem: FftProblem) -> bool: ...
    def emit(self, plan: Builder, problem: FftProblem) -> None: ...


def _schedule(runtime: Runtime) -> _Schedule:
    return _cpu if runtime.schedule == "cpu" else _gpu


def emit_passes(plan: Builder, problem: FftProblem) -> None:
    """Transform the lines of any length. The source and the target may be the same lines."""
    runtime, schedule, prime = plan.runtime, _schedule(plan.runtime), largest_prime(problem.n)
    can_split = prime < problem.n and schedule.fits(runtime, problem._replace(n=prime, real=False, paired=False))
    axes = [axis for axis, size in enumerate(problem.batch) if size > 1]
    outer = [axis for axis in axes if problem.source.strides[axis] > abs(problem.source.step)]
    cut = _cut(problem, outer, _CACHED_BYTES) if runtime.schedule == "cpu" else None
    if cut is None and not can_split:
        cut = _cut(problem, axes, _CONVOLVED_BYTES)
    if schedule.fits(runtime, problem) and not (can_split and schedule.prefers_passes(runtime, problem)):
        schedule.emit(plan, problem)
    elif cut:
        _emit_pieces(plan, problem, *cut)
    elif problem.real:
        _emit_through_complex(plan, problem)
    elif can_split:
        _emit_four_step(plan, problem)
    else:
        _emit_bluestein(plan, problem)


def _cut(problem: FftProblem, axes: list[int], piece_bytes: int) -> tuple[int, int] | None:
    """The outermost of these axes of the batch, and how much of it fills a piece. None if there would not be two."""
    if not axes or problem.source.spread > 1 or problem.target.spread > 1:
        return None
    axis = max(axes, key=problem.source.strides.__getitem__)
    each = problem.lines // problem.batch[axis] * problem.n * 2 * problem.dtype.itemsize
    piece = max(piece_bytes // each, 1)
    return (axis, piece) if problem.batch[axis] >= 2 * piece else None


def _emit_pieces(plan: Builder, problem: FftProblem, axis: int, piece: int) -> None:
    """Transform `piece` indices of an axis of the batch at a time."""
    sides = problem.source, problem.target
    strides = {ref: lines.strides[axis] for lines in sides for ref in (lines.real, lines.imag)}
    for indices, _ in plan.slices(problem.batch[axis], piece, strides):
        source, target = (lines.shifted(indices.start * lines.strides[axis]) for lines in sides)
        batch = (*problem.batch[:axis], len(indices), *problem.batch[axis + 1 :])
        emit_passes(plan, problem._replace(batch=batch, source=source, target=target))


def _emit_through_complex(plan: Builder, problem: FftProblem) -> None:
    """A real transform as a complex one, and a pass between its spectrum and the half."""
    lines = problem.scratch(plan, min(problem.n, problem.bins))
    before, after = problem._replace(target=lines, streamed=False), problem._replace(source=lines, scale=1.0)
    if problem.inverse:
        emit_pointwise(plan, before)
        emit_passes(plan, after._replace(real=False, paired=False))
    else:
        emit_passes(plan, before._replace(real=False, paired=False))
        emit_pointwise(plan, after)


def _first_factor(runtime: Runtime, problem: FftProblem) -> int:
    """The length of the first pass: a factor that fits one kernel, and leaves the passes about equally long."""
    schedule, n = _schedule(runtime), problem.n
    passes = max(math.ceil(math.log(n, schedule.longest_factor(runtime, problem.dtype)) - 1e-9), 2)

    def cost(factor: int) -> float:
        untidy = sum(part % _TILE > 0 for part in (factor, n // factor))
        return abs(math.log2(factor) - math.log2(n) / passes) + 0.6 * untidy

    return next(
        d for d in sorted(divisors(n)[1:-1], key=cost) if schedule.fits(runtime, problem._replace(n=d, whole=n))
    )


def _emit_four_step(plan: Builder, problem: FftProblem) -> None:
    """A line is a matrix. Its columns are transformed and twiddled, and then its rows, which are stored as columns."""
    rows = _first_factor(plan.runtime, problem)
    columns = problem.n // rows
    # An odd number of tiles to a row keeps the points of a column in different sets of a cache.
    pitch = round_up(columns, 2 * _TILE) + _TILE if columns >= 4 * _TILE else columns
    lines = problem.scratch(plan, rows * pitch)
    lines, step = lines._replace(index_strides=(*lines.index_strides, 0)), lines.step
    by_column = lines._replace(strides=(*lines.strides, step), step=pitch * step, limit=2 * rows)
    by_row = lines._replace(strides=(*lines.strides, pitch * step), limit=2 * columns)
    first = problem._replace(
        batch=(*problem.batch, columns), n=rows, source=problem.source.dealt(columns), target=by_column
    )
    second = problem._replace(batch=(*problem.batch, rows), n=columns, source=by_row, target=problem.target.dealt(rows))
    _schedule(plan.runtime).emit(plan, first._replace(whole=problem.n, scale=1.0, streamed=False))
    emit_passes(plan, second)


@operator(name="fft")
def _transform_in_place(plan: Builder, x: InOut) -> Ref:
    line = Lines.of([x], 0)
    emit_passes(plan, FftProblem(line.real.dtype, (), x.size, line, line))
    return x


def _filter_spectrum(runtime: Runtime, dtype: DType, n: int, inverse: bool, *lengths: int) -> Tensor:
    """The transform of `chirp_filter`, which is too long to compute on the host."""
    taps = _tables.chirp_filter(_tables.chirp(n, inverse), *lengths)
    return _transform_in_place(asarray(taps, complex_type(dtype), runtime=runtime))


def _emit_bluestein(plan: Builder, problem: FftProblem) -> None:
    """A transform as a convolution with a chirp, for a length with a prime factor that no kernel holds."""
    dtype, n, inverse = problem.dtype, problem.n, problem.inverse
    inputs, outputs = (min(n, (lines.limit + 1) // 2) for lines in (problem.source, problem.target))
    length = convolution_length(max(inputs + outputs - 1, n))
    lines = problem.scratch(plan, length)
    chirp = _tables.on_device(plan, dtype, _tables.chirp, n, inverse)
    spectrum = plan.constant(_filter_spectrum, plan.runtime, dtype, n, inverse, inputs, outputs, length)
    given, wanted = lines._replace(limit=2 * inputs), lines._replace(limit=2 * outputs)
    inner = FftProblem(dtype, problem.batch, length, lines, lines)
    emit_pointwise(plan, inner._replace(n=inputs, source=problem.source, target=given), chirp)
    fits = functools.partial(_schedule(plan.runtime).fits, plan.runtime)
    if fits(inner) and not fits(inner._replace(source=given)):
        # A CPU takes whole lines of this length in one pass, which is worth writing their zeros.
        emit_fill(plan, narrow(lines.real, [len(problem.batch)], [range(inputs, length)]), 0)
        given = wanted = lines
    emit_passes(plan, inner._replace(source=given))
    emit_pointwise(plan, inner, pointer(as_parts(spectrum)))
    emit_passes(plan, inner._replace(target=wanted, inverse=True))
    emit_pointwise(plan, inner._replace(n=outputs, source=wanted, target=problem.target, scale=problem.scale), chirp)
