"""Choosing among candidate plans: by a heuristic, by a stored winner, or by timing them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ruda.core import Metadata
from ruda.core.metadata import extent, memory_order
from ruda.kernels._ir import Function
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._tensor.creation import asarray, empty
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.plan import Builder, Executor, Ref
from ruda.kernels.tune._tunables import Planned, TunableSet
from ruda.kernels.tune._tuner import LocalTuner

# Adds the launches of one way to do some work.
Emit: TypeAlias = Callable[[Builder], object]

_NOISE = 2**16 + 1


@dataclass(frozen=True)
class Choice:
    """Ways to compute `outputs` from `inputs`, by name. The first is the plain one, which the others must agree with.

    `tolerance` replaces the dtype's bound on their relative error in the 2-norm.

    Each candidate adds its launches to the builder that it is given. `inputs` and `outputs` are all the `Ref`s that
    they share with the rest of the plan. Trials fill those with small random numbers, and give every `Scalar` as 1.
    """

    candidates: Mapping[str, Emit]
    inputs: Sequence[Ref | None]
    outputs: Sequence[Ref]
    tolerance: float | None = None


def size_class(size: int) -> int:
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


def _noise(runtime: Runtime, layout: Metadata, seed: int) -> Tensor:
    """Random values, small enough that no sum of their products overflows a half."""
    low, high = extent(layout)
    # This keeps the alignment that the plan was made for.
    room = -(min(low, 0) // ALIGNMENT_CLASSES) * ALIGNMENT_CLASSES
    values = np.random.default_rng(seed).normal(0, 0.25, min(room + high, _NOISE))
    memory = empty((-(-(room + high) // max(values.size, 1)), values.size), layout.dtype, runtime=runtime)
    memory[...] = asarray(values, layout.dtype, runtime=runtime)
    return memory._view(layout._replace(offset=room + layout.offset))


class Rehearsal:
    """Runs the candidates of a choice apart from the plan that they are for, on random arrays."""

    def __init__(self, plan: Builder, choice: Choice) -> None:
        self.runtime, self._plan, self.choice = plan.runtime, plan, choice
        self._arrays = list(dict.fromkeys(ref.array for ref in (*choice.inputs, *choice.outputs) if ref is not None))
        self._builders: dict[str, Builder] = {}
        self._executors: dict[str, Executor] = {}

    def planned(self, name: str) -> Builder:
        """The launches of a candidate."""
        if name not in self._builders:
            builder = self._plan.fork()
            self.choice.candidates[name](builder)
            self._builders[name] = builder
        return self._builders[name]

    def kernels(self, name: str) -> list[Function]:
        return [call.kernel for call in self.planned(name).calls]

    def tensors(self) -> tuple[Tensor, ...]:
        """One for each array, the outputs' too. They have the same values each time."""
        return tuple(_noise(self.runtime, array.layout, seed) for seed, array in enumerate(self._arrays))

    def run(self, name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs of a candidate. Every scalar that a call would give is 1."""
        if name not in self._executors:
            self._executors[name] = Executor(self.planned(name).finish(map(Ref.of, self._arrays), self.choice.outputs))
        executor, starts = self._executors[name], [x._offset - x._layout.offset for x in tensors]
        executor.run([x._storage for x in tensors], starts, executor.convert(_Ones()))
        return tuple(tensors[at.slot]._view(at.view._replace(offset=at.offset(starts))) for at in executor.results)


class _Ones(list[Any]):
    def __getitem__(self, _: Any) -> Any:
        return 1


def _run(name: str, _: Hashable, rehearsal: Rehearsal, *tensors: Tensor) -> tuple[Tensor, ...]:
    return rehearsal.run(name, tensors)


@functools.cache
def _tunables(tolerance: float | None) -> TunableSet:
    return TunableSet(
        key=lambda key, _: key,
        inputs=lambda key, rehearsal: (key, rehearsal, *rehearsal.tensors()),
        candidates=lambda _, rehearsal: [
            Planned(name, functools.partial(_run, name), kernels=functools.partial(rehearsal.kernels, name))
            for name in rehearsal.choice.candidates
        ],
        tolerance=tolerance,
    )


def select(plan: Builder, tuner: LocalTuner, key: Hashable, choice: Choice, *, tune: bool | None = None) -> str:
    """Add the winner for `key` to `plan`, or else the plain candidate, and give its name.

    `key` and `tune` are as for `LocalTuner.select`.

    The choice is part of the plan, so a warm call pays nothing for it.
    """
    if plan.is_dry:
        plan.skip()
        return next(iter(choice.candidates))
    rehearsal = Rehearsal(plan, choice)
    name = tuner.select(plan.runtime, _tunables(choice.tolerance), key, rehearsal, tune=tune).name
    plan.extend(rehearsal.planned(name))
    return name
