"""Folds on a GPU. A team of threads shares each part, and merges its states through shuffles or local memory.

A team's size is an argument, so that one kernel serves rows of every length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ruda.core.dtypes import bool_, int32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    device,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.intrinsics import by_shuffles, shuffle_xor
from ruda.kernels.dsl.teams import either
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, power_of_two_below, round_up
from ruda.kernels.skeletons.fold.problem import Cut, FoldProblem, Stage
from ruda.kernels.skeletons.fold.reducer import State

# How many loads of each input a thread has in flight: of vectors, and of single elements.
_VECTORS, _SINGLES = 4, 8
_LONGEST_CHAIN = 128
# A fold of at most this many steps is not worth another stage, and no part is cut shorter than a quarter of it.
_SHORT_CHAIN = 16
_GROUPS_PER_UNIT = 32
_NEIGHBOURS = 8
# Rows of fewer vectors than this are read singly unless they are all aligned.
_LEAST_SKEWED = 48


@dataclass(frozen=True)
class _Teams:
    """A team has `2 ** bits` members, which are `2 ** gap` threads apart. Each part is `share` terms long."""

    bits: Value
    gap: Value
    terms: Value
    share: Value

    @staticmethod
    def of(team: int, apart: int, terms: int, share: int) -> _Teams:
        return _Teams(
            fixed(team.bit_length() - 1, int32), fixed(apart.bit_length() - 1, int32), size(terms), size(share)
        )

    @property
    def size(self) -> Value:
        return 1 << self.bits

    @property
    def member(self) -> Value:
        return local_id() >> self.gap & (self.size - 1)

    @property
    def number(self) -> Value:
        """This team's index among all teams."""
        low = local_id() & ((1 << self.gap) - 1)
        return group_id() * (group_size() >> self.bits) + (local_id() >> (self.gap + self.bits) << self.gap) + low

    def bounds(self, part: Value, is_active: Value) -> tuple[Value, Value]:
        return part * self.share, where(is_active, minimum((part + 1) * self.share, self.terms), 0)


def _shared(problem: FoldProblem, lanes: int) -> list[Pointer]:
    return [local_array(dtype, group_size() * lanes) for dtype in problem.reducer.types]


@device
def _merge_team(problem: FoldProblem, teams: _Teams, state: State, shared: list[Pointer], left: int = 1) -> State:
    """The first `left` members get the states of all. Each of the others writes once, so one barrier a level does."""
    lanes, member = state[0].lanes, teams.member
    for level in range(teams.bits - (left.bit_length() - 1)):
        half = teams.size >> (level + 1)
        if member >= half and member < 2 * half:
            for array, value in zip(shared, state, strict=True):
                array.store(local_id() * lanes, value, aligned=lanes > 1)
        barrier()
        if member < half:
            other = tuple(
                array.load((local_id() + (half << teams.gap)) * lanes, lanes, aligned=lanes > 1) for array in shared
            )
            state = problem.merge([state, other], False)
    return state


@device
def _merge_shuffling(problem: FoldProblem, teams: _Teams, state: State, shared: list[Pointer], width: int) -> State:
    """`_merge_team` for members that are neighbours, in the same order."""
    state = _merge_team(problem, teams, state, shared, width)
    for level in reversed(unrolled(width.bit_length() - 1)):
        other = tuple(shuffle_xor(value, 1 << level) for value in state)
        state = either(level < teams.bits, problem.merge([state, other], False), state)
    return state


@device
def _walk(
    problem: FoldProblem,
    state: State,
    kept: Sequence[Index],
    first: Value,
    stop: Value,
    apart: Value,
    along: bool,
    lanes: int,
    aligned: bool,
) -> State:
    """Extend `state` by the terms from `first` to `stop` that are `apart`. Each has `lanes` elements."""
    count = _VECTORS if lanes > 1 else _SINGLES
    for start in range(first, stop, count * apart):
        valid = [start + i * apart < stop for i in unrolled(count)]
        positions = [problem.reduced.coordinates(where(valid[i], start + i * apart, start)) for i in unrolled(count)]
        loaded = [problem.read(kept, at, along, lanes, aligned) for at in positions]
        if problem.beside is not None:
            out = problem.beside
            for is_valid, at, elements in zip(valid, positions, loaded, strict=True):
                if is_valid:
                    value = problem.reducer.beside(*elements)
                    out.stream.store(out.offset(kept, at), value, out.step(along), lanes, aligned)
        terms = [problem.enter(elements, lanes) for elements in loaded]
        if along:
            terms = [problem.merge([tuple(member[i] for member in term) for i in unrolled(lanes)]) for term in terms]
        state = problem.extend(state, [terms[0], *map(problem.masked, valid[1:], terms[1:])])
    return state


