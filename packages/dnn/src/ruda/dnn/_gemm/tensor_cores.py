"""Puts an operator on the tensor cores: copies of operands that they cannot read, and the choice of a kernel."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import float32
from ruda.core.metadata import dense, extent
from ruda.dnn._gemm.method import TF32_TOLERANCE
from ruda.kernels import Runtime
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import round_up
from ruda.kernels.skeletons.gemm import Product, tensor
from ruda.kernels.skeletons.gemm.tensor import Recipe, Strategy
from ruda.kernels.skeletons.map import emit_copy
from ruda.kernels.skeletons.slicing import SPARE_BYTES
from ruda.kernels.tune import Choice, Emit, is_trusted

Factors: TypeAlias = tuple[Ref, Ref]

# Less work than this is over in the time of a launch on any kernel.
LEAST_PRODUCTS = 2**22
# A copy's launch, and its speed for each multiprocessor.
_LAUNCH_SECONDS, _BYTES_PER_SECOND = 3e-6, 1.5e10
_SHAPES_TO_TUNE = 6


class GemmProblem(ABC):
    """An operator's work as matrix products of two `factors`, either of which may be copied first."""

    factors: Factors
    out: Ref

    @abstractmethod
    def order(self, side: int) -> Sequence[int]:
        """The order in memory for the axes of a factor's copy."""

    @abstractmethod
    def products(self, factors: Factors, strategy: Strategy) -> list[Product] | None:
        """The products on these factors, or None if their layouts will not do."""

    @abstractmethod
    def emit(self, plan: Builder, factors: Factors, recipe: Recipe) -> None:
        """On the tensor cores."""

    @abstractmethod
    def emit_plain(self, plan: Builder) -> None:
        """Without them."""

    @abstractmethod
    def trial(self) -> tuple[str, GemmProblem]:
        """What tells this kind of problem from others, and a small one of that kind with no other operands."""


def padded(layout: Metadata, order: Sequence[int]) -> Metadata:
    """Dense in this order, with room for the innermost axis to fill whole chunks."""
    shape = list(layout.shape)
    shape[order[-1]] = round_up(shape[order[-1]], tensor.CHUNK_BYTES // layout.dtype.itemsize)
    return dense(tuple(shape), layout.dtype, tuple(order))


def _bytes(layout: Metadata) -> int:
    low, high = extent(layout)
    return min(high - low, layout.size) * layout.dtype.itemsize


class _Staging(NamedTuple):
    """`factors` are what the products read. Those on the sides in `copied` are scratch."""

    copied: tuple[int, ...]
    factors: Factors
    products: list[Product]

    def seconds(self, runtime: Runtime, recipe: Recipe) -> float:
        speed, itemsize = _BYTES_PER_SECOND * runtime.limits.compute_units, self.factors[0].dtype.itemsize
        copying = sum(_LAUNCH_SECONDS + 2 * _bytes(self.factors[side].array.layout) / speed for side in self.copied)
        return copying + sum(tensor.expected_seconds(runtime, recipe, each, itemsize) for each in self.products)


def _stage(problem: GemmProblem, recipe: Recipe) -> _Staging | str:
    """The fewest bytes of copies that the loader needs, or why none will do."""
    given, reason = problem.factors, "its operands are not aligned"
    copies = [Ref.new(padded(x, problem.order(side)))._replace(shape=x.shape) for side, x in enumerate(given)]
    room = sum(map(_bytes, (*given, problem.out))) + SPARE_BYTES
    subsets = (), (0,), (1,), (0, 1)
    for size, sides in sorted((sum(_bytes(copies[side].array.layout) for side in each), each) for each in subsets):
        if size > room:
            return f"{reason}, and an aligned copy would take more memory than the operands and the result"
        left, right = (copies[side] if side in sides else x for side, x in enumerate(given))
        if (products := problem.products((left, right), recipe.strategy)) is not None:
            refusals = list(filter(None, (tensor.refusal(product, recipe) for product in products)))
            if not refusals:
                return _Staging(sides, (left, right), products)
            reason = refusals[0]
    return reason


def _emit(problem: GemmProblem, recipe: Recipe, plan: Builder) -> None:
    staging = _stage(problem, recipe)
    assert not isinstance(staging, str)
    for side in staging.copied:
        emit_copy(plan, staging.factors[side], problem.factors[side])
        plan.prepare(staging.factors[side])
    problem.emit(plan, staging.factors, recipe)


def _ranked(runtime: Runtime, problem: GemmProblem, strategy: Strategy) -> list[tuple[float, Recipe]] | str:
    """The strategy's recipes, from the one that should be fastest."""
    recipes = tensor.recipes(runtime, strategy, problem.factors[0].dtype)
    staging = _stage(problem, recipes[0]) if recipes else "the device has too little shared memory"
    if isinstance(staging, str):
        return staging
    return sorted(((staging.seconds(runtime, recipe), recipe) for recipe in recipes), key=lambda pair: pair[0])


def _mixed_types(problem: GemmProblem) -> str | None:
    left, right = (x.dtype for x in problem.factors)
    return None if left == right else f"tensor cores need operands of one type, not {left} and {right}"


def force(runtime: Runtime, problem: GemmProblem, strategy: Strategy, precision: str) -> Emit | str:
    """What emits the problem with this strategy, or why it cannot be done."""
    reason = tensor.device_refusal(runtime, strategy, problem.factors[0].dtype, precision) or _mixed_types(problem)
    ranked = reason or _ranked(runtime, problem, strategy)
    return ranked if isinstance(ranked, str) else functools.partial(_emit, problem, ranked[0][1])


def offers(plan: Builder, problem: GemmProblem, precision: str, suits: bool) -> tuple[dict[str, Emit], str | None]:
    """The candidates to time, and the one to take untuned, if the problem `suits` tensor cores and one is sound."""
    strategies = [] if _mixed_types(problem) else tensor.strategies(plan.runtime, problem.factors[0].dtype, precision)
    each = (_ranked(plan.runtime, problem, strategy) for strategy in strategies)
    rankings = sorted((ranked for ranked in each if not isinstance(ranked, str)), key=lambda ranked: ranked[0][0])
    leaders = [ranked[0][1] for ranked in rankings]
    others = [recipe for _, recipe in sorted(itertools.chain(*rankings), key=lambda pair: pair[0])]
    candidates: dict[str, Emit] = {
        str(recipe): functools.partial(_emit, problem, recipe) for recipe in others[:_SHAPES_TO_TUNE] + leaders
    }
    best = next((recipe for recipe in leaders if suits and _passes_trial(plan, problem, recipe)), None)
    return candidates, best and str(best)


def _passes_trial(plan: Builder, problem: GemmProblem, recipe: Recipe) -> bool:
    kind, trial = problem.trial()
    candidates: dict[str, Emit] = {
        "plain": trial.emit_plain,
        f"{recipe} for {kind}": functools.partial(_emit, trial, recipe),
    }
    tolerance = TF32_TOLERANCE if trial.out.dtype == float32 else None
    return is_trusted(plan, Choice(candidates, trial.factors, [trial.out], tolerance))
