"""Finds the few formulas that the many pieces of a piecewise map have in common, so that a kernel has each once.

Pieces whose values end in the same steps make a case. Within it, views of one array are one operand, which lies
elsewhere in each box. Where the pieces differ in more than that, as at a padded border, the formula branches.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type, int32
from ruda.kernels._tensor.signatures import Typed
from ruda.kernels.dsl import Value, device
from ruda.kernels.dsl.complex import Number, cast
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.graph._formulas import POSITIONS, Chain, Expression, Term, flattened, identity
from ruda.kernels.graph._nodes import Piece, Piecewise
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons.assemble import Box, Case, Read
from ruda.kernels.skeletons.map import unchanged
from ruda.kernels.skeletons.streams import in_every_lane, scalar_input

# What each piece has in one place of a formula, or None for a piece that does not come there.
_Alike = tuple[Expression | None, ...]


@dataclass(frozen=True)
class _Formula:
    """`chain` of `inputs`, each of which is the number of an operand, or a choice."""

    chain: Chain
    inputs: tuple[int | _Choice, ...]

    def __call__(self, read: Read, lanes: int) -> Sequence[Any]:
        values = self.chain(*(read(x) if isinstance(x, int) else x(read, lanes) for x in self.inputs))
        return values if isinstance(values, tuple) else (values,)


@dataclass(frozen=True)
class _Choice:
    """The one of `options` that the operand `selector` numbers. The others are not computed, and load nothing."""

    selector: int
    options: tuple[_Formula, ...]
    dtype: DType

    def __call__(self, read: Read, lanes: int) -> Number:
        return _chosen(self, as_value(read(self.selector))[0], 0, read, lanes)


@device
def _chosen(choice: _Choice, number: Value, first: int, read: Read, lanes: int) -> Number:
    if first == len(choice.options) - 1 or number == first:
        return in_every_lane(cast(choice.options[first](read, lanes)[0], compute_type(choice.dtype)), lanes)
    return _chosen(choice, number, first + 1, read, lanes)


def _form(formula: Any) -> Hashable:
    """An elementwise operator wraps its formula anew for each layout."""
    return (id(formula.signature.formula), formula.signature[1:]) if isinstance(formula, Typed) else id(formula)


def _head(x: Expression) -> Hashable:
    """Equal for expressions that can share their last step."""
    if isinstance(x, Term):
        return _form(x.formula), len(x.operands), x.dtypes, x.result, *(each.dtype for each in x.operands)
    return (x.array, x.dtype) if isinstance(x, Ref) else identity(x)


class _Unifier:
    """`operands` has, for each operand of the case, its view in each piece. `steps` counts those of all branches."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._shapes = [tuple(map(len, piece.spans)) for piece in pieces]
        self.operands: list[Sequence[Metadata | None]] = []
        self.steps = self.options = 0
        self._unified: dict[Hashable, Expression] = {}
        # The views that stand for operands and choices in the unified expressions.
        self._inputs: dict[Ref, int | _Choice] = {}

    def formula(self, results: Sequence[_Alike]) -> _Formula:
        chain, views, scalars = flattened([*map(self._unify, results)])
        self.steps += len(chain.steps)
        bound = tuple(map(scalar_input, scalars))
        return _Formula(dataclasses.replace(chain, bound=bound), tuple(self._inputs[x] for x in views))

    def _stand_in(self, meaning: int | _Choice, dtype: DType) -> Ref:
        self._inputs[view := Ref.new(Metadata((), (), 0, dtype))] = meaning
        return view

    def _operand(self, views: Sequence[Metadata | None]) -> int:
        self.operands.append(views)
        return len(self.operands) - 1

    def _unify(self, alike: _Alike) -> Expression:
        key = tuple(identity(x) if isinstance(x, Scalar) else x for x in alike)
        if key not in self._unified:
            self._unified[key] = self._new(alike)
        return self._unified[key]

    def _new(self, alike: Any) -> Expression:
        heads: list[Any] = [None if x is None else _head(x) for x in alike]
        kinds, first = [*dict.fromkeys(filter(None, heads))], next(x for x in alike if x is not None)
        if len(kinds) > 1:
            self.options = max(self.options, len(kinds))
            pairs = [*zip(heads, self._shapes, strict=True)]
            numbers = [head and Metadata(shape, (0,) * len(shape), kinds.index(head), int32) for head, shape in pairs]
            branches = (
                tuple(x if head == kind else None for x, head in zip(alike, heads, strict=True)) for kind in kinds
            )
            choice = _Choice(self._operand(numbers), tuple(self.formula([each]) for each in branches), first.dtype)
            # As an operand of a further step, a half is rounded.
            return Term(unchanged, (self._stand_in(choice, first.dtype),), (first.dtype,))
        if isinstance(first, Term):
            operands = (tuple(x and x.operands[at] for x in alike) for at in range(len(first.operands)))
            return dataclasses.replace(first, operands=tuple(map(self._unify, operands)))
        if isinstance(first, Ref):
            views = [x and Metadata(*x) for x in alike] if first.array is POSITIONS else alike
            return self._stand_in(self._operand(views), first.dtype)
        assert isinstance(first, Scalar)
        return first


class Cases(NamedTuple):
    """With the steps and the operands of them all, and the most options of any choice."""

    cases: list[Case]
    steps: int
    operands: int
    options: int


def cases_of(node: Piecewise) -> Cases:
    """The longest formula comes first: it is that of the largest box, as a rule."""
    groups: dict[Hashable, list[Piece]] = {}
    for piece in node.pieces:
        groups.setdefault(tuple(isinstance(x, Scalar) or _head(x) for x in piece.values), []).append(piece)
    found = []
    for pieces in groups.values():
        unifier = _Unifier(pieces)
        formula = unifier.formula([*zip(*(piece.values for piece in pieces), strict=True)])
        boxes = [Box(piece.spans, [views[at] for views in unifier.operands]) for at, piece in enumerate(pieces)]
        found.append((unifier, Case(formula, boxes)))
    found.sort(key=lambda pair: -pair[0].steps - len(pair[0].operands))
    unifiers, cases = zip(*found, strict=True)
    steps, operands = sum(x.steps for x in unifiers), sum(len(x.operands) for x in unifiers)
    return Cases(list(cases), steps, operands, max(x.options for x in unifiers))
