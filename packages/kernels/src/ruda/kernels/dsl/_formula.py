"""Formulas: functions of device values that branch only through `where`, traced without their source."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ruda.core import KernelError
from ruda.core.dtypes import SINGLE, DType, int32
from ruda.kernels._ir import EFFECTS, Node, Type
from ruda.kernels.dsl._control import Call
from ruda.kernels.dsl._fingerprint import OpaqueError, fingerprint, outline
from ruda.kernels.dsl._trace import tracing
from ruda.kernels.dsl._values import Value
from ruda.kernels.dsl.complex import Number, as_number, from_members, member_types, members

# Not one item, which would spell out a CPU's own versions of the mathematical functions.
_ANY_GROUP = (32, 1, 1)


def _parameter(dtype: DType) -> Number:
    return from_members([Value(Node("parameter", Type(part))) for part in member_types(dtype)])


def _nodes(numbers: Sequence[Number]) -> list[list[Node]]:
    return [[part._node for part in members(number)] for number in numbers]


class Formula:
    """A user's function, identified by what it computes now.

    Two lambdas with the same body share their kernels, and one whose captured state has changed does not.
    `gives` are the dtypes of its results. With `several`, it may return a tuple, and is traced only for those dtypes.
    """

    def __init__(self, function: Callable[..., Any], dtypes: Sequence[DType], several: bool = False) -> None:
        self._function, self._dtypes = function, dtypes
        with tracing(_ANY_GROUP, int32, any(dtype in SINGLE for dtype in dtypes)) as trace:
            trace.calls.append(Call())
            inputs = [_parameter(dtype) for dtype in dtypes]
            returned = function(*inputs)
            self.is_tuple = several and isinstance(returned, tuple | list)
            results = [as_number(result) for result in (returned if self.is_tuple else [returned])]
            branches = not several and any(node.op in EFFECTS for node in trace.block.nodes)
            if branches or not results or any(result.lanes != 1 for result in results):
                raise KernelError("a formula gives one scalar, and branches only through where()")
        self.steps = len(trace.block.nodes)
        self.gives = tuple(result.dtype for result in results)
        self._ruda_fingerprint: Hashable = outline(_nodes(inputs), trace.block, _nodes(results), self.is_tuple)
        if several:
            # Its kernel may hold Python's floats in more precision than this trace has.
            with contextlib.suppress(OpaqueError):
                self._ruda_fingerprint = fingerprint(function)

    def __call__(self, *values: Any) -> Any:
        returned = self._function(*values)
        return tuple(map(as_number, returned)) if self.is_tuple else as_number(returned)

    def is_current(self) -> bool:
        """Whether the function of one result still computes what it did, which it may not if it captures a name."""
        return self == Formula(self._function, self._dtypes)

    def __hash__(self) -> int:
        return hash(self._ruda_fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and other._ruda_fingerprint == self._ruda_fingerprint
