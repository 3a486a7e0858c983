"""Scans and reductions across the items of a work-group, or of teams of neighbouring items in it."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeAlias

from ruda.kernels.dsl._functions import constant, where
from ruda.kernels.dsl._group import barrier, by_shuffles, group_size, local_id, shuffle_xor
from ruda.kernels.dsl._memory import local_array
from ruda.kernels.dsl._rewrite import device
from ruda.kernels.dsl._values import Value

# One value, or several that are combined together, such as the parts of a complex number.
Element: TypeAlias = tuple[Value, ...]
Join: TypeAlias = Callable[[Element, Element], Element]
Scanned: TypeAlias = list[tuple[Element, Element]]

# A larger team that has no shuffles goes through local memory in two rounds.
_MOST_IN_ONE_ROUND = 16


def either(condition: Value | bool, a: Element, b: Element) -> Element:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


def team_scan(elements: Sequence[Element], op: Join, identity: Element, team: int) -> Scanned:
    """For each element, what the team's earlier items hold together, and what the whole team does.

    A team is a power of two of items. `op` need not commute. Every item of the group must get here.
    """
    alone = [(identity, element) for element in elements]
    if team == 1:
        return alone

    def shuffled(width: int) -> list[Value]:
        found = _through_shuffles(elements, op, identity, width)
        if width < team:
            found = _through_local_memory(found, op, identity, width, team)
            # In a loop, the next scan reuses that memory.
            barrier()
        return _flat(found)

    def plain() -> list[Value]:
        part = team if team <= _MOST_IN_ONE_ROUND else 1 << team.bit_length() // 2
        found = _through_local_memory(alone, op, identity, 1, part)
        if part < team:
            # Each round's barrier also keeps the next scan from the other round's memory.
            return _flat(_through_local_memory(found, op, identity, part, team))
        barrier()
        return _flat(found)

    parts = iter(by_shuffles(team, [*identity] * 2 * len(elements), shuffled, plain))
    return [(tuple(islice(parts, len(identity))), tuple(islice(parts, len(identity)))) for _ in elements]


def shuffled_total(value: Value, op: Callable[[Value, Value], Value], width: int) -> Value:
    """Inside `by_shuffles`: `value` combined over `width` neighbours, all of which get the same bits."""
    return _through_shuffles([(value,)], lambda a, b: (op(a[0], b[0]),), (value,), width)[0][1][0]


def _flat(found: Scanned) -> list[Value]:
    return [part for before, total in found for part in (*before, *total)]


def _through_shuffles(elements: Sequence[Element], op: Join, identity: Element, team: int) -> Scanned:
    found = [(identity, element) for element in elements]
    for level in range(team.bit_length() - 1):
        is_later = (local_id() & (1 << level)) != 0
        for position, (before, total) in enumerate(found):
            other = tuple(shuffle_xor(x, 1 << level) for x in total)
            found[position] = (
                either(is_later, op(other, before), before),
                op(either(is_later, other, total), either(is_later, total, other)),
            )
    return found


@device
def _through_local_memory(found: Scanned, op: Join, identity: Element, part: int, team: int) -> Scanned:
    """Extend the scans of each `part` of a team to all of it."""
    own, parts = local_id() // part, team // part
    shared = [[local_array(x.dtype, group_size() // part) for x in total] for _, total in found]
    if part == 1 or local_id() % part == 0:
        for arrays, (_, total) in zip(shared, found, strict=True):
            for memory, x in zip(arrays, total, strict=True):
                memory[own] = x
    barrier()
    befores = totals = [identity] * len(found)
    for other in range(own - own % parts, own - own % parts + parts):
        befores = [either(other == own, total, before) for before, total in zip(befores, totals, strict=True)]
        totals = [op(total, tuple(m[other] for m in arrays)) for total, arrays in zip(totals, shared, strict=True)]
    if part > 1:
        befores = [op(before, within) for before, (within, _) in zip(befores, found, strict=True)]
    return list(zip(befores, totals, strict=True))


def group_prefix_sum(count: Value) -> tuple[Value, Value]:
    """The sum of `count` over the earlier items of the group, and over all of them. Every item must get here."""
    zero = constant(0, count.dtype)
    (((before,), (total,)),) = team_scan([(count,)], lambda a, b: (a[0] + b[0],), (zero,), group_size())
    return before, total
