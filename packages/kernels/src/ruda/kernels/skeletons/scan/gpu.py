"""The GPU schedule of a scan: a team of items for each line, or an item for each few neighbouring lines."""

from ruda.kernels.dsl import Value, device, global_id, kernel, local_id, minimum, where
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.dsl.intrinsics import WARP
from ruda.kernels.dsl.teams import team_scan
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, round_up
from ruda.kernels.skeletons.scan.layout import Scan
from ruda.kernels.skeletons.scan.walk import Carry, ScanProblem, Spread, take_step, walk

_ITEMS_PER_UNIT = 2**10
_STEP_BYTES = 64
# An item hands its team a state for each vector of a step, which may take local memory.
_EXCHANGED_BYTES = 96
_GROUP = 128
# An item combines the totals of at most so many chunks, one after another.
_MOST_TOTALS = 16


@device
def _first_carry(problem: ScanProblem, line: list[Index], chunk: Value, spread: Spread) -> Carry:
    """The totals of the line's earlier chunks, combined in an order that depends only on the sizes."""
    total = problem.nothing(1)
    if problem.seeds is not None:
        totals, each = problem.seeds.moved_to(line), (chunk + spread.team - 1) // spread.team
        first = local_id() % spread.team * each
        for i in range(first, minimum(first + each, chunk)):
            total = problem.normalized_op(total, totals.load(i, Spread(along=True, lanes=1, vectors=1)))
        ((_, total),) = team_scan([total], problem.normalized_op, problem.identity, spread.team)
    return Carry(total, problem.nothing(1) if problem.is_float_sum else ())


@kernel(distinct_buffers=True)
def scan_along_gpu(problem: ScanProblem, units: Value, spread: Spread) -> None:
    """Teams may meet at barriers, so all take the same number of steps, and those with no work take empty ones."""
    unit, lanes = global_id() // spread.team, spread.lanes
    index, chunk = problem.chunks.divmod(problem.in_turn(minimum(unit, units - 1), units))
    line, first = problem.outer.coordinates(index), chunk * problem.chunk
    x, out, carry = problem.x.moved_to(line), problem.out.moved_to(line), _first_carry(problem, line, chunk, spread)
    stop = where(unit < units, minimum(first + problem.chunk, problem.length), 0)
    whole = stop - stop % lanes
    for i in range(0, problem.chunk, spread.team * spread.vectors * lanes):
        carry = take_step(problem, x, out, first + i, whole, carry, spread)
    if lanes > 1:
        for i in range(0, problem.length % lanes, spread.team):
            carry = take_step(problem, x, out, whole + i, stop, carry, spread._replace(lanes=1, vectors=1))
    if problem.only_totals and unit < units and local_id() % spread.team == 0:
        problem.finish(out, chunk, carry, spread)


@kernel(distinct_buffers=True)
def scan_across_gpu(problem: ScanProblem, packs: Divisor, spread: Spread) -> None:
    chunk, pack = packs.divmod(global_id())
    if chunk < problem.chunks.size:
        walk(problem, problem.outer.coordinates(pack * spread.lanes), chunk, spread)


def _lanes(scan: Scan, along: bool, wanted: int) -> int:
    lanes = min(axes.GPU_ACCESS_BYTES // max(scan.x.dtype.itemsize, scan.out.dtype.itemsize), 8)
    if along:
        fits = scan.length > 8 * lanes and not (scan.reverse and scan.length % lanes)
    else:
        fits = scan.width % lanes == 0 and 4 * scan.lines >= lanes * wanted
    axis = scan.x.ndim - (1 if along else 2)
    parts = (*scan.x_parts, *scan.out_parts)
    return lanes if fits and all(axes.is_aligned(part, axis, lanes) for part in parts) else 1


def choose(scan: Scan) -> tuple[Spread, int]:
    """The spread, and the length of a chunk."""
    wanted = _ITEMS_PER_UNIT * scan.runtime.limits.compute_units
    along = scan.length > 4 and not (scan.lines_are_nearer and scan.width >= 8)
    lanes = _lanes(scan, along, wanted)
    vectors = min(_STEP_BYTES // (lanes * max(scan.monoid.dtype.itemsize, 4)), 8) * (1 if along or lanes > 1 else 2)
    if along:
        state_bytes = len(scan.monoid.identity) * scan.monoid.dtype.itemsize
        vectors = min(vectors, axes.power_of_two_below(max(_EXCHANGED_BYTES // state_bytes, 1)))
    team = 8 if scan.length <= 16 * lanes * vectors else WARP
    if 4 * scan.lines * WARP < wanted and scan.length > 8 * WARP * lanes * vectors:
        team = _GROUP
    team = axes.gpu_group(scan.runtime, team) if along else 1
    spread = Spread(along, lanes, vectors, team, aligned=lanes > 1)
    items, step = (scan.lines * team, team * vectors * lanes) if along else (scan.lines // lanes, vectors)
    # Chunks cost a second reading, which a device that is a quarter full does not make up for.
    if 4 * items >= wanted or scan.length <= 8 * step:
        return spread, scan.length
    shortest = max(2 * step, ceil_div(scan.length, _MOST_TOTALS * team) if along else 0)
    return spread, round_up(max(scan.length * items // (8 * wanted), shortest), step)


def emit(plan: Builder, scan: Scan, problem: ScanProblem, spread: Spread) -> None:
    group, chunks = axes.gpu_group(scan.runtime, _GROUP), on_host(problem.chunks.size)
    items = chunks * (scan.lines * spread.team if spread.along else scan.lines // spread.lanes)
    grid = ceil_div(items, group), group, 100.0 * scan.x.size
    if spread.along:
        plan.launch(scan_along_gpu, *grid, problem=problem, units=size(scan.lines * chunks), spread=spread)
    else:
        packs = Divisor.of(scan.lines // spread.lanes)
        plan.launch(scan_across_gpu, *grid, problem=problem, packs=packs, spread=spread)
