"""Scans across the items of a work-group, or of teams of neighbouring items in it."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeAlias

from ruda.kernels._ir import Block, Node
from ruda.kernels.dsl._control import unrolled
from ruda.kernels.dsl._functions import constant, where
from ruda.kernels.dsl._group import WARP, barrier, group_size, local_id, shuffle_xor
from ruda.kernels.dsl._memory import local_array
from ruda.kernels.dsl._rewrite import device
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Value

# One value, or several that are combined together, such as the parts of a complex number.
Element: TypeAlias = tuple[Value, ...]
Join: TypeAlias = Callable[[Element, Element], Element]
Scanned: TypeAlias = list[tuple[Element, Element]]


def either(condition: Value | bool, a: Element, b: Element) -> Element:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


def team_scan(elements: Sequence[Element], op: Join, identity: Element, team: int) -> Scanned:
    """For each element, what the team's earlier items hold together, and what the whole team does.

    A team is a power of two of items, at most a warp. `op` need not commute. Every item of the group must get here.
    """
    trace = current()
    if team == 1:
        return [(identity, element) for element in elements]
    if group_size() % WARP:
        return _through_local_memory(elements, op, identity, team)
    results = [[[trace.emit("variable", part._node.type) for part in identity] for _ in range(2)] for _ in elements]
    blocks = Block(), Block()
    for block, method in zip(blocks, (_through_shuffles, _through_local_memory), strict=True):
        with trace.inside(block):
            for variables, found in zip(results, method(elements, op, identity, team), strict=True):
                for variable, part in zip(chain(*variables), chain(*found), strict=True):
                    trace.effect("assign", variable, part._node)
    trace.effect("portable", blocks=blocks)

    def read(variables: list[Node]) -> Element:
        return tuple(Value(trace.emit("read", variable.type, variable)) for variable in variables)

    return [(read(before), read(total)) for before, total in results]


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
def _through_local_memory(elements: Sequence[Element], op: Join, identity: Element, team: int) -> Scanned:
    item = local_id()
    shared = [[local_array(part.dtype, group_size()) for part in element] for element in elements]
    for arrays, element in zip(shared, elements, strict=True):
        for memory, part in zip(arrays, element, strict=True):
            memory[item] = part
    barrier()
    befores = totals = [identity] * len(elements)
    for other in range(item - item % team, item - item % team + team):
        befores = [either(other == item, total, before) for before, total in zip(befores, totals, strict=True)]
        totals = [op(total, tuple(m[other] for m in arrays)) for total, arrays in zip(totals, shared, strict=True)]
    # In a loop, the next scan reuses this memory.
    barrier()
    return list(zip(befores, totals, strict=True))


@device
def group_prefix_sum(count: Value) -> tuple[Value, Value]:
    """The sum of `count` over the earlier items of the group, and over all of them. Every item must get here."""
    team, zero = min(group_size(), WARP), constant(0, count.dtype)
    (((before,), (total,)),) = team_scan([(count,)], lambda a, b: tuple(map(operator.add, a, b)), (zero,), team)
    if group_size() == team:
        return before, total
    totals, own = local_array(count.dtype, group_size() // team), local_id() // team
    if local_id() % team == 0:
        totals[own] = total
    barrier()
    total = zero
    for other in unrolled(group_size() // team):
        before += where(other < own, totals[other], 0)
        total += totals[other]
    barrier()
    return before, total
