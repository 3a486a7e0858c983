"""The steps around the passes of a long transform: its chirps, and the way to and from half a spectrum."""

from __future__ import annotations

from dataclasses import dataclass

from ruda.core._dtypes import bool_
from ruda.fft._butterflies import folded
from ruda.fft._jobs import Job, Pass
from ruda.fft._tables import Tables, fold_turns
from ruda.fft._tiles import Line, Side, Tiling, deinterleaved, entry, interleaved
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.axes import Index, Shape, ceil_div, cpu_lanes, gpu_group
from ruda.kernels.dsl import Pointer, Value, device, group_id, group_size, kernel, local_id, minimum, where
from ruda.kernels.dsl._arguments import fixed, size
from ruda.kernels.dsl._complex import Complex

_CPU_SHARE = 4096
_POINTS_PER_THREAD = 4
_LEAST_COLUMNS = 16


def at_edge(z: Complex, is_edge: Value, weight: Value) -> Complex:
    return Complex(where(is_edge, z.real * weight, z.real), where(is_edge, 0, z.imag))


@dataclass(frozen=True)
class Half:
    """Half a spectrum. With `turns`, the signal is `n` pairs of real numbers; without, its length is odd."""

    n: Value | int
    edge: Value
    turns: Pointer | None

    @staticmethod
    def of(job: Job, tables: Tables, n: Value | int) -> Half:
        return Half(n, fixed(job.edge, job.dtype), tables.add(fold_turns, job.n, job.inverse) if job.paired else None)

    def read(self, line: Line, k: Value) -> Complex:
        """Point `k` of what the inverse transform takes."""
        z = at_edge(line.load(k), k == 0, self.edge)
        if self.turns is None:
            return z
        return folded(z, at_edge(line.load(self.n - k), k == 0, self.edge), entry(self.turns, k))[0]

    def sources(self, k: Value) -> tuple[Value, Value]:
        """The two points of the forward transform's result that bin `k` is made of."""
        return where(k == self.n, 0, k), where(k == 0, 0, self.n - k)

    def bin(self, z: Complex, mirror: Complex, k: Value) -> Complex:
        if self.turns is not None:
            z = folded(z, mirror, entry(self.turns, k))[0]
        return at_edge(z, (k == 0) | (k == self.n), self.edge)


@dataclass(frozen=True)
class _Formula:
    """A product with `factors`, or else the step to or from `half`."""

    factors: Pointer | None
    half: Half | None
    inverse: bool
    scale: Value

    def point(self, line: Line, k: Value) -> Complex:
        if self.half is None:
            assert self.factors is not None
            return line.load(k) * entry(self.factors, k) * self.scale
        if self.inverse:
            return self.half.read(line, k) * self.scale
        near, far = self.half.sources(k)
        return self.half.bin(line.load(near), line.load(far), k) * self.scale

    def points(self, data: Pointer, k: Value, lanes: int) -> Complex:
        """The same away from the edges, for a contiguous line."""
        z = deinterleaved(data + 2 * k, lanes)
        if self.factors is not None:
            z = z * entry(self.factors, k, lanes)
        elif self.half is not None and self.half.turns is not None:
            mirror = deinterleaved(data + 2 * (self.half.n - k - lanes + 1), lanes, backwards=True)
            z = folded(z, mirror, entry(self.half.turns, k, lanes))[0]
        return z * self.scale


@device
def _one(formula: _Formula, source: Side, target: Side, coordinates: list[Index], k: Value) -> None:
    target.line(coordinates).store(formula.point(source.line(coordinates), k), k)


@kernel
def fft_pointwise(
    formula: _Formula, source: Side, target: Side, shape: Shape, length: Value, share: int, columnar: Value,
    inner: tuple[Value, Value], lanes: int,
) -> None:  # fmt: skip
    """A group takes `share` points of one line or, if `columnar`, one point of so many lines.

    Vectors may take the points between the two of `inner`.
    """
    *outer, slow, part = shape.coordinates(group_id())
    fast, end = part * share + local_id(), minimum((part + 1) * share, length)
    while fast < end:
        if lanes > 1 and fast >= inner[0] and fast + lanes <= minimum(end, inner[1]):
            z = formula.points(source.real + source.line([*outer, slow]).start, fast, lanes)
            for half, floats in enumerate(interleaved(z)):
                target.real.store(target.line([*outer, slow]).start + 2 * fast + half * lanes, floats)
            fast += lanes
        else:
            _one(formula, source, target, [*outer, where(columnar, fast, slow)], where(columnar, slow, fast))
            fast += group_size()


def plan(runtime: Runtime, job: Job, factors: Tensor | None = None) -> Pass:
    """Multiplies each line by `factors`; without them, does only what makes the job a real one."""
    tiling, tables, is_cpu = Tiling(job), Tables(runtime, job.dtype), runtime.schedule == "cpu"
    scale, source, target = fixed(job.scale, job.dtype), job.source, job.target
    if factors is None:
        formula = _Formula(None, Half.of(job, tables, size(job.n)), job.inverse, scale)
    else:
        formula = _Formula(tables.hold(factors), None, False, scale)
    points = min(job.writes, target.limit // 2)
    columnar = tiling.is_columnar(1) and tiling.across.size >= _LEAST_COLUMNS
    slow, length = (points, tiling.across.size) if columnar else (tiling.across.size, points)
    group = 1 if is_cpu else gpu_group(runtime)
    share = _CPU_SHARE if is_cpu else group * _POINTS_PER_THREAD
    is_contiguous = not columnar and all(lines.is_interleaved and lines.step == 2 for lines in (source, target))
    present = min(source.limit // 2, job.n)
    inner = max(job.n - present + 1 if job.paired else 0, int(job.real)), present * is_contiguous
    launch = fft_pointwise._bind(
        runtime, tiling.slabs * slow * ceil_div(length, share), group, job.work,
        formula=formula, source=tiling.side(0, True), target=tiling.side(1, True),
        shape=tiling.shape(slow, ceil_div(length, share)), length=size(length), share=share,
        columnar=fixed(columnar, bool_), inner=tuple(map(size, inner)),
        lanes=cpu_lanes(runtime, job.dtype) if is_cpu else 1,
    )  # fmt: skip
    return Pass.of(launch, tables.arrays)
