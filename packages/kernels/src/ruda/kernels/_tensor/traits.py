"""What an operator tells a graph about itself, beyond its parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.plan import Ref, Scalar

# Those of one call, by name, as the operator's body would get them. Any that the caller left out are missing.
Arguments: TypeAlias = Mapping[str, Any]


class Padded(NamedTuple):
    """`x`, with `widths` more elements before and after along each axis, each of which is one of `values`."""

    x: Ref
    widths: Sequence[tuple[int, int]]
    values: Sequence[Scalar]


@dataclass(frozen=True)
class Traits:
    """Each is a hint, and none may change the values that an operator gives, beyond rounding.

    Two more need no declaration: an operator whose body only adds maps is elementwise, and one with a parameter
    annotated `FusedMap | None` takes an epilogue.

    `orders` gives, for the operands that care, the order of axes in memory (slowest first) that is worth a copy.
    `options` gives those to set for results in a better order, which the rest of the graph will follow.

    `padded` says what the result is, for a call that only pads an operand with constants. `with_padding` is given the
    name of an operand and such widths. It gives the options with which the operator adds those zeros itself, if any.

    `first_alone` gives an operator, and its arguments, that computes the first of several results without the others.

    `joins` is for an operator with one result, and gives an axis for each of its weights. Calls that differ only in
    those can be one call, on the weights concatenated along those axes, whose result has theirs along its last axis.

    `repeats` gives an axis for each of some operands. If all of them have each slice along it so many times in a row,
    the operator gives the same for operands that have each slice once.
    """

    orders: Callable[[Runtime, Arguments], Mapping[str, Sequence[int]]] | None = None
    options: Callable[[Runtime, Arguments], Arguments] | None = None
    joins: Callable[[Runtime, Arguments], Mapping[str, int]] | None = None
    repeats: Callable[[Arguments], Mapping[str, int]] | None = None
    first_alone: Callable[[Arguments], tuple[Any, Arguments]] | None = None
    padded: Callable[[Arguments], Padded | None] | None = None
    with_padding: Callable[[Arguments, str, Sequence[tuple[int, int]]], Arguments | None] | None = None
