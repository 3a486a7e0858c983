"""The steps around the passes of a long transform: its chirps, and the way to and from half a spectrum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ruda.core.dtypes import bool_
from ruda.fft._butterflies import folded
from ruda.fft._jobs import Job, Pass
from ruda.fft._tables import Tables, fold_turns
from ruda.fft._tiles import Line, Side, Tiling, entry, interleaved
from ruda.kernels import Runtime, Tensor
from ruda.kernels.dsl import Pointer, Value, group_id, group_size, kernel, local_id, minimum, shuffle, where
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_lanes, gpu_group

_CPU_SHARE = 4096
_POINTS_PER_THREAD = 4


@dataclass(frozen=True)
class Half:
    """Half a spectrum. With `turns`, the signal is `n` pairs of real numbers; without, its length is odd."""

    n: Value | int
    edge: Value
    turns: Pointer | None

    @staticmethod
    def of(job: Job, tables: Tables, n: Value | int) -> Half:
        return Half(n, fixed(job.edge, job.dtype), tables.add(fold_turns, job.n, job.inverse) if job.paired else None)

    def edged(self, z: Complex, k: Value) -> Complex:
        return Complex(where(k == 0, z.real * self.edge, z.real), where(k == 0, 0, z.imag))

    def unfold(self, line: Line, k: Value) -> tuple[Complex, ...]:
        """What the inverse transform takes for point `k` and, with `turns`, for point `n - k`."""
        z = self.edged(line.load(k), k)
        return (z,) if self.turns is None else folded(z, self.edged(line.load(self.n - k), k), entry(self.turns, k))

    def fold(self, load: Callable[[Value], Complex], k: Value) -> tuple[Complex, ...]:
        """Bin `k` and, with `turns`, bin `n - k`, from the result of the forward transform."""
        z = load(k)
        bins = (z,) if self.turns is None else folded(z, load(where(k == 0, 0, self.n - k)), entry(self.turns, k))
        return tuple(self.edged(each, k) for each in bins)

    def store(self, line: Line, k: Value, points: tuple[Complex, ...], scale: Value) -> None:
        for z, point in zip(points, (k, self.n - k), strict=False):
            line.store(z * scale, point)


@dataclass(frozen=True)
class _Weighing:
    factors: Pointer
    scale: Value

    def point(self, source: Line, target: Line, k: Value) -> None:
        target.store(source.load(k) * entry(self.factors, k) * self.scale, k)

    def points(self, source: Pointer, k: Value, lanes: int) -> list[tuple[Value, Complex]]:
        """The same for a vector of a contiguous line: each result, after the place of its first point."""
        return [(k, entry(source, k, lanes) * entry(self.factors, k, lanes) * self.scale)]


@dataclass(frozen=True)
class _Halving:
    half: Half
    inverse: bool
    scale: Value

    def point(self, source: Line, target: Line, k: Value) -> None:
        half = self.half
        half.store(target, k, half.unfold(source, k) if self.inverse else half.fold(source.load, k), self.scale)

    def points(self, source: Pointer, k: Value, lanes: int) -> list[tuple[Value, Complex]]:
        z, far = entry(source, k, lanes), self.half.n - k - (lanes - 1)
        if self.half.turns is None:
            return [(k, z * self.scale)]
        low, high = folded(z, _reversed(entry(source, far, lanes)), entry(self.half.turns, k, lanes))
        return [(k, low * self.scale), (far, _reversed(high * self.scale))]


def _reversed(z: Complex) -> Complex:
    return Complex(*(shuffle(part, part, range(z.lanes)[::-1]) for part in (z.real, z.imag)))


@kernel
def fft_pointwise(
    formula: _Weighing | _Halving, source: Side, target: Side, shape: Shape, count: Value, share: int,
    columnar: Value, inner: tuple[Value, Value], lanes: int,
) -> None:  # fmt: skip
    """A group takes `share` points, which follow one another along a line or, if `columnar`, across the lines.

    Vectors may take the points of a line between the two of `inner`.
    """
    at, end = group_id() * share + local_id(), minimum((group_id() + 1) * share, count)
    while at < end:
        *outer, slow, fast = shape.coordinates(at)
        line, k = [*outer, where(columnar, fast, slow)], where(columnar, slow, fast)
        given, wanted = source.line(line), target.line(line)
        if lanes > 1 and k >= inner[0] and k + lanes <= inner[1] and at + lanes <= end:
            for first, z in formula.points(source.real + given.start, k, lanes):
                for half, floats in enumerate(interleaved(z)):
                    target.real.store(wanted.start + 2 * first + half * lanes, floats)
            at += lanes
        else:
            formula.point(given, wanted, k)
            at += group_size()


def plan(runtime: Runtime, job: Job, factors: Tensor | None = None) -> Pass:
    """Multiplies each line by `factors`; without them, does only what makes the job a real one."""
    tiling, tables, is_cpu = Tiling(job), Tables(runtime, job.dtype), runtime.schedule == "cpu"
    scale, source, target = fixed(job.scale, job.dtype), job.source, job.target
    if factors is None:
        formula: _Weighing | _Halving = _Halving(Half.of(job, tables, size(job.n)), job.inverse, scale)
    else:
        formula = _Weighing(tables.hold(factors), scale)
    points = job.n // 2 + 1 if job.real else job.n
    columnar, count = tiling.is_columnar(1), job.lines * points
    group = 1 if is_cpu else gpu_group(runtime)
    share = _CPU_SHARE if is_cpu else group * _POINTS_PER_THREAD
    is_contiguous = not columnar and all(lines.is_interleaved and lines.step == 2 for lines in (source, target))
    present = min(source.limit // 2, job.n)
    inner = max(job.n - present + 1 if job.paired else 0, int(job.real)), min(present, points) * is_contiguous
    launch = fft_pointwise._bind(
        runtime, ceil_div(count, share), group, job.work,
        formula=formula, source=tiling.side(0, True), target=tiling.side(1, True),
        shape=tiling.shape(*(points, tiling.across.size)[:: 1 if columnar else -1]), count=size(count), share=share,
        columnar=fixed(columnar, bool_), inner=tuple(map(size, inner)),
        lanes=cpu_lanes(runtime, job.dtype) if is_cpu else 1,
    )  # fmt: skip
    return Pass.of(launch, tables.arrays)
