"""The map skeleton: a formula applied at every position of arrays of one shape."""

from collections.abc import Callable, Sequence
from typing import Any

from ruda.core import Metadata
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.map import cpu, gpu
from ruda.kernels._skeletons.map.problem import Operands
from ruda.kernels._skeletons.streams import Position, Queue, Scalar, Source, with_complex_parts
from ruda.kernels.dsl import Value

__all__ = ["Position", "Scalar", "plan_map", "plan_maps", "unchanged"]


def unchanged(value: Value) -> Value:
    """The formula of a copy."""
    return value


def plan_maps(
    runtime: Runtime, formula: Callable[..., Any], outputs: Sequence[Metadata], inputs: Sequence[Source],
    in_place: bool = False,
) -> Queue:  # fmt: skip
    """`outputs = formula(*inputs)`. The launch takes `[*outputs, *inputs]` as both its arrays and its scalars.

    An element's inputs are all read before its outputs are written, so an output may be an input.
    `in_place` says that one is, and matters only for speed.
    """
    schedule = cpu if runtime.schedule == "cpu" else gpu
    launch: Queue = schedule.plan(runtime, Operands(formula, outputs, inputs, in_place))
    return with_complex_parts(launch, (*outputs, *inputs))


def plan_map(runtime: Runtime, formula: Callable[..., Any], output: Metadata, inputs: Sequence[Source]) -> Queue:
    """`plan_maps` with one output."""
    return plan_maps(runtime, formula, [output], inputs)
