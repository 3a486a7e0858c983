"""The steps around the passes of a long transform: its chirps, and the way to and from half a spectrum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ruda.core.dtypes import bool_
from ruda.fft._butterflies import folded
from ruda.fft._problem import FftProblem
from ruda.fft._tables import fold_twiddles, on_device
from ruda.fft._tiles import Line, Side, Tiling, backwards, entry, interleaved
from ruda.kernels.dsl import Pointer, Value, group_id, group_size, kernel, local_id, minimum, where
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_lanes, gpu_group

_CPU_SHARE = 4096
_POINTS_PER_THREAD = 4


@dataclass(frozen=True)
class Half:
    """Half a spectrum. With `twiddles`, the signal is `n` pairs of real numbers; without, its length is odd."""

    n: Value | int
    edge: Value
    twiddles: Pointer | None

    @staticmethod
    def of(plan: Builder, problem: FftProblem, n: Value | int) -> Half:
        twiddles = on_device(plan, problem.dtype, fold_twiddles, problem.n, problem.inverse) if problem.paired else None
        return Half(n, fixed(problem.edge, problem.dtype), twiddles)

    def edged(self, z: Complex, k: Value) -> Complex:
        """Bin `k`, which is made real and multiplied by `edge` if it is the first."""
        return Complex(where(k == 0, z.real * self.edge, z.real), where(k == 0, 0, z.imag))

    def unfold(self, line: Line, k: Value) -> tuple[Complex, ...]:
        """What the inverse transform takes for point `k` and, with `twiddles`, for point `n - k`."""
        z = self.edged(line.load(k), k)
        return (
            (z,) if self.twiddles is None else folded(z, self.edged(line.load(self.n - k), k), entry(self.twiddles, k))
        )

    def fold(self, load: Callable[[Value], Complex], k: Value) -> tuple[Complex, ...]:
        """Bin `k` and, with `twiddles`, bin `n - k`, from the result of the forward transform."""
        z = load(k)
        bins = (z,) if self.twiddles is None else folded(z, load(where(k == 0, 0, self.n - k)), entry(self.twiddles, k))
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
        """The same for a vector of a contiguous line: each result, after the index of its first point."""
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
        if self.half.twiddles is None:
            return [(k, z * self.scale)]
        low, high = folded(z, backwards(entry(source, far, lanes)), entry(self.half.twiddles, k, lanes))
        return [(k, low * self.scale), (far, backwards(high * self.scale))]


@dataclass(frozen=True)
class _Walk:
    """A group takes `share` of `count` points, which follow one another along a line or, if `columnar`, across them."""

    shape: Shape
    count: Value
    share: int
    columnar: Value


@kernel
def fft_pointwise(
    formula: _Weighing | _Halving, source: Side, target: Side, walk: _Walk, inner: tuple[Value, Value], lanes: int
) -> None:
    """Apply `formula` to each point. Vectors may take the points of a line between the two of `inner`."""
    at, end = group_id() * walk.share + local_id(), minimum((group_id() + 1) * walk.share, walk.count)
    while at < end:
        *outer, slow, fast = walk.shape.coordinates(at)
        line, k = [*outer, where(walk.columnar, fast, slow)], where(walk.columnar, slow, fast)
        given, wanted = source.line(line), target.line(line)
        if lanes > 1 and k >= inner[0] and k + lanes <= inner[1] and at + lanes <= end:
            whole = minimum(inner[1] - k, end - at) // lanes * lanes
            for done in range(0, whole, lanes):
                for first, z in formula.points(source.real + given.start, k + done, lanes):
                    for half, floats in enumerate(interleaved(z)):
                        target.real.store(wanted.start + 2 * first + half * lanes, floats)
            at += whole
        else:
            formula.point(given, wanted, k)
            at += group_size()


def emit_pointwise(plan: Builder, problem: FftProblem, factors: Pointer | None = None) -> None:
    """Multiply each line by `factors`. Without them, go between a complex spectrum and a real signal's half."""
    runtime, tiling, is_cpu = plan.runtime, Tiling(problem), plan.runtime.schedule == "cpu"
    scale, source, target = fixed(problem.scale, problem.dtype), problem.source, problem.target
    if factors is None:
        formula: _Weighing | _Halving = _Halving(Half.of(plan, problem, size(problem.n)), problem.inverse, scale)
    else:
        formula = _Weighing(factors, scale)
    points = problem.n // 2 + 1 if problem.real else problem.n
    columnar, count = tiling.is_columnar(1), problem.lines * points
    group = 1 if is_cpu else gpu_group(runtime)
    share = _CPU_SHARE if is_cpu else group * _POINTS_PER_THREAD
    is_contiguous = not columnar and all(lines.is_interleaved and lines.step == 2 for lines in (source, target))
    present = min(source.limit // 2, problem.n)
    inner = (
        max(problem.n - present + 1 if problem.paired else 0, int(problem.real)),
        min(present, points) * is_contiguous,
    )
    shape = tiling.shape(*(points, tiling.across.size)[:: 1 if columnar else -1])
    plan.launch(
        fft_pointwise,
        ceil_div(count, share),
        group,
        problem.work,
        formula=formula,
        source=tiling.side(0, True),
        target=tiling.side(1, True),
        walk=_Walk(shape, size(count), share, fixed(columnar, bool_)),
        inner=tuple(map(size, inner)),
        lanes=cpu_lanes(runtime, problem.dtype) if is_cpu else 1,
    )
