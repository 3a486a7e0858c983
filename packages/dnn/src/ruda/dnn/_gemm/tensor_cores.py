"""Puts an operator on the tensor cores: copies of operands that they cannot read, and the choice of a kernel."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core._metadata import dense, extent
from ruda.dnn._gemm.trust import is_trusted
from ruda.kernels import Runtime
from ruda.kernels._skeletons.allowance import SPARE_BYTES
from ruda.kernels._skeletons.axes import round_up
from ruda.kernels._skeletons.gemm import Product, tensor
from ruda.kernels._skeletons.gemm.tensor import Recipe, Strategy
from ruda.kernels._skeletons.map import plan_map, unchanged
from ruda.kernels._skeletons.steps import Step, through_scratch

Layouts = Mapping[int, Metadata]

# Less work than this is over in the time of a launch on any kernel.
LEAST_PRODUCTS = 2**22
# A copy's launch, and its speed for each multiprocessor.
_LAUNCH_SECONDS, _BYTES_PER_SECOND = 3e-6, 1.5e10
_SHAPES_TO_TUNE = 6


class Job(ABC):
    """An operator's work as matrix products. Its first two operands are the factors, and may be copied."""

    operands: Sequence[Metadata | None]
    out: Metadata

    @abstractmethod
    def order(self, place: int) -> Sequence[int]:
        """The order in memory for the axes of a factor's copy."""

    @abstractmethod
    def products(self, factors: Layouts, strategy: Strategy) -> list[Product] | None:
        """The products on factors that are laid out so, or None if those will not do."""

    @abstractmethod
    def plan(self, runtime: Runtime, factors: Layouts, recipe: Recipe) -> Step: ...

    @abstractmethod
    def plan_plain(self, runtime: Runtime) -> Step:
        """Without tensor cores."""

    @abstractmethod
    def trial(self) -> tuple[Hashable, Job]:
        """A small job that takes kernels of the same kind, and what tells it from other such jobs."""


def padded(layout: Metadata, order: Sequence[int]) -> Metadata:
    """Dense in this order, with room for the innermost axis to fill whole chunks."""
    shape = list(layout.shape)
    shape[order[-1]] = round_up(shape[order[-1]], tensor.CHUNK_BYTES // layout.dtype.itemsize)
    return dense(tuple(shape), layout.dtype, tuple(order))


def _bytes(layout: Metadata) -> int:
    low, high = extent(layout)
    return min(high - low, layout.size) * layout.dtype.itemsize


class _Staging(NamedTuple):
    """`copies` has the scratch layout of each factor that is copied, and `factors` what the products read."""

    copies: Layouts
    factors: Layouts
    products: list[Product]

    def seconds(self, runtime: Runtime, recipe: Recipe) -> float:
        speed, itemsize = _BYTES_PER_SECOND * runtime.limits.compute_units, self.factors[0].dtype.itemsize
        copying = sum(_LAUNCH_SECONDS + 2 * _bytes(copy) / speed for copy in self.copies.values())
        return copying + sum(tensor.expected_seconds(runtime, recipe, each, itemsize) for each in self.products)


def _factors(job: Job) -> dict[int, Metadata]:
    return {place: layout for place, layout in enumerate(job.operands[:2]) if layout is not None}


def _stage(job: Job, recipe: Recipe) -> _Staging | str:
    """The fewest bytes of copies that the loader needs, or why none will do."""
    given, reason = _factors(job), "its operands are not aligned"
    scratch = {place: padded(layout, job.order(place)) for place, layout in given.items()}
    room = sum(map(_bytes, (*given.values(), job.out))) + SPARE_BYTES
    subsets = (places for count in range(3) for places in itertools.combinations(given, count))
    for size, places in sorted((sum(_bytes(scratch[place]) for place in places), places) for places in subsets):
        if size > room:
            return f"{reason}, and an aligned copy would take more memory than the operands and the result"
        factors = given | {place: scratch[place]._replace(shape=given[place].shape) for place in places}
        if (products := job.products(factors, recipe.strategy)) is not None:
            refusals = list(filter(None, (tensor.refusal(product, recipe) for product in products)))
            if not refusals:
                return _Staging({place: scratch[place] for place in places}, factors, products)
            reason = refusals[0]
    return reason


def _plan(runtime: Runtime, job: Job, recipe: Recipe) -> Step:
    staging = _stage(job, recipe)
    assert not isinstance(staging, str)
    step = job.plan(runtime, staging.factors, recipe)
    for place, scratch in staging.copies.items():
        copy = plan_map(runtime, unchanged, staging.factors[place], [_factors(job)[place]])
        step = through_scratch(runtime, step, place, scratch, before=copy)
    return step


def _ranked(runtime: Runtime, job: Job, strategy: Strategy) -> list[tuple[float, Recipe]] | str:
    """The strategy's recipes, from the one that should be fastest."""
    recipes = tensor.recipes(runtime, strategy, _factors(job)[0].dtype)
    staging = _stage(job, recipes[0]) if recipes else "the device has too little shared memory"
    if isinstance(staging, str):
        return staging
    return sorted(((staging.seconds(runtime, recipe), recipe) for recipe in recipes), key=lambda pair: pair[0])


def _mixed_types(job: Job) -> str | None:
    left, right = (layout.dtype for layout in _factors(job).values())
    return None if left == right else f"tensor cores need operands of one type, not {left} and {right}"


def force(runtime: Runtime, job: Job, strategy: Strategy, precision: str) -> Callable[[], Step] | str:
    """What plans the job with this strategy, or why it cannot be done."""
    reason = tensor.device_refusal(runtime, strategy, _factors(job)[0].dtype, precision) or _mixed_types(job)
    ranked = reason or _ranked(runtime, job, strategy)
    return ranked if isinstance(ranked, str) else functools.partial(_plan, runtime, job, ranked[0][1])


class Offers(NamedTuple):
    """`ways` are for a tuner. `best` is the one to take untuned, if the job `suits` tensor cores and one is sound."""

    ways: dict[str, Callable[[], Step]]
    best: str | None


def offers(runtime: Runtime, job: Job, precision: str, suits: bool) -> Offers:
    strategies = [] if _mixed_types(job) else tensor.strategies(runtime, _factors(job)[0].dtype, precision)
    each = (_ranked(runtime, job, strategy) for strategy in strategies)
    rankings = sorted((ranked for ranked in each if not isinstance(ranked, str)), key=lambda ranked: ranked[0][0])
    leaders = [ranked[0][1] for ranked in rankings]
    others = [recipe for _, recipe in sorted(itertools.chain(*rankings), key=lambda pair: pair[0])]
    ways: dict[str, Callable[[], Step]] = {
        str(recipe): functools.partial(_plan, runtime, job, recipe) for recipe in others[:_SHAPES_TO_TUNE] + leaders
    }
    best = next((recipe for recipe in leaders if suits and _passes_trial(runtime, job, recipe)), None)
    return Offers(ways, best and str(best))


def _passes_trial(runtime: Runtime, job: Job, recipe: Recipe) -> bool:
    kind, trial = job.trial()
    plans = functools.partial(trial.plan_plain, runtime), functools.partial(_plan, runtime, trial, recipe)
    return is_trusted(runtime, f"{recipe} for {kind}", trial.operands, trial.out, *plans)
