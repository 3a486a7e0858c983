"""What tracing a kernel produces, and what the renderers print: a tree of typed operations."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ruda.core.dtypes import DType, bool_, int32

Space = Literal["global", "local"]
Triple = tuple[int, int, int]
# What a block of a portable node asks of its target: to be CUDA, or to shuffle among so many neighbouring items.
Need = Literal["cuda"] | int


class Type(NamedTuple):
    """A scalar, a vector or, with a `space`, a pointer to elements of `dtype`.

    A `weak` float was made only of Python's floats and of integers, and takes the type of a float that it meets.
    """

    dtype: DType
    lanes: int = 1
    space: Space | None = None
    weak: bool = False

    def __str__(self) -> str:
        if self.space:
            return f"pointer to {self.space} {self.dtype}"
        return f"{self.dtype}" if self.lanes == 1 else f"{self.dtype} x {self.lanes}"


INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
COMPARISONS = frozenset(("lt", "le", "gt", "ge", "eq", "ne"))
WRITES = frozenset(("store", "stream", "atomic"))
ACCESSES = WRITES | {"load"}
EFFECTS = frozenset(
    (
        "variable",
        "assign",
        "store",
        "stream",
        "atomic",
        "prefetch",
        "spill",
        "residents",
        "barrier",
        "if",
        "for",
        "forever",
        "scope",
        "portable",
        "jump",
        "instruction",
    )
)


class Address:
    """The operand of an instruction that names memory. For a tensor map, its coordinates follow."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts


class Instruction(NamedTuple):
    """One of PTX. The rest are places in the node's arguments, whose variables it may write."""

    name: str
    operands: list[Any]
    only_written: frozenset[int]
    immediates: frozenset[int]


@dataclass(eq=False, slots=True)
class Node:
    """One operation. The operands of an elementwise one have equal lane counts.

    Values, as `op(args; attr)`:
        constant(; number)  parameter(; call slot)  local(; length)  counter  id(; (kind, axis))
        INFIX(a, b), with C's `div` and `rem`   neg(a)  not(a)  select(condition, a, b)  call(*a; name)
        cast(a)  bitcast(a)  splat(a)  lane(a; i)  vector(*scalars)  shuffle(a, b; lanes)  permute(a, b, lanes)
        scale(a, n, product): the given product of a and 2 ** n, for which a target may have one instruction
        first_true(found, *masks): the given number of their first true lane, likewise
        offset(pointer, i)  load(pointer, i; aligned)  read(variable)  warp_xor(a; mask)
        recast(pointer)  from_half(bits)  pairs(a), which joins each two uint16 lanes  dot_pairs(total, a, b)
        subscript(*indices; is_bare), the `i` of an access, which is replaced before the kernel is printed
    Values that only CUDA has:
        shared_address(pointer)  tensor_map(; place)  to_bfloat16(a)
    Effects:
        variable([initial])  assign(variable, a)  store(pointer, i, a; aligned)  prefetch(pointer, i)  spill()
        stream(pointer, i, a, wanted)  barrier([is_local]; location)
        jump(; ("break" | "continue" | "return" | "leave", target))
        atomic(pointer, i, a; "add" | "min" | "max"), which is also a value: the element as it was
        residents(; count), a hint
        instruction(*operands; Instruction), which only CUDA has
    Effects with blocks:
        if(condition): then, else      for(start, stop, step; (counter, descending or None, unroll or None)): body
        forever: body                  scope: body, which a "leave" jump ends
        portable(; a Need for each block): alternatives, of which the last needs nothing
    """

    op: str
    type: Type = Type(bool_)  # noqa: RUF009 (a named tuple is immutable)
    args: tuple[Node, ...] = ()
    attr: Any = None
    blocks: tuple[Block, ...] = ()
    name: str | None = None
    home: Block | None = None
    nonnegative: bool = False


@dataclass(eq=False, slots=True)
class Block:
    nodes: list[Node] = field(default_factory=list)
    open: bool = False


def walk(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from walk(inner)


def origins(body: Block) -> Callable[[Iterable[Node]], set[Node]]:
    """A function that gives the parameters and local arrays into which some pointers of `body` may point."""
    assigned = defaultdict(list)
    for node in walk(body):
        if node.op == "assign":
            assigned[node.args[0]].append(node.args[1])

    def find(pointers: Iterable[Node]) -> set[Node]:
        pending, seen = list(pointers), set()
        while pending:
            if (node := pending.pop()) not in seen and node.type.space:
                seen.add(node)
                pending += [*node.args, *assigned[node]]
        return {node for node in seen if node.op in ("parameter", "local")}

    return find


@dataclass(eq=False)
class Function:
    """A traced kernel.

    It is called with one buffer for each of `pointers`, then one struct by value: an int64 offset for
    each pointer, then `scalars`. With a `split_axis`, a launch has only a range of the grid along that axis, and the
    last two scalars are the first work-group of that range and the size of the whole grid.
    """

    name: str
    group: Triple
    pointers: list[Node]
    scalars: list[Node]
    locals: list[Node]
    body: Block
    distinct_buffers: bool
    flush_denormals: bool
    split_axis: int | None = None

    @functools.cached_property
    def for_ranges(self) -> tuple[Function, ...]:
        """This kernel with each `split_axis`."""
        scalars = [*self.scalars, Node("parameter", Type(int32)), Node("parameter", Type(int32))]
        return tuple(replace(self, scalars=scalars, split_axis=axis) for axis in range(3))

    @functools.cached_property
    def shuffles(self) -> bool:
        """Whether items exchange values through shuffles, on a target that has them."""
        return any(node.op == "warp_xor" for node in walk(self.body))

    @functools.cached_property
    def written(self) -> tuple[int, ...]:
        """The positions in `pointers` of those that the kernel stores through."""
        found = origins(self.body)(node.args[0] for node in walk(self.body) if node.op in WRITES)
        return tuple(position for position, pointer in enumerate(self.pointers) if pointer in found)
