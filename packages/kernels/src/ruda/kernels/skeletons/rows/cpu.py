"""Row programs on a CPU. A row is walked several times while it is in the cache, and the next is fetched meanwhile."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ruda.core.dtypes import bool_, compute_type, int32
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.intrinsics import unrolled_if_known
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div
from ruda.kernels.skeletons.fold import State, emit_sum
from ruda.kernels.skeletons.rows import staging
from ruda.kernels.skeletons.rows.problem import Operand, Operands, RowProblem
from ruda.kernels.skeletons.rows.row import Elements, Folding, Formula, Row, Term
from ruda.kernels.skeletons.rows.split import Part, Split, cut
from ruda.kernels.skeletons.streams import LINE_BYTES, is_worth_streaming

_LEAST_ELEMENTS = 2**13
# This many vectors are merged with each other before they join a running state.
_STEP = 4
_SHORTEST_BLOCK = 64
_LEAST_RUN = 4
_KEPT_BYTES = 2**18
_FETCHED_BYTES = 2**18
# A work-group adds at most about this many rows to a tally, one after another.
_TALLIED_ROWS = 256
_LEAST_TALLIED_ROWS = 8
# With so few long rows for each core, the copies of a tally cost more than another pass over the rows.
_FEW_ROWS = 32
# The elements that splitting must spare the busiest core, to pay for its launches. With several rows to a core it
# must spare more, as each would leave the cache between its passes.
_LEAST_SPARED = 2**17


@dataclass(frozen=True)
class _Walk:
    """A row is `runs` runs of `columns` elements. Each `block` of a run is folded apart, so that errors grow slowly.

    The rows that come next are `ahead` rows on. A term of `kept` elements or fewer stays in local memory.
    """

    shape: Shape
    runs: Index
    columns: Value
    block: Value
    ahead: Value
    streaming: Value
    kept: int
    tallies: tuple[str, ...]
    tally_size: Value


@dataclass(frozen=True)
class _Row(Row):
    walk: _Walk
    part: Part | None
    # It counts the passes as they are traced.
    passes: Iterator[int] = field(default_factory=itertools.count)

    @property
    def pace(self) -> int:
        """The positions that one vector covers."""
        return self.lanes if self.problem.along else 1

    @property
    def seldom(self) -> Row:
        return replace(self, passes=itertools.count(2))

    @property
    def speaks(self) -> Value | bool:
        return True if self.part is None else self.part.speaks

    def anywhere(self, condition: Value) -> Value:
        return super().anywhere(condition if self.part is None else condition & self.part.is_informed)

    def _fetches(self) -> bool:
        """The first pass waits for memory anyway, so the second fetches the next row."""
        return next(self.passes) == 1 and self.part is None

    def _at(self, run: Sequence[Index], column: Index, fetches: bool) -> Elements:
        for x in self.problem.operands:
            if fetches and x.streams and axes.is_unit(x.step) and not x.is_output:
                x.data.prefetch(x.offset(self.coordinates, (*run, column)) + self.walk.ahead * x.outer[-1])
        return Elements(self, (*run, column), self.lanes)

    def _stepping_back(self, column: Index) -> tuple[Value, Value]:
        """Where the vector for `column` starts if it is to end within the run, and which of its lanes are new."""
        start = minimum(column, self.walk.columns - self.pace)
        return start, axes.lane_numbers(self.lanes) >= constant(column - start, int32)

    def fold(self, folding: Folding) -> State:
        over = functools.partial(self._over, folding)
        return over(0, self.walk.columns) if self.part is None else self.part.fold(self, folding, over)

    @device
    def _over(self, folding: Folding, first: Index, stop: Value) -> State:
        walk, pace, fetches = self.walk, self.pace, self._fetches()
        whole, total = stop - stop % (_STEP * pace), folding.nothing(self)
        for number in unrolled_if_known(walk.runs):
            run, of_run = walk.shape.coordinates(number), folding.nothing(self)
            for block in range(first, whole, walk.block):
                partial = folding.nothing(self)
                for column in range(block, minimum(block + walk.block, whole), _STEP * pace):
                    terms = [folding.terms(self._at(run, column + i * pace, fetches)) for i in unrolled(_STEP)]
                    partial = folding.merge(partial, folding.merge(*terms))
                of_run = folding.merge(of_run, partial)
            for column in range(whole, stop, pace):
                start, is_new = self._stepping_back(column)
                of_run = folding.merge(of_run, folding.masked(is_new, folding.terms(self._at(run, start, fetches))))
            total = folding.merge(total, of_run)
        return folding.collapse(self, total)

    def sum_and_keep(self, term: Term) -> tuple[Value, Term]:
        if not self.walk.kept:
            return super().sum_and_keep(term)
        held = local_array(self.problem.dtype, self.walk.kept)

        def keep(at: Elements) -> Value:
            value = constant(term(at), held.dtype, self.lanes)
            held.store(at._within[0] * self.abreast, value)
            return value

        return self.sum(keep), lambda at: held.load(at._within[0] * self.abreast, self.lanes)

    @device
    def rewrite(self, formula: Formula) -> None:
        walk, lanes, fetches = self.walk, self.lanes, self._fetches()
        tallies = [x for x in self.problem.operands if x.name in walk.tallies]
        by_run = [x for x in tallies if isinstance(x.step, int) and x.step == 0]
        first, stop = (0, walk.columns) if self.part is None else self.part.written
        for number in unrolled_if_known(walk.runs):
            run = walk.shape.coordinates(number)
            of_run = [constant(0, self.problem.dtype, lanes)] * len(by_run)
            for column in range(first, stop, self.pace):
                start, is_new = self._stepping_back(column)
                values = formula(self._at(run, start, fetches))
                for name, value in values.items():
                    out = self.problem.find(name)
                    if out is not None and name not in walk.tallies:
                        self._store(out, out.offset(self.coordinates, (*run, start)), value)
                    elif out is not None and not any(out is x for x in by_run):
                        self._tally(out, (*run, start), where(is_new, value, 0), lanes)
                of_run = [total + where(is_new, values[x.name], 0) for x, total in zip(by_run, of_run, strict=True)]
            for x, total in zip(by_run, of_run, strict=True):
                self._tally(x, run, reduce_lanes(total, operator.add), 1)

    def _store(self, out: Operand, offset: Index, value: Value) -> None:
        if out.streams and axes.is_unit(out.step) and self.lanes > 1:
            out.data.stream(offset, constant(value, value.dtype, self.lanes), self.walk.streaming)
        else:
            axes.store_lanes(out.data, offset, out.step, value, self.lanes)

    def _tally(self, out: Operand, within: Sequence[Index], value: Value, lanes: int) -> None:
        offset = group_id() * self.walk.tally_size + out.offset(self.coordinates, within)
        axes.store_lanes(out.data, offset, out.step, axes.load_lanes(out.data, offset, out.step, lanes) + value, lanes)


@kernel(distinct_buffers=True)
def rows_cpu(
    problem: RowProblem,
    walk: _Walk,
    units: Value,
    share: Value,
    packs: Divisor,
    width: Value,
    staged: tuple[str, ...],
    split: Split | None,
    lanes: int,
) -> None:
    for x in problem.operands:
        if x.name in walk.tallies:
            own, whole = x.data + group_id() * walk.tally_size, walk.tally_size - walk.tally_size % lanes
            for i in range(0, whole, lanes):
                own.store(i, constant(0, x.data.dtype, lanes))
            for i in range(whole, walk.tally_size):
                own[i] = 0
    tiles = staging.staged(problem, staged, lanes)
    group, number = split.parts.divmod(group_id()) if split else (group_id(), 0)
    first, last = group * share, minimum((group + 1) * share, units)
    if not problem.along:
        # A vector that steps back belongs to the work-group of the one that it overlaps.
        first, last = [at + (packs.divmod(at)[1] * lanes > width - lanes) for at in (first, last)]
    for unit in range(first, last):
        row: Index = unit
        if not problem.along:
            # The last vector of rows steps back over the one before, and writes the same values again.
            line, pack = packs.divmod(unit)
            row = line * width + minimum(pack * lanes, width - lanes)
        coordinates = problem.outer.coordinates(row)
        staging.exchange(problem, tiles, coordinates, walk.columns, lanes, outputs=False)
        part = split.part(number, row, walk.columns) if split else None
        problem.program(_Row(tiles, coordinates, lanes, False, walk, part))
        staging.exchange(problem, tiles, coordinates, walk.columns, lanes, outputs=True)


def lies_along(runtime: Runtime, operands: Operands) -> bool:
    is_wide = operands.outer[-1] >= axes.cpu_lanes(runtime, operands.lead.dtype) // 2
    return operands.inner[-1] >= _LEAST_RUN and not (operands.rows_are_nearer and is_wide)


def suits_tallies(runtime: Runtime, operands: Operands) -> bool:
    is_few = operands.rows < _FEW_ROWS * runtime.limits.compute_units and operands.length > _LEAST_ELEMENTS
    return lies_along(runtime, operands) and not is_few


def _wanted_parts(runtime: Runtime, units: int, elements: int) -> int:
    """How many work-groups should share each of these rows, so that no core is left idle for long."""
    cores = runtime.limits.compute_units
    parts = max(min(cores // math.gcd(units, cores), elements // _LEAST_ELEMENTS), 1)
    spared = (ceil_div(units, cores) - ceil_div(units * parts, cores) / parts) * elements
    return parts if spared >= _LEAST_SPARED * ceil_div(units, cores) ** 2 else 1


def _staged(operands: Operands, lanes: int, folds: int) -> tuple[str, ...]:
    """The operands to turn on their side, if rows are so short that combining lanes would take most of the time."""
    if (
        len(operands.inner) > 1
        or operands.length > min(staging.LONGEST_ROW, folds * folds * lanes)
        or operands.outer[-1] < lanes
    ):
        return ()
    across = operands.lane_axis(along=False)
    return tuple(name for name, x in operands.layouts.items() if x.strides[-1] == 1 and x.strides[across])


def emit(
    plan: Builder, program: Callable[[Row], None], operands: Operands, tallies: Mapping[str, Ref], folds: int
) -> None:
    """Each work-group fills a copy of each tally, and then the copies are added up."""
    runtime, lead, (*runs, columns), width = plan.runtime, operands.lead, operands.inner, operands.outer[-1]
    along, tally_size = lies_along(runtime, operands), max((x.size for x in tallies.values()), default=0)
    lanes = min(axes.cpu_lanes(runtime, lead.dtype), axes.power_of_two_below(columns if along else width))
    staged = _staged(operands, lanes, folds) if along and not tallies else ()
    along = along and not staged
    abreast, pace = (1, lanes) if along else (lanes, 1)
    packs = ceil_div(width, abreast)
    units = operands.rows // max(width, 1) * packs
    elements = operands.length * abreast
    share = axes.cpu_share(runtime, units, _LEAST_ELEMENTS // max(elements, 1))
    item_bytes = compute_type(lead.dtype).itemsize
    if tallies:
        share = min(max(share, _LEAST_TALLIED_ROWS), _TALLIED_ROWS)
        # There may be few work-groups, so every core gets as many.
        cores = runtime.limits.compute_units
        share = ceil_div(units, axes.round_up(units // share, cores)) if units >= share * cores else share
    parts, span = cut(columns, 1 if tallies or staged else _wanted_parts(runtime, units, elements), _STEP * pace)
    kept = min(_KEPT_BYTES, runtime.limits.local_bytes // 2) // item_bytes
    in_lines = (columns if along else width) * lead.dtype.itemsize % LINE_BYTES == 0
    streamed = [x for x in operands.layouts.values() if 0 not in x.strides[-1:]]
    walk = _Walk(
        Shape.of(runs),
        size(math.prod(runs)) if runs else 1,
        size(columns),
        block=size(_STEP * pace * max(math.isqrt(columns // (_STEP * pace)), _SHORTEST_BLOCK)),
        ahead=size(abreast * (elements * lead.dtype.itemsize <= _FETCHED_BYTES)),
        streaming=fixed(in_lines and is_worth_streaming(streamed), bool_),
        kept=kept if elements <= kept and not runs and parts == 1 else 0,
        tallies=tuple(tallies),
        tally_size=size(tally_size),
    )
    groups = ceil_div(units, share)
    copies = {name: plan.empty(dense((groups, tally_size), compute_type(lead.dtype))) for name in tallies}
    for name, copy in copies.items():
        operands.layouts[name] = copy._replace(shape=lead.shape, strides=operands.layouts[name].strides)
    for split in Split.launches(plan, operands, parts, span, folds):
        plan.launch(
            rows_cpu,
            groups * parts,
            1,
            operands.work,
            problem=operands.problem(program, along),
            walk=walk,
            units=size(units),
            share=size(share),
            packs=Divisor.of(packs),
            width=size(width),
            staged=staged,
            split=split,
            lanes=lanes,
        )
    for name, total in tallies.items():
        emit_sum(plan, copies[name], total._replace(shape=(tally_size,), strides=(1,)), [0])
