"""Applies a formula to lists of tensors, with many of them in each launch.

Lists of integers or complex numbers, rows that need broadcasting or promotion, and rows that write each other's memory
take a launch for each tensor. A bad value in one tensor spoils all that its launch writes.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ruda.core import ShapeError
from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import extent, overlaps_itself
from ruda.kernels import Tensor, operator
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.complex import as_number
from ruda.kernels.plan import Builder, InOut, Out, Ref, Scalar
from ruda.kernels.skeletons import emit_multi_map
from ruda.kernels.skeletons.multi import Totals
from ruda.kernels.storage import storage_of


class Recipe(NamedTuple):
    """`formula` gets a member of each column, in the compute type of the first written one, or else of the first.

    It gives the columns at the positions `written`, and then the terms of `totals`. With neither, it gives a new column
    that is like the first. Unless it `reads` the written ones, what they held does not matter.
    """

    formula: Callable[..., Any]
    written: tuple[int, ...] = ()
    reads: bool = True
    totals: Totals | None = None


@dataclasses.dataclass(frozen=True)
class _Computed:
    formula: Callable[..., Any]
    dtype: DType

    def __call__(self, *values: Value) -> tuple[Any, ...]:
        results = self.formula(*[x.astype(self.dtype) for x in values])
        return tuple(map(as_number, results if isinstance(results, tuple) else (results,)))


@operator(name="foreach", in_place=True)
def _apply(
    plan: Builder,
    recipe: Any,
    is_listed: tuple[bool, ...],
    updated: Sequence[InOut],
    overwritten: Sequence[Out],
    operands: Sequence[Ref | Scalar],
) -> list[Ref]:
    """The three sequences have the members of the columns, end to end."""
    formula, written, _, totals = recipe
    count = (len(updated) + len(overwritten) + len(operands) - is_listed.count(False)) // is_listed.count(True)
    targets, others = iter((*updated, *overwritten)), iter(operands)
    columns: dict[int, Any] = {at: list(itertools.islice(targets, count)) for at in written}
    for at, is_list in enumerate(is_listed):
        if at not in written:
            columns[at] = list(itertools.islice(others, count)) if is_list else next(others)
    first = columns[written[0] if written else 0]
    dtype = compute_type(first[0].dtype)

    def typed(x: Any) -> Any:
        return [*map(typed, x)] if type(x) is list else x.to(dtype, plan.name) if isinstance(x, Scalar) else x

    new = [] if written or totals else [*map(plan.empty_like, first)]
    outputs = [new] if new else [columns[at] for at in written]
    for row in zip(*outputs, strict=True):
        if len({x.shape for x in row}) > 1:
            raise ShapeError(f"the tensors that are updated together must have one shape, got {[x.shape for x in row]}")
    inputs = [typed(columns[at]) for at in range(len(is_listed))]
    found = emit_multi_map(plan, _Computed(formula, dtype), outputs, inputs, totals)
    return new if found is None else [found]


def apply(recipe: Recipe, columns: Sequence[Any]) -> list[Tensor]:
    """The new column, or a tensor of the totals. A column is a list, or a number or a 0-d tensor for all rows.

    The rows have the same types, and `are_independent`.
    """
    targets = [x for at in recipe.written for x in columns[at]]
    others = [column for at, column in enumerate(columns) if at not in recipe.written]
    operands = [x for column in others for x in (column if type(column) is list else (column,))]
    is_listed = tuple(type(column) is list for column in columns)
    return _apply(recipe, is_listed, *((targets, []) if recipe.reads else ([], targets)), operands)  # type: ignore[no-any-return]


def rows_of(columns: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [[column[at] for at in positions] if type(column) is list else column for column in columns]


def by_type(columns: Sequence[Any]) -> list[list[int]]:
    """The positions of the rows that have the same types."""
    groups = defaultdict(list)
    for at, row in enumerate(zip(*(column for column in columns if type(column) is list), strict=True)):
        groups[tuple(getattr(x, "dtype", None) for x in row)].append(at)
    return list(groups.values())


def are_independent(columns: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether the rows can run in any order: what one writes, only it uses, and only as that very view."""
    spans: defaultdict[Any, dict[Any, bool]] = defaultdict(dict)
    for at, column in enumerate(columns):
        for row, x in enumerate(column) if type(column) is list else [(-1, column)]:
            if isinstance(x, Tensor) and x.size:
                if at in written and overlaps_itself(x.layout):
                    return False
                low, high = (end * x.dtype.itemsize for end in extent(x.layout))
                found, span = spans[storage_of(x)], (low, high, row, x.strides)
                found[span] = found.get(span) or at in written
    for found in spans.values():
        reach = written_reach = 0
        for (low, high, *_), is_written in sorted(found.items()):
            if low < (reach if is_written else written_reach):
                return False
            reach, written_reach = max(reach, high), max(written_reach, high * is_written)
    return True


def count_writes(*lists: Sequence[torch.Tensor]) -> None:
    """Autograd leaves it to the kernel of an operator on lists to count its writes."""
    for tensors in lists:
        torch._C._increment_version(tensors)
