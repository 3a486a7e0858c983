"""Run-time arguments, described on the host.

They are `Value`s and `Pointer`s, so one struct describes an operand on both sides of a launch. On the
host they only hold what is known about them; tracing replaces each with a parameter.
"""

from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import DType, float32, int64
from ruda.kernels._ir import Node, Type
from ruda.kernels.dsl._memory import Pointer
from ruda.kernels.dsl._values import Value


class Fixed(NamedTuple):
    """A number that is the same at every launch of a plan."""

    number: Any
    is_index: bool


class Slot(NamedTuple):
    """The place of an array or a scalar among those that each launch supplies."""

    place: int
    layout: Metadata = Metadata((), ())


def size(number: int) -> Value:
    """An index-typed argument that is never negative."""
    assert number >= 0
    return Value(Node("argument", Type(int64), attr=Fixed(number, True), nonnegative=True))


def reach(number: int) -> Value:
    """A bound on a kernel's intermediate indices. It is not read, but widens them if they need it."""
    return size(min(number, 2**62))


def index(number: int) -> Value:
    """An index-typed argument: 32-bit when everything in the launch fits, else 64-bit."""
    return Value(Node("argument", Type(int64), attr=Fixed(number, True)))


def fixed(number: Any, dtype: DType) -> Value:
    return Value(Node("argument", Type(dtype), attr=Fixed(number, False)))


def weak(number: float) -> Value:
    """A Python float: float64 in a kernel that has any, else float32."""
    return Value(Node("argument", Type(float32, weak=True), attr=Fixed(number, False)))


def scalar(place: int, dtype: DType) -> Value:
    """The scalar that each launch gives at `place`."""
    return Value(Node("argument", Type(dtype), attr=Slot(place)))


def array(place: int, layout: Metadata) -> Pointer:
    """The first element of the array that each launch gives at `place`."""
    return Pointer(Node("argument", Type(layout.dtype, 1, "global"), attr=Slot(place, layout)))


def on_host(argument: Value | int) -> int:
    """The number behind `size` or `index`."""
    return argument if isinstance(argument, int) else int(argument._node.attr.number)


def layout_of(argument: Pointer) -> Metadata:
    """The layout behind `array`."""
    layout: Metadata = argument._node.attr.layout
    return layout
