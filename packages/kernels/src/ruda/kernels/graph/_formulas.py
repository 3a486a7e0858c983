"""What a fused map computes: a graph of terms while passes work on it, and then one formula for a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ruda.core.dtypes import DType, compute_type, int64
from ruda.core.metadata import dense
from ruda.kernels.dsl._memory import rounded_to
from ruda.kernels.dsl.complex import Number, cast
from ruda.kernels.dsl.intrinsics import narrowed_for
from ruda.kernels.plan import Array, Ref, Scalar

# Each element of this array is its own offset, so a `Position` is a view like any other.
POSITIONS = Array(dense((0,), int64))

Leaf: TypeAlias = Ref | Scalar


@dataclass(frozen=True, eq=False)
class Term:
    """Result number `result` of `formula(*operands)`, with the value that it would have if it were stored."""

    formula: Callable[..., Any]
    operands: tuple[Expression, ...]
    dtypes: tuple[DType, ...]
    result: int = 0

    @property
    def dtype(self) -> DType:
        return self.dtypes[self.result]


Expression: TypeAlias = Term | Ref | Scalar


def identity(leaf: Leaf) -> Hashable:
    """Equal for leaves that have the same values. As numbers, the two zeros would be equal too."""
    return (leaf.dtype, repr(leaf.value)) if isinstance(leaf, Scalar) and leaf.source is None else leaf


def substituted(expressions: Sequence[Expression], replace: Callable[[Ref], Expression]) -> tuple[Expression, ...]:
    """With `replace(view)` for each view. What was shared stays shared."""
    done: dict[Term | Ref, Expression] = {}

    def visit(x: Expression) -> Expression:
        if isinstance(x, Scalar):
            return x
        if x not in done:
            is_view = isinstance(x, Ref)
            done[x] = replace(x) if is_view else Term(x.formula, tuple(map(visit, x.operands)), x.dtypes, x.result)  # type: ignore[arg-type, union-attr]
        return done[x]

    return tuple(map(visit, expressions))


class Step(NamedTuple):
    """`operands` count a chain's inputs from 0, and the results of its steps from -1 downwards."""

    formula: Callable[..., Any]
    operands: tuple[int, ...]
    dtypes: tuple[DType, ...]


@dataclass(frozen=True)
class Chain:
    """Formulas that feed each other, as one. Its inputs are the values that it is called with, and then `bound`.

    A half is rounded between two steps as a store would round it, so fusing changes no cast.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    bound: tuple[Number, ...] = ()

    def __call__(self, *values: Any) -> Any:
        inputs = (*values, *self.bound)
        exact: list[tuple[Any, DType]] = []
        stored: dict[int, Any] = {}

        def operand(at: int) -> Any:
            if at < 0 and at not in stored:
                value, dtype = exact[~at]
                stored[at] = rounded_to(value, dtype)
            return stored[at] if at < 0 else inputs[at]

        for formula, operands, dtypes in self.steps:
            returned = formula(*map(operand, operands))
            for value, dtype in zip(returned if isinstance(returned, tuple) else (returned,), dtypes, strict=True):
                exact.append((cast(narrowed_for(value, dtype), compute_type(dtype)), dtype))
        results = tuple(exact[~at][0] if at < 0 else inputs[at] for at in self.results)
        return results if len(results) > 1 else results[0]

    @property
    def key(self) -> Hashable:
        """Equal for chains of the very same formulas. It holds only their ids, so keep the chain beside it."""
        return tuple((id(step.formula), step.operands, step.dtypes) for step in self.steps), self.results


class Flat(NamedTuple):
    """A chain, and its inputs: the views and then the numbers."""

    chain: Chain
    views: tuple[Ref, ...]
    scalars: tuple[Scalar, ...]


def _leaves(expressions: Sequence[Expression]) -> list[Leaf]:
    seen: set[Term] = set()
    found: dict[Hashable, Leaf] = {}

    def visit(x: Expression) -> None:
        if not isinstance(x, Term):
            found.setdefault(identity(x), x)
        elif x not in seen:
            seen.add(x)
            for operand in x.operands:
                visit(operand)

    for x in expressions:
        visit(x)
    return list(found.values())


def flattened(expressions: Sequence[Expression], first: Sequence[Ref] = ()) -> Flat:
    """Each distinct step once, in an order that computes `expressions`. The views begin with `first`."""
    leaves = _leaves((*first, *expressions))
    views, scalars = tuple(x for x in leaves if isinstance(x, Ref)), tuple(x for x in leaves if isinstance(x, Scalar))
    inputs: list[Leaf] = [*views, *scalars]
    numbers: dict[Hashable, int] = {identity(x): at for at, x in enumerate(inputs)}
    steps: list[Step] = []
    starts: dict[Hashable, int] = {}

    def number(x: Expression) -> int:
        if not isinstance(x, Term):
            return numbers[identity(x)]
        if x not in numbers:
            step = Step(x.formula, tuple(map(number, x.operands)), x.dtypes)
            key = id(step.formula), step.operands, step.dtypes
            if key not in starts:
                starts[key] = sum(len(each.dtypes) for each in steps)
                steps.append(step)
            numbers[x] = ~(starts[key] + x.result)
        return numbers[x]

    results = tuple(map(number, expressions))
    return Flat(Chain(tuple(steps), results), views, scalars)
