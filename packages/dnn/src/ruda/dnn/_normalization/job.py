"""The arrays of one call of a norm, by name, and the launches on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import dense, expand, is_dense, select_axes
from ruda.dnn._normalization.norm import Norm
from ruda.dnn._script import Part, Script
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.skeletons.fold import Reducer, State, pairwise, plan_folds
from ruda.kernels.skeletons.map import plan_maps
from ruda.kernels.skeletons.rows import Row, plan_rows

Parts = Mapping[str, Part | None]
_SMALL_PLANES = range(16, 1024)


def layouts(parts: Parts) -> dict[str, Metadata | None]:
    return {name: part and part.layout for name, part in parts.items()}


@dataclass(frozen=True)
class _Sums(Reducer):
    terms: Callable[..., State]

    def enter(self, *elements: Any) -> State:
        return self.terms(*elements)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: tuple(p + q for p, q in zip(a, b, strict=True)))

    def finish(self, state: State) -> State:
        return state


@dataclass(frozen=True)
class _Elementwise:
    formula: Callable[..., Value]
    inputs: int

    def __call__(self, row: Row) -> None:
        row.rewrite(lambda at: {"out": self.formula(*(getattr(at, f"input_{i}") for i in range(self.inputs)))})


class Job:
    """Every part has all the axes of the norm, with a size of 1 on those along which it does not vary."""

    def __init__(self, runtime: Runtime, norm: Norm, arrays: Mapping[str, Metadata | None]) -> None:
        self.runtime, self.norm, self.script = runtime, norm, Script(runtime, len(arrays))
        self.parts = {name: x and Part(place, x) for place, (name, x) in enumerate(arrays.items())}
        self.dtype = compute_type(self["x"].layout.dtype)

    def __getitem__(self, name: str) -> Part:
        part = self.parts[name]
        assert part is not None
        return part

    def has(self, *names: str) -> bool:
        """Whether the call has any of these."""
        return any(self.parts.get(name) is not None for name in names)

    def pick(self, *names: str) -> dict[str, Part | None]:
        return {name: self.parts.get(name) for name in names}

    def number(self, value: float) -> Value:
        return fixed(value, self.dtype)

    def scratch(self, axes: Sequence[int]) -> Part:
        return self.script.scratch(self.norm.placed(dense(self.norm.sizes(axes), self.dtype), axes))

    def rows(
        self, program: Callable[[Row], None], parts: Parts, reduced: Sequence[int], *tallies: str, folds: int = 2
    ) -> None:
        def plan(runtime: Runtime, *_: Metadata) -> Any:
            return plan_rows(runtime, program, layouts(parts), reduced, tallies, folds)

        self.script.add(plan, *parts.values())

    def map(self, formula: Callable[..., Any], outputs: Sequence[Part], *inputs: Part) -> None:
        spread = [expand(x.layout, outputs[0].shape) for x in inputs]
        self.script.add(lambda runtime, *x: plan_maps(runtime, formula, x[: len(outputs)], spread), *outputs, *inputs)

    def apply(self, formula: Callable[..., Value], out: Part, *inputs: Part) -> None:
        """A map over the data. On a CPU, small planes go one at a time, with their coefficients in registers."""
        planes = range(3, out.layout.ndim)
        if self.runtime.schedule == "cpu" and is_dense(out.layout) and self.norm.count(planes) in _SMALL_PLANES:
            parts = {f"input_{place}": x for place, x in enumerate(inputs)}
            self.rows(_Elementwise(formula, len(inputs)), {"out": out, **parts}, planes, folds=0)
        else:
            self.map(formula, [out], *inputs)

    def fold(self, reducer: Reducer, outputs: Sequence[Part], reduced: Sequence[int], *inputs: Part) -> None:
        spread = [expand(x.layout, inputs[0].shape) for x in inputs]
        outs = [select_axes(out.layout, self.norm.other_than(reduced)) for out in outputs]
        self.script.add(lambda runtime, *_: plan_folds(runtime, reducer, spread, outs, reduced), *inputs, *outputs)

    def sums(
        self, terms: Callable[..., State], outputs: Sequence[Part | None], reduced: Sequence[int], *inputs: Part
    ) -> None:
        """There is a term for each output, and those of absent outputs are left out."""
        chosen = tuple(place for place, out in enumerate(outputs) if out is not None)
        if chosen:
            reducer = _Sums((self.dtype,) * len(chosen), (0,) * len(chosen), functools.partial(_some, terms, chosen))
            self.fold(reducer, [out for out in outputs if out is not None], reduced, *inputs)


def _some(terms: Callable[..., State], chosen: Sequence[int], *elements: Value) -> State:
    found = terms(*elements)
    return tuple(found[place] for place in chosen)
