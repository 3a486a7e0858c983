"""Row programs on a GPU. A team of threads shares each row, and finds it in the caches on its later passes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ruda.core.dtypes import compute_type
from ruda.kernels.dsl import (
    Value,
    barrier,
    device,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import WARP
from ruda.kernels.dsl.teams import team_scan
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div
from ruda.kernels.skeletons.fold import State
from ruda.kernels.skeletons.rows.problem import Operands, RowProblem
from ruda.kernels.skeletons.rows.row import Elements, Folding, Formula, Row
from ruda.kernels.skeletons.rows.split import Part, Split, cut

# How many loads of each input a thread has in flight: of vectors, and of single elements.
_VECTORS, _SINGLES = 2, 4
_TEAMS = (8, WARP, 128, 512)
# The next larger team takes a row of more trips than this.
_MOST_TRIPS = 4
_GROUP = 128
_SHORTEST_ROW = 8
_SHORTEST_BLOCK = 64
_THREADS_PER_UNIT = 1024
# A work-group's elements: the fewest that pay for more launches, and the fewest of a part.
_LEAST_SPLIT, _LEAST_PART = 2**16, 2**13


@dataclass(frozen=True)
class _Walk:
    """Along a row the `team` are neighbours. Across rows they lie far apart, and neighbours have neighbouring rows."""

    shape: Shape
    block: Value
    team: int


@dataclass(frozen=True)
class _Row(Row):
    """A team past the last row repeats it, so as to reach every barrier, and writes nothing."""

    walk: _Walk
    member: Value
    is_active: Value
    part: Part | None

    @property
    def pace(self) -> int:
        return self.lanes if self.problem.along else 1

    @property
    def loads(self) -> int:
        return _VECTORS if self.lanes > 1 else _SINGLES

    @property
    def speaks(self) -> Value:
        leads = self.is_active & (self.member == 0)
        return leads if self.part is None else leads & self.part.speaks

    def anywhere(self, condition: Value) -> Value:
        return super().anywhere(condition if self.part is None else condition & self.part.is_informed)

    def _trip(self, first: Index, stop: Value) -> list[tuple[Value, Elements]]:
        """Whether each position of a trip lies before `stop`, and the elements there or at its first position."""
        wanted = [first + i * self.walk.team * self.pace for i in range(self.loads)]
        positions = [(i < stop, where(i < stop, i, first)) for i in wanted]
        return [(valid, Elements(self, tuple(self.walk.shape.coordinates(i)), self.lanes)) for valid, i in positions]

    def fold(self, folding: Folding) -> State:
        over, all_reduce = functools.partial(self._over, folding), functools.partial(self._merge_team, folding)
        if self.part is None:
            return all_reduce(over(0, self.problem.length))
        return self.part.fold(self, folding, over, all_reduce, self.member, self.walk.team, self.is_active)

    @device
    def _over(self, folding: Folding, begin: Index, stop: Value) -> State:
        block, total = self.walk.block, folding.nothing(self)
        for start in range(begin + self.member * self.pace, stop, block):
            partial = folding.nothing(self)
            for first in range(start, minimum(start + block, stop), self.loads * self.walk.team * self.pace):
                (_, head), *rest = self._trip(first, stop)
                terms = [folding.terms(head), *(folding.masked(valid, folding.terms(at)) for valid, at in rest)]
                partial = folding.merge(partial, folding.merge(*terms))
            total = folding.merge(total, partial)
        return folding.collapse(self, total)

    @device
    def _merge_team(self, folding: Folding, state: State) -> State:
        team, lanes = self.walk.team, self.lanes
        if team == 1:
            return state
        if self.problem.along and team > WARP:
            return tuple(group_reduce(member, folding.op) for member in state)
        if self.problem.along:
            return team_scan([state], folding.merge, folding.collapse(self, folding.nothing(self)), team)[0][1]
        shared, apart = [local_array(member.dtype, group_size() * lanes) for member in state], group_size() // team
        for array, member in zip(shared, state, strict=True):
            array.store(local_id() * lanes, member, aligned=lanes > 1)
        barrier()
        total = folding.nothing(self)
        for other in range(local_id() % apart, group_size(), apart):
            total = folding.merge(total, tuple(array.load(other * lanes, lanes, aligned=lanes > 1) for array in shared))
        return total

    @device
    def rewrite(self, formula: Formula) -> None:
        start, stop = (0, self.problem.length) if self.part is None else self.part.written
        end = where(self.is_active, stop, 0)
        for first in range(start + self.member * self.pace, end, self.loads * self.walk.team * self.pace):
            trip = self._trip(first, stop)
            results = [formula(at) for _, at in trip]
            for i in unrolled(self.loads):
                if trip[i][0]:
                    for name, value in results[i].items():
                        out = self.problem.find(name)
                        if out is not None:
                            offset = out.offset(self.coordinates, trip[i][1]._within)
                            axes.store_lanes(out.data, offset, out.step, value, self.lanes, self.is_aligned)


@kernel(distinct_buffers=True)
def rows_gpu(problem: RowProblem, walk: _Walk, rows: Value, split: Split | None, lanes: int) -> None:
    teams, abreast = group_size() // walk.team, 1 if problem.along else lanes
    team, member = divmod(local_id(), walk.team) if problem.along else divmod(local_id(), teams)[::-1]
    group, number = split.parts.divmod(group_id()) if split else (group_id(), 0)
    wanted = (group * teams + team) * abreast
    row = minimum(wanted, rows - abreast)
    part = split.part(number, row, problem.length) if split else None
    problem.program(_Row(problem, problem.outer.coordinates(row), lanes, lanes > 1, walk, member, wanted < rows, part))


def _lanes(operands: Operands, along: bool) -> int:
    """The elements of one access, if every operand can be read in vectors. Wider operands take two accesses."""
    lanes, axis = axes.GPU_ACCESS_BYTES // operands.lead.dtype.itemsize, operands.lane_axis(along)
    is_regular = all(axes.is_aligned(x, axis, lanes) for x in operands.layouts.values())
    return lanes if is_regular and operands.lead.shape[axis] % lanes == 0 else 1


def emit(plan: Builder, program: Callable[[Row], None], operands: Operands, folds: int) -> None:
    runtime, rows, length = plan.runtime, operands.rows, operands.length
    along = length > _SHORTEST_ROW and not (operands.rows_are_nearer and operands.outer[-1] >= _SHORTEST_ROW)
    lanes, threads = _lanes(operands, along), _THREADS_PER_UNIT * runtime.limits.compute_units
    if not along and (rows < threads * lanes // WARP or compute_type(operands.lead.dtype) != operands.lead.dtype):
        lanes = 1  # More threads; and for halves, a state in each of eight lanes would take too many registers.
    trip = (_VECTORS if lanes > 1 else _SINGLES) * (lanes if along else 1)
    if along:
        team = next((team for team in _TEAMS if length <= team * trip * _MOST_TRIPS), _TEAMS[-1])
        group = axes.gpu_group(runtime, max(team, _GROUP))
    else:
        team = 1 if length <= 16 * _SHORTEST_ROW and (rows >= threads * lanes or length <= 4 * trip) else WARP
        group = axes.gpu_group(runtime, _GROUP if team == 1 else 16 * team)
    team = min(team, group)
    block = team * trip * max(math.isqrt(length // (team * trip)), _SHORTEST_BLOCK)
    abreast = group // team * (1 if along else lanes)
    groups, elements = ceil_div(rows, abreast), length * min(abreast, rows)
    wanted = min(threads // max(groups * group, 1), elements // _LEAST_PART) if elements >= _LEAST_SPLIT else 1
    parts, span = cut(length, wanted, team * trip)
    for split in Split.launches(plan, operands, parts, span, folds):
        plan.launch(
            rows_gpu,
            groups * parts,
            group,
            operands.work,
            problem=operands.problem(program, along),
            walk=_Walk(Shape.of(operands.inner), size(block), team),
            rows=size(rows),
            split=split,
            lanes=lanes,
        )
