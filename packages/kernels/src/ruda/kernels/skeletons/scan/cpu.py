"""The CPU schedule of a scan."""

from dataclasses import dataclass, replace

from ruda.core.dtypes import DType, bool_, compute_type
from ruda.kernels.dsl import Value, group_id, kernel, local_array, minimum, where
from ruda.kernels.dsl.arguments import fixed, on_host, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, round_up
from ruda.kernels.skeletons.scan.layout import Scan
from ruda.kernels.skeletons.scan.shortcuts import Shortcut
from ruda.kernels.skeletons.scan.walk import Carry, ScanProblem, Spread, take_step, walk
from ruda.kernels.skeletons.streams import LINE_BYTES, is_worth_streaming

_LEAST_ELEMENTS = 2**14
_LEAST_CHUNK = 2**16
_LEAST_LINE = 32
_LEAST_STRIP = 256
_STRIP_BYTES = 2**13
_PAGE_BYTES = 2**12
_VECTORS = 4


@kernel(distinct_buffers=True)
def scan_along_cpu(
    problem: ScanProblem, kind: type[Shortcut] | None, dtype: DType, units: Value, share: Value, spread: Spread
) -> None:
    shortcut = None if kind is None else kind.of(problem, dtype, spread.lanes)
    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        line, chunk = problem.chunks.divmod(problem.in_turn(unit, units))
        at = problem.outer.coordinates(line)
        if shortcut is None:
            walk(problem, at, chunk, spread)
        elif ~shortcut.was_right(walk(shortcut, at, chunk, spread)):
            walk(problem, at, chunk, spread._replace(vectors=1))


@dataclass(frozen=True)
class _Strips:
    """`width` neighbouring lines make `count` strips of `lines` each. No strip has more than `most`."""

    count: Divisor
    lines: Value
    width: Value
    most: int


@kernel(distinct_buffers=True)
def scan_across_cpu(problem: ScanProblem, units: Value, share: Value, strips: _Strips, spread: Spread) -> None:
    """A unit is a chunk of a strip of lines, walked row by row. The last strip has the lines that are left."""
    lanes = spread.lanes
    held = [local_array(part.dtype, strips.most) for part in problem.identity * (1 + problem.is_float_sum)]

    def keep(column: Index, carry: Carry) -> None:
        for memory, part in zip(held, carry.total + carry.lost, strict=True):
            memory.store(column, part)

    def kept(column: Index) -> Carry:
        parts = tuple(memory.load(column, lanes) for memory in held)
        return Carry(parts[: len(problem.identity)], parts[len(problem.identity) :])

    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        rest, chunk = problem.chunks.divmod(problem.in_turn(unit, units))
        plane, strip = strips.count.divmod(rest)
        corner = problem.outer.coordinates(plane * strips.width + strip * strips.lines)
        columns = where(strip == strips.count.size - 1, strips.width - strip * strips.lines, strips.lines)
        # The last vector steps back over the one before, and writes the same values again.
        back = columns - lanes
        for column in range(0, columns, lanes):
            keep(column, problem.first_carry([*corner[:-1], corner[-1] + minimum(column, back)], chunk, spread))
        x, out, first = problem.x.moved_to(corner), problem.out.moved_to(corner), chunk * problem.chunk
        stop = minimum(first + problem.chunk, problem.length)
        for stage in tuple(dict.fromkeys((spread, spread._replace(vectors=1)))):
            end = stop - (stop - first) % stage.vectors
            for i in range(first, end, stage.vectors):
                for column in range(0, columns, lanes):
                    at = [0] * (len(corner) - 1) + [minimum(column, back)]
                    keep(column, take_step(problem, x.moved_to(at), out.moved_to(at), i, None, kept(column), stage))
            first = end
        if problem.only_totals:
            for column in range(0, columns, lanes):
                at = [0] * (len(corner) - 1) + [minimum(column, back)]
                problem.finish(out.moved_to(at), chunk, kept(column), spread)


def _widest_strip(scan: Scan) -> int:
    return min(_STRIP_BYTES, scan.runtime.limits.local_bytes // 16) // compute_type(scan.out.dtype).itemsize


def _strips(scan: Scan, spread: Spread) -> tuple[int, int]:
    """How many strips the neighbouring lines make, and their width. The last may be up to a vector wider."""
    fewest = ceil_div(scan.width, _widest_strip(scan))
    cores = ceil_div(scan.runtime.limits.compute_units, scan.lines // scan.width)
    count = max(min(round_up(fewest, cores), scan.width // _LEAST_STRIP), fewest)
    # Gathered lines should stay in the cache from one row to the next.
    strip = round_up(ceil_div(scan.width, count), 16) if abs(scan.x.strides[-2]) <= 2 else 4 * spread.lanes
    return (scan.width - spread.lanes) // strip + 1, strip


def _units(scan: Scan, spread: Spread) -> int:
    return scan.lines if spread.along else scan.lines // scan.width * _strips(scan, spread)[0]


def _spread(scan: Scan) -> Spread:
    lanes = axes.cpu_lanes(scan.runtime, scan.x.dtype, scan.out.dtype)
    if not scan.lines_are_nearer and (scan.length >= _LEAST_LINE or scan.width < lanes):
        return Spread(True, lanes, _VECTORS)
    # A whole cache line, which must be written at once to get past the caches.
    lanes = min(LINE_BYTES // compute_type(scan.out.dtype).itemsize, 16, axes.power_of_two_below(scan.width))
    # Rows that are whole pages apart look alike to the caches, and the loads of one wait for the stores of another.
    collides = scan.width >= _LEAST_STRIP and scan.x.strides[-1] * scan.x.dtype.itemsize % _PAGE_BYTES == 0
    return Spread(False, lanes, 1 if collides else _VECTORS)


def choose(scan: Scan) -> tuple[Spread, int]:
    """The spread, and the length of a chunk."""
    spread = _spread(scan)
    units = _units(scan, spread)
    chunk = round_up(axes.cpu_share(scan.runtime, scan.length, ceil_div(_LEAST_CHUNK * units, scan.lines)), 64)
    return spread, chunk if units < scan.runtime.limits.compute_units and scan.length >= 4 * chunk else scan.length


def emit(plan: Builder, scan: Scan, problem: ScanProblem, spread: Spread) -> None:
    if not problem.only_totals:
        in_lines = scan.length >= 256 if spread.along else scan.width * scan.out.dtype.itemsize % LINE_BYTES == 0
        streaming = fixed(in_lines and is_worth_streaming((scan.x, scan.out)), bool_)
        problem = replace(problem, out=replace(problem.out, streaming=streaming))
    units = _units(scan, spread) * on_host(problem.chunks.size)
    share = axes.cpu_share(scan.runtime, units, _LEAST_ELEMENTS * units // scan.x.size)
    grid = ceil_div(units, share), 1, 100.0 * scan.x.size
    common = {"problem": problem, "units": size(units), "share": size(share), "spread": spread}
    if spread.along:
        plan.launch(scan_along_cpu, *grid, kind=scan.monoid.shortcut, dtype=compute_type(scan.out.dtype), **common)
    else:
        count, lines = _strips(scan, spread)
        strips = _Strips(Divisor.of(count), size(lines), size(scan.width), _widest_strip(scan) + 32)
        plan.launch(scan_across_cpu, *grid, strips=strips, **common)
