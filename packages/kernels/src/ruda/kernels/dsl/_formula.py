"""Formulas: functions of device values that branch only through `where`, traced without their source."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ruda.core import KernelError
from ruda.core._dtypes import DType, int32
from ruda.kernels._ir import EFFECTS, Node, Type
from ruda.kernels.dsl._trace import tracing
from ruda.kernels.dsl._values import Value, as_value


class Formula:
    """A user's function, identified by what it computes now.

    Two lambdas with the same body share their kernels, and one whose captured state has changed does not.
    """

    def __init__(self, function: Callable[..., Any], dtypes: Sequence[DType]) -> None:
        self._function = function
        with tracing((1, 1, 1), int32) as trace:
            inputs = [Node("parameter", Type(dtype)) for dtype in dtypes]
            result = as_value(function(*map(Value, inputs))).node
            if result.type.lanes != 1 or any(node.op in EFFECTS for node in trace.block.nodes):
                raise KernelError("a formula gives one scalar, and branches only through where()")
            numbers = {node: place for place, node in enumerate(inputs + trace.block.nodes)}

        def refer(node: Node) -> Hashable:
            return numbers.get(node, (node.type, repr(node.attr)))

        steps = tuple((node.op, node.type, repr(node.attr), *map(refer, node.args)) for node in numbers)
        self.steps = len(trace.block.nodes)
        self._fingerprint = steps, refer(result)

    def __call__(self, *values: Value) -> Value:
        return as_value(self._function(*values))

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and other._fingerprint == self._fingerprint