@kernel(distinct_buffers=True)
def fold_along_gpu(
    problem: FoldProblem, teams: _Teams, results: Divisor, parts: Value, aligned: Value, skew: Value, lanes: int
) -> None:
    """A team's members are neighbours along the reduced axes.

    If the arrays are `aligned` alike, `skew` elements after a vector's start, only a part's ends are read singly.
    """
    part, result = results.divmod(teams.number)
    kept, (first, stop) = problem.kept.coordinates(result), teams.bounds(part, part < parts)
    state, head, tail = problem.identity(1), stop, stop
    if lanes > 1 and aligned:
        before = -(skew + problem.inputs[0].offset(kept, problem.reduced.coordinates(first))) & (lanes - 1)
        head = minimum(first + before, stop)
        tail = stop - ((stop - head) & (lanes - 1))
    for end in range(2 if lanes > 1 else 1):
        start, last = where(end == 0, first, tail), where(end == 0, head, stop)
        state = _walk(problem, state, kept, start + teams.member, last, teams.size, True, 1, False)
        if lanes > 1 and end == 0:
            state = _walk(
                problem, state, kept, head + teams.member * lanes, tail, teams.size * lanes, True, lanes, True
            )
    merging = problem, teams, state, _shared(problem, 1)
    merged = by_shuffles(group_size(), state, partial(_merge_shuffling, *merging), partial(_merge_team, *merging))
    if teams.member == 0 and part < parts:
        problem.write(kept, part, tuple(merged))


@kernel(distinct_buffers=True)
def fold_across_gpu(
    problem: FoldProblem, teams: _Teams, packs: Divisor, parts: Value, aligned: Value, lanes: int
) -> None:
    """Neighbouring threads have neighbouring results, `lanes` each, and belong to different teams."""
    part, pack = packs.divmod(teams.number)
    kept, (first, stop) = problem.kept.coordinates(pack * lanes), teams.bounds(part, part < parts)
    state = problem.identity(lanes)
    if lanes > 1 and aligned:
        state = _walk(problem, state, kept, first + teams.member, stop, teams.size, False, lanes, True)
    else:
        state = _walk(problem, state, kept, first + teams.member, stop, teams.size, False, lanes, False)
    state = _merge_team(problem, teams, state, _shared(problem, lanes))
    if teams.member == 0 and part < parts:
        problem.write(kept, part, state)


def _vectors(runtime: Runtime, stage: Stage, along: bool, group: int) -> tuple[int, bool, int]:
    """The elements of one access, if the strides allow vectors; whether the offsets do too; and the skew."""
    lanes = max(axes.GPU_ACCESS_BYTES // max(x.dtype.itemsize for x in stage.arrays), 1)
    if not along:
        state_bytes = sum(dtype.itemsize for dtype in stage.reducer.types)
        lanes = min(lanes, power_of_two_below(min(64, runtime.limits.local_bytes // (2 * group)) // state_bytes))
    lead, axis = stage.arrays[0], len(stage.kept) - 1 + along * len(stage.reduced)
    moving = [x for x in stage.arrays if x.strides[axis]]
    skew, shifts = 0, (0,) * lead.ndim
    if along and len(stage.reduced) == 1 and lead.strides[axis] == 1 and stage.terms >= _LEAST_SKEWED * lanes:
        skew, shifts = axes.alignment(lead), (*lead.strides[:-1], 0)
    elif lead.shape[axis] % lanes or not lead.strides[axis]:
        return 1, False, 0
    for x in moving:
        relative = tuple(stride - shift for stride, shift in zip(x.strides, shifts, strict=True))
        if not axes.is_aligned(x._replace(strides=relative, offset=0), axis, lanes):
            return 1, False, 0
    return lanes, all((x.offset - skew) % lanes == 0 for x in moving), skew


def _power_of_two_above(n: int) -> int:
    return power_of_two_below(2 * n - 1)


def cut(runtime: Runtime, stage: Stage) -> Cut:
    group = axes.gpu_group(runtime)
    along = stage.kept[-1] == 1 or (stage.reduced[-1] > 1 and stage.distance(True) <= stage.distance(False))
    lanes, aligned, skew = _vectors(runtime, stage, along, group)
    step = (_VECTORS if lanes > 1 else _SINGLES) * (lanes if along else 1)
    packs, steps = stage.results if along else stage.results // lanes, ceil_div(stage.terms, step)
    threads = _GROUPS_PER_UNIT * runtime.limits.compute_units * group
    # As few members as fill the device and read whole cache lines, since merging them takes barriers.
    wanted = max(ceil_div(threads, max(packs, 1)), ceil_div(steps, _SHORT_CHAIN), _NEIGHBOURS * along)
    abreast = 1 if along else min(_power_of_two_above(packs), 32 if packs * steps > threads // 4 else _NEIGHBOURS)
    team = min(_power_of_two_above(min(wanted, steps)), max(group // abreast, 1)) if stage.reducer.commutes else 1
    chain = ceil_div(steps, team)
    if chain > _SHORT_CHAIN:
        longest = _SHORT_CHAIN // 4 if along and not stage.reducer.commutes else _LONGEST_CHAIN
        chain = min(max(packs * steps // threads, _SHORT_CHAIN // 4), longest)
    parts = max(ceil_div(steps, team * max(chain, 1)), 1)
    share = max(round_up(ceil_div(stage.terms, parts), team * step), 1)
    parts = max(ceil_div(stage.terms, share), 1)
    teams = _Teams.of(team, 1 if along else group // team, stage.terms, share)
    named = {"results": Divisor.of(packs), "skew": size(skew)} if along else {"packs": Divisor.of(packs)}
    chosen = fold_along_gpu if along else fold_across_gpu
    arguments = dict(teams=teams, parts=size(parts), aligned=fixed(aligned, bool_), lanes=lanes, **named)
    return Cut(parts, along, chosen, ceil_div(packs * parts, group // team), group, arguments)
