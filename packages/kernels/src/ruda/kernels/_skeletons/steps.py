"""A step queues kernels on a list of arrays. Operators that take several kernels are made of these."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ruda.core import Metadata
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.interface import Runtime

Step: TypeAlias = Callable[[Sequence[Any]], None]


def in_order(*steps: Step) -> Step:
    def run(arrays: Sequence[Any]) -> None:
        for step in steps:
            step(arrays)

    return steps[0] if len(steps) == 1 else run


def with_scratch(runtime: Runtime, step: Step, *layouts: Metadata) -> Step:
    """`step` gets a new array of each layout after the others."""
    return lambda arrays: step((*arrays, *(DeviceArray._empty(runtime, layout) for layout in layouts)))


def picking(step: Step, *places: int) -> Step:
    """`step` gets the arrays at these places, in this order."""
    return lambda arrays: step([arrays[place] for place in places])


def shifted(step: Step, shifts: Mapping[int, int]) -> Step:
    """`step` gets some arrays from a later element on, for a plan that was made for a part of them."""
    moves = [(place, by) for place, by in shifts.items() if by]

    def run(arrays: Sequence[Any]) -> None:
        moved = list(arrays)
        for place, by in moves:
            moved[place] = moved[place]._view(moved[place]._layout._replace(offset=moved[place]._offset + by))
        step(moved)

    return run if moves else step
