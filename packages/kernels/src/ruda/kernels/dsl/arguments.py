"""The run-time arguments of a kernel in a plan, described on the host.

They are `Value`s and `Pointer`s, so one struct describes an operand on both sides of a launch. On the
host they only hold what is known about them; tracing replaces each with a parameter.
"""

from typing import Any, NamedTuple

from ruda.core.dtypes import DType, float32, int64
from ruda.kernels._ir import Node, Type
from ruda.kernels.dsl._memory import Pointer
from ruda.kernels.dsl._values import Value
from ruda.kernels.plan import Ref, Scalar


class _Given(NamedTuple):
    """An index takes the type of the launch's indices."""

    scalar: Scalar
    is_index: bool = False


def pointer(ref: Ref) -> Pointer:
    """The first element of a view."""
    assert isinstance(ref, Ref)
    return Pointer(Node("argument", Type(ref.dtype, 1, "global"), attr=ref))


def scalar(number: Scalar) -> Value:
    """A real number that each call may give anew."""
    return Value(Node("argument", Type(number.dtype), attr=_Given(number)))


def fixed(number: Any, dtype: DType) -> Value:
    """A number that is the same at every call, and yet causes no compile."""
    return scalar(Scalar.of(number, dtype))


def weak(number: Scalar) -> Value:
    """A Python float: float64 in a kernel that has any, else float32."""
    return Value(Node("argument", Type(float32, weak=True), attr=_Given(number)))


def index(number: int) -> Value:
    """An index-typed argument: 32-bit when everything in the launch fits, else 64-bit."""
    return Value(Node("argument", Type(int64), attr=_Given(Scalar.of(number, int64), True)))


def any_index(number: Scalar, like: int) -> Value:
    """An `index` that each call may give anew. It must fit the type that `like` would get."""
    return Value(Node("argument", Type(int64), attr=_Given(number._replace(value=like), True)))


def size(number: int) -> Value:
    """An `index` that is never negative."""
    assert number >= 0
    return Value(Node("argument", Type(int64), attr=_Given(Scalar.of(number, int64), True), nonnegative=True))


def reach(number: int) -> Value:
    """A bound on a kernel's intermediate indices. It is not read, but widens them if they need it."""
    return size(min(number, 2**62))


def on_host(argument: Value | int) -> int:
    """The number behind `size` or `index`."""
    return argument if isinstance(argument, int) else int(argument._node.attr.scalar.value)


def ref_of(argument: Pointer) -> Ref:
    """The view behind `pointer`."""
    ref: Ref = argument._node.attr
    return ref
