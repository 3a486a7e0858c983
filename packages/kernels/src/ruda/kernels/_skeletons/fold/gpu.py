"""Folds on a GPU. A team of threads shares each part, and merges its states through local memory.

A team's size is an argument, so that one kernel serves rows of every length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core._dtypes import bool_, int32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Divisor, Index, ceil_div, power_of_two_below, round_up
from ruda.kernels._skeletons.fold.problem import Cut, Problem, Stage
from ruda.kernels._skeletons.fold.reducer import State
from ruda.kernels.dsl import (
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
from ruda.kernels.dsl._arguments import fixed, size

# How many loads of each input a thread has in flight: of vectors, and of single elements.
_VECTORS, _SINGLES = 4, 8
_LONGEST_CHAIN = 128
# A fold of at most this many steps is not worth another stage, and no part is cut shorter than a quarter of it.
_SHORT_CHAIN = 16
_GROUPS_PER_UNIT = 32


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
        """This team's place among all teams."""
        low = local_id() & ((1 << self.gap) - 1)
        return group_id() * (group_size() >> self.bits) + (local_id() >> (self.gap + self.bits) << self.gap) + low

    def bounds(self, part: Value, is_active: Value) -> tuple[Value, Value]:
        return part * self.share, where(is_active, minimum((part + 1) * self.share, self.terms), 0)


@device
def _merge_team(problem: Problem, teams: _Teams, state: State) -> State:
    """The first member gets the state of all. Each of the others writes once, so one barrier a level is enough."""
    lanes, member = state[0].lanes, teams.member
    shared = [local_array(dtype, group_size() * lanes) for dtype in problem.reducer.types]
    for level in range(teams.bits):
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
def _walk(
    problem: Problem, state: State, kept: Sequence[Index], first: Value, stop: Value, apart: Value, along: bool,
    lanes: int, aligned: bool,
) -> State:  # fmt: skip
    """Extend `state` by the terms from `first` to `stop` that are `apart`. Each has `lanes` elements."""
    count = _VECTORS if lanes > 1 else _SINGLES
    for start in range(first, stop, count * apart):
        valid = [start + i * apart < stop for i in unrolled(count)]
        places = [problem.reduced.coordinates(where(valid[i], start + i * apart, start)) for i in unrolled(count)]
        loaded = [problem.read(kept, place, along, lanes, aligned) for place in places]
        if problem.beside is not None:
            out = problem.beside
            for is_valid, place, elements in zip(valid, places, loaded, strict=True):
                if is_valid:
                    value = problem.reducer.beside(*elements)
                    out.stream.store(out.offset(kept, place), value, out.step(along), lanes, aligned)
        terms = [problem.enter(elements, lanes) for elements in loaded]
        if along:
            terms = [problem.merge([tuple(member[i] for member in term) for i in unrolled(lanes)]) for term in terms]
        state = problem.extend(state, [terms[0], *map(problem.masked, valid[1:], terms[1:])])
    return state


@kernel(distinct_buffers=True)
def fold_along_gpu(problem: Problem, teams: _Teams, results: Divisor, parts: Value, aligned: Value, lanes: int) -> None:
    """A team's members are neighbours along the reduced axes."""
    part, result = results.divmod(teams.number)
    kept, (first, stop) = problem.kept.coordinates(result), teams.bounds(part, part < parts)
    state, whole = problem.identity(1), first
    if lanes > 1 and aligned:
        whole = stop - (stop & (lanes - 1))
        state = _walk(problem, state, kept, first + teams.member * lanes, whole, teams.size * lanes, True, lanes, True)
    state = _walk(problem, state, kept, whole + teams.member, stop, teams.size, True, 1, False)
    state = _merge_team(problem, teams, state)
    if teams.member == 0 and part < parts:
        problem.write(kept, part, state)


