"""Lets a tuner choose among the ways to plan an operator."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda.core import Metadata
from ruda.core._dtypes import float32
from ruda.core._metadata import extent, memory_order
from ruda.dnn._gemm.method import Method
from ruda.dnn._operands import Plan
from ruda.kernels import Runtime, Tensor, asarray, empty
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels._skeletons.steps import Step
from ruda.kernels.tune import LocalTuner, Tunable, TunableSet

# The first way is the one to take when nothing is tuned.
Ways: TypeAlias = Mapping[str, Callable[[], Step]]

_NOISE = 2**16 + 1
TF32_TOLERANCE = 2e-3


def rounded(size: int) -> int:
    """Up to a power of two, or one and a half times one. Sizes this close have the same winner."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit


def layout_class(layout: Metadata | None) -> Hashable:
    """What decides the cost of reading an array: its type, the order of its axes, and its alignment."""
    if layout is None:
        return None
    strides = [stride for n, stride in zip(layout.shape, layout.strides, strict=True) if n > 1]
    aligned = all(start % 4 == 0 for start in (layout.offset, *strides) if start != 1)
    return layout.dtype, memory_order(layout), 1 in strides, aligned


def noise(runtime: Runtime, layout: Metadata, seed: int) -> Tensor:
    """Random values, small enough that no sum of their products overflows a half."""
    low, high = extent(layout)
    # This keeps the alignment that the plan was made for.
    room = -(min(low, 0) // ALIGNMENT_CLASSES) * ALIGNMENT_CLASSES
    values = np.random.default_rng(seed).normal(0, 0.25, min(room + high, _NOISE))
    memory = empty((-(-(room + high) // max(values.size, 1)), values.size), layout.dtype, runtime=runtime)
    memory[...] = asarray(values, layout.dtype, runtime=runtime)
    return memory._view(layout._replace(offset=room + layout.offset))


class _Choice:
    def __init__(
        self, runtime: Runtime, key: Hashable, operands: Sequence[Metadata | None], out: Metadata, ways: Ways
    ) -> None:
        self.key, self._runtime, self._operands, self._ways = key, runtime, operands, ways
        self.plan = functools.cache(lambda name: Plan(runtime, out, ways[name]()))

    def inputs(self) -> tuple[Any, ...]:
        return self, *(layout and noise(self._runtime, layout, at) for at, layout in enumerate(self._operands))

    def candidates(self) -> list[Tunable]:
        return [Tunable(name, functools.partial(_run, name)) for name in self._ways]


def _run(name: str, choice: _Choice, *operands: Tensor | None) -> Tensor:
    return choice.plan(name)(*operands)


_CHOICES = TunableSet(lambda choice: choice.key, _Choice.inputs, _Choice.candidates)
_NARROWED_CHOICES = dataclasses.replace(_CHOICES, tolerance=TF32_TOLERANCE)


def choose(
    tuner: LocalTuner, runtime: Runtime, key: Hashable, operands: Sequence[Metadata | None], out: Metadata, ways: Ways,
    method: Method,
) -> tuple[str, Plan]:  # fmt: skip
    """The winner for `key`, else the first way. "autotune" tunes, whatever `RUDA_AUTOTUNE` says."""
    choice = _Choice(runtime, key, operands, out, ways)
    tunables = _NARROWED_CHOICES if method.precision == "tf32" and out.dtype == float32 else _CHOICES
    name = tuner.select(runtime, tunables, choice, tune=method.strategy == "autotune" or None).name
    return name, choice.plan(name)
