"""Breaks a transform that is too long for one kernel into passes that are not."""

import math
from typing import Protocol

from ruda.core.dtypes import DType
from ruda.fft import _cpu, _gpu, _pointwise, _tables
from ruda.fft._jobs import Job, Lines, Pass
from ruda.fft._lengths import convolution_length, divisors, largest_prime
from ruda.kernels import Runtime, Tensor
from ruda.kernels.skeletons.axes import round_up

# Factors that are multiples of this fill whole tiles and whole lines of the cache.
_TILE = 16
# So many lines at a time that what one pass writes is still in a CPU's cache when the next reads it.
_CACHED_BYTES = 2**21
# Bluestein's algorithm takes about five times its lines' size in scratch memory.
_CONVOLVED_BYTES = 2**23


class _Schedule(Protocol):
    def longest_factor(self, runtime: Runtime, dtype: DType) -> int: ...
    def fits(self, runtime: Runtime, job: Job) -> bool: ...
    def prefers_passes(self, runtime: Runtime, job: Job) -> bool: ...
    def plan(self, runtime: Runtime, job: Job) -> Pass: ...


def _schedule(runtime: Runtime) -> _Schedule:
    return _cpu if runtime.schedule == "cpu" else _gpu


def plan(runtime: Runtime, job: Job) -> Pass:
    """The source and the target may be the same lines."""
    schedule = _schedule(runtime)
    prime = largest_prime(job.n)
    can_split = prime < job.n and schedule.fits(runtime, job._replace(n=prime, real=False, paired=False))
    if schedule.fits(runtime, job) and not (can_split and schedule.prefers_passes(runtime, job)):
        return schedule.plan(runtime, job)
    axes = [axis for axis, size in enumerate(job.batch) if size > 1]
    outer = [axis for axis in axes if job.source.strides[axis] > abs(job.source.step)]
    if runtime.schedule == "cpu" and (in_pieces := _in_pieces(runtime, job, outer, _CACHED_BYTES)):
        return in_pieces
    if not can_split and (in_pieces := _in_pieces(runtime, job, axes, _CONVOLVED_BYTES)):
        return in_pieces
    if job.real:
        return _through_complex(runtime, job)
    return _in_two(runtime, job) if can_split else _by_convolution(runtime, job)


def _in_pieces(runtime: Runtime, job: Job, axes: list[int], piece_bytes: int) -> Pass | None:
    """A few lines at a time, along the outermost of these axes of the batch."""
    if not axes or job.source.spread > 1 or job.target.spread > 1:
        return None
    axis = max(axes, key=job.source.strides.__getitem__)
    size, each = job.batch[axis], job.lines // job.batch[axis] * job.n * 2 * job.dtype.itemsize
    piece = max(piece_bytes // each, 1)
    if size < 2 * piece:
        return None
    times, distances = (size - 1) // piece, (piece * job.source.strides[axis], piece * job.target.strides[axis])
    # After an odd distance, pairs of floats are no longer aligned.
    source, target = (
        x._replace(offset=x.offset | by % 2) for x, by in zip((job.source, job.target), distances, strict=True)
    )
    first, last = (
        plan(
            runtime,
            job._replace(batch=(*job.batch[:axis], count, *job.batch[axis + 1 :]), source=source, target=target),
        )
        for count in (piece, size - times * piece)
    )
    return first.then_moved(last, times, distances)


def _through_complex(runtime: Runtime, job: Job) -> Pass:
    lines, scratch = job.scratch(min(job.n, job.bins))
    before, after = job._replace(target=lines, streamed=False), job._replace(source=lines, scale=1.0)
    if job.inverse:
        first, second = _pointwise.plan(runtime, before), plan(runtime, after._replace(real=False, paired=False))
    else:
        first, second = plan(runtime, before._replace(real=False, paired=False)), _pointwise.plan(runtime, after)
    return first.then(runtime, scratch, second)


def _first_factor(runtime: Runtime, job: Job) -> int:
    schedule, n = _schedule(runtime), job.n
    passes = max(math.ceil(math.log(n, schedule.longest_factor(runtime, job.dtype)) - 1e-9), 2)

    def cost(factor: int) -> float:
        untidy = sum(part % _TILE > 0 for part in (factor, n // factor))
        return abs(math.log2(factor) - math.log2(n) / passes) + 0.6 * untidy

    return next(d for d in sorted(divisors(n)[1:-1], key=cost) if schedule.fits(runtime, job._replace(n=d)))


def _in_two(runtime: Runtime, job: Job) -> Pass:
    """A line is a matrix. Its columns are transformed and twiddled, and then its rows, which are stored as columns."""
    rows = _first_factor(runtime, job)
    columns = job.n // rows
    # An odd number of tiles to a row keeps the points of a column in different sets of a cache.
    pitch = round_up(columns, 2 * _TILE) + _TILE if columns >= 4 * _TILE else columns
    lines, scratch = job.scratch(rows * pitch)
    places = (0,) * (len(job.batch) + 1)
    by_column = Lines((*lines.strides, lines.step), pitch * lines.step, 1, 2 * rows, places=places)
    by_row = Lines((*lines.strides, pitch * lines.step), lines.step, 1, 2 * columns, places=places)
    first = job._replace(
        batch=(*job.batch, columns), n=rows, source=job.source.dealt(columns), target=by_column, whole=job.n,
        scale=1.0, streamed=False,
    )  # fmt: skip
    second = job._replace(batch=(*job.batch, rows), n=columns, source=by_row, target=job.target.dealt(rows))
    return _schedule(runtime).plan(runtime, first).then(runtime, scratch, plan(runtime, second))


def _chirp(runtime: Runtime, dtype: DType, n: int, inverse: bool) -> Tensor:
    return _tables.on_device(runtime, dtype, _tables.chirp(n, inverse))


def _filter_spectrum(
    runtime: Runtime, dtype: DType, n: int, inverse: bool, inputs: int, outputs: int, length: int
) -> Tensor:
    taps = _tables.on_device(runtime, dtype, _tables.chirp_filter(_tables.chirp(n, inverse), inputs, outputs, length))
    line = Lines((), 2, 1, 2 * length)
    plan(runtime, Job(dtype, (), length, line, line)).run((taps, taps), (taps, taps))
    return taps


def _by_convolution(runtime: Runtime, job: Job) -> Pass:
    """Bluestein's algorithm, for a length with a prime factor that no kernel holds."""
    inputs, outputs = (min(job.n, (lines.limit + 1) // 2) for lines in (job.source, job.target))
    length = convolution_length(max(inputs + outputs - 1, job.n))
    chirp = _tables.shared(_chirp, runtime, job.dtype, job.n, job.inverse)
    spectrum = _tables.shared(_filter_spectrum, runtime, job.dtype, job.n, job.inverse, inputs, outputs, length)
    lines, scratch = job.scratch(length)
    given, wanted = lines._replace(limit=2 * inputs), lines._replace(limit=2 * outputs)
    inner = Job(job.dtype, job.batch, length, lines, lines)
    whole = _pointwise.plan(runtime, inner._replace(n=inputs, source=job.source, target=given), chirp)
    for step in (
        plan(runtime, inner._replace(source=given)),
        _pointwise.plan(runtime, inner, spectrum),
        plan(runtime, inner._replace(target=wanted, inverse=True)),
    ):
        whole = whole.then_in_place(step)
    last = inner._replace(n=outputs, source=wanted, target=job.target, scale=job.scale)
    return whole.then(runtime, scratch, _pointwise.plan(runtime, last, chirp))