@kernel(distinct_buffers=True)
def fold_across_gpu(problem: Problem, teams: _Teams, packs: Divisor, parts: Value, aligned: Value, lanes: int) -> None:
    """Neighbouring threads have neighbouring results, `lanes` each, and belong to different teams."""
    part, pack = packs.divmod(teams.number)
    kept, (first, stop) = problem.kept.coordinates(pack * lanes), teams.bounds(part, part < parts)
    state = problem.identity(lanes)
    if lanes > 1 and aligned:
        state = _walk(problem, state, kept, first + teams.member, stop, teams.size, False, lanes, True)
    else:
        state = _walk(problem, state, kept, first + teams.member, stop, teams.size, False, lanes, False)
    state = _merge_team(problem, teams, state)
    if teams.member == 0 and part < parts:
        problem.write(kept, part, state)


def _lanes(runtime: Runtime, stage: Stage, along: bool, group: int) -> int:
    """The elements of one access, if the strides allow vectors."""
    lanes = max(axes.GPU_ACCESS_BYTES // max(x.dtype.itemsize for x in stage.arrays), 1)
    if not along:
        state_bytes = sum(dtype.itemsize for dtype in stage.reducer.types)
        lanes = min(lanes, power_of_two_below(min(64, runtime.limits.local_bytes // (2 * group)) // state_bytes))
    axis = len(stage.kept) - 1 + along * len(stage.reduced)
    whole = stage.layouts[0].shape[axis] % lanes == 0 or (along and len(stage.reduced) == 1)
    return lanes if whole and all(axes.is_aligned(x._replace(offset=0), axis, lanes) for x in stage.arrays) else 1


def cut(runtime: Runtime, stage: Stage) -> Cut:
    group = axes.gpu_group(runtime)
    along = stage.kept[-1] == 1 or (stage.reduced[-1] > 1 and stage.distance(True) <= stage.distance(False))
    lanes = _lanes(runtime, stage, along, group)
    step = (_VECTORS if lanes > 1 else _SINGLES) * (lanes if along else 1)
    packs, steps = stage.results if along else stage.results // lanes, ceil_div(stage.terms, step)
    threads = _GROUPS_PER_UNIT * runtime.limits.compute_units * group
    # As few members as fill the device and still read whole sectors, since merging them takes barriers.
    wanted = max(min(ceil_div(threads, max(packs, 1)), steps), min(ceil_div(stage.terms, lanes), 8) if along else 1)
    wanted = max(wanted, ceil_div(steps, _SHORT_CHAIN))
    beside_each_other = (
        1 if along else min(power_of_two_below(2 * packs - 1), 32 if packs * steps > threads // 4 else 8)
    )
    team = min(power_of_two_below(2 * wanted - 1), max(group // beside_each_other, 1)) if stage.reducer.commutes else 1
    chain = ceil_div(steps, team)
    if chain > _SHORT_CHAIN:
        longest = _SHORT_CHAIN // 4 if along and not stage.reducer.commutes else _LONGEST_CHAIN
        chain = min(max(packs * steps // threads, _SHORT_CHAIN // 4), longest)
    parts = max(ceil_div(steps, team * max(chain, 1)), 1)
    share = max(round_up(ceil_div(stage.terms, parts), team * step), 1)
    parts = max(ceil_div(stage.terms, share), 1)
    axis = len(stage.kept) - 1 + along * len(stage.reduced)
    aligned = fixed(all(x.offset % lanes == 0 or x.strides[axis] == 0 for x in stage.arrays), bool_)
    teams = _Teams.of(team, 1 if along else group // team, stage.terms, share)
    grid = ceil_div(packs * parts, group // team)
    named = {"results" if along else "packs": Divisor.of(packs), "parts": size(parts), "aligned": aligned}
    chosen = fold_along_gpu if along else fold_across_gpu
    return Cut(parts, along, lambda problem: chosen._bind(
        runtime, grid, group, stage.work, problem=problem, teams=teams, lanes=lanes, **named
    ))  # fmt: skip
