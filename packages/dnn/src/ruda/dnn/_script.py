"""A list of launches on parts of a call's arrays and of its scratch memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import compute_type
from ruda.core._metadata import split_axis
from ruda.kernels import Runtime
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels._skeletons.axes import ceil_div
from ruda.kernels._skeletons.map import Scalar, plan_map, unchanged
from ruda.kernels._skeletons.steps import Step, in_order, picking, shifted, with_scratch


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]


def boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Cut a row-major array into nearly equal, unbroken parts of at most `most` elements, the largest first."""
    sides: list[int] = []
    left = max(most, 1)
    for length in reversed(shape):
        sides.insert(0, ceil_div(length, ceil_div(length, left)))
        left = max(left // length, 1)
    for start in itertools.product(*map(range, [0] * len(shape), shape, sides)):
        yield Box(start, tuple(min(side, n - at) for side, n, at in zip(sides, shape, start, strict=True)))


class Part(NamedTuple):
    """The elements at `layout` of the array at `place`, counted from `shift` after its first."""

    place: int
    layout: Metadata
    shift: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.layout.dtype.itemsize

    def cut(self, axes: Sequence[int], box: Box) -> Part:
        shape, moved = list(self.shape), 0
        for axis, start, length in zip(axes, *box, strict=True):
            shape[axis] = length
            moved += start * self.layout.strides[axis]
        layout = self.layout._replace(shape=tuple(shape), offset=(self.layout.offset + moved) % ALIGNMENT_CLASSES)
        return Part(self.place, layout, self.shift + moved)

    def front(self, axes: Sequence[int], shape: Sequence[int]) -> Part:
        return self.cut(axes, Box((0,) * len(axes), tuple(shape)))

    def grouped(self, axis: int, groups: int) -> Part:
        """With `axis` split in two: the groups, and the members of each."""
        return self._replace(layout=split_axis(self.layout, axis, groups, self.shape[axis] // groups))


def _plan_copy(runtime: Runtime, target: Metadata, source: Metadata) -> Step:
    return plan_map(runtime, unchanged, target, [source])


def plan_clear(runtime: Runtime, target: Metadata) -> Step:
    return functools.partial(
        plan_map(runtime, unchanged, target, [Scalar(compute_type(target.dtype))]), scalars=(0, 0.0)
    )


class Script:
    """A call gives `arrays` arrays. Scratch memory lives while the launches are queued."""

    def __init__(self, runtime: Runtime, arrays: int) -> None:
        self.runtime, self._arrays = runtime, arrays
        self._scratch: list[Metadata] = []
        self._steps: list[Step] = []
        self._plans: dict[Hashable, Any] = {}

    def scratch(self, layout: Metadata) -> Part:
        self._scratch.append(layout)
        return Part(self._arrays + len(self._scratch) - 1, layout)

    def add(
        self, planner: Callable[..., Any], *parts: Part | None, scalars: Sequence[int] = (), **options: Hashable
    ) -> None:
        """Add `planner(runtime, *layouts, **options)`, a step that takes the parts in this order."""
        layouts = [part and part.layout for part in parts]
        key = planner, *layouts, *options.items()
        if key not in self._plans:
            self._plans[key] = planner(self.runtime, *layouts, **options)
        step = functools.partial(self._plans[key], scalars=scalars) if scalars else self._plans[key]
        shifts = {at: part.shift for at, part in enumerate(parts) if part}
        self._steps.append(picking(shifted(step, shifts), *(part.place if part else 0 for part in parts)))

    def copy(self, target: Part, source: Part) -> None:
        self.add(_plan_copy, target, source)

    def clear(self, target: Part) -> None:
        self.add(plan_clear, target)

    def step(self) -> Step:
        return with_scratch(self.runtime, in_order(*self._steps), *self._scratch)
