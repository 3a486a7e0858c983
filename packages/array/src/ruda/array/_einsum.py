"""`einsum`, as a series of batched matrix products. The series is worked out once for each set of shapes."""

import functools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ruda import dnn, prim
from ruda.array._array import Array
from ruda.array._operands import arrays, chosen_type, default, stand_in, taken
from ruda.array._products import delivered
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import bool_
from ruda.kernels import Tensor

Shape: TypeAlias = tuple[int, ...]
# Letters count from 0 in the order of `_LETTERS`. The axes of an ellipsis count back from -1.
Labels: TypeAlias = tuple[int, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
# Trying every order of more operands takes too long.
_MOST_FOR_OPTIMAL = 4


class _Entry(NamedTuple):
    """How an operand is taken in: as a view of `shape`, each axis of which runs along some of its `axes` at once.

    The view is then summed over its last `summed` axes, whose labels are nowhere else.
    """

    shape: Shape
    axes: list[list[int]]
    summed: int

    def __call__(self, x: Tensor) -> Tensor:
        if self.axes != [[axis] for axis in range(x.ndim)]:
            strides = x.layout.strides
            x = x.as_strided(self.shape, [sum(strides[axis] for axis in axes) for axes in self.axes])
        if not self.summed:
            return x
        last = tuple(range(-self.summed, 0))
        return prim.any(x, last) if x.dtype == bool_ else prim.sum(x, last, dtype=x.dtype)


class _Product(NamedTuple):
    """Two operands leave the list, and get these `orders` and `shapes`. Their product, in `shape`, joins its end."""

    operands: tuple[int, int]
    orders: Sequence[Sequence[int]]
    shapes: Sequence[Sequence[int]]
    has_sum: bool
    shape: Sequence[int]

    def __call__(self, pending: list[Tensor]) -> None:
        taken_apart = zip(self.operands, self.orders, self.shapes, strict=True)
        a, b = (pending[at].permute(order).reshape(shape) for at, order, shape in taken_apart)
        for at in sorted(self.operands, reverse=True):
            del pending[at]
        pending.append(dnn.matmul(a, b).reshape(self.shape) if self.has_sum else a * b)


class _Contraction(NamedTuple):
    entries: list[_Entry]
    products: list[_Product]
    order: list[int]


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the operands of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def letter(label: Any) -> str:
        if label is not Ellipsis and not 0 <= index(label) < len(_LETTERS):
            raise OptionError(f"einsum: a label in a list must be from 0 to {len(_LETTERS) - 1}, got {label}")
        return "..." if label is Ellipsis else _LETTERS[index(label)]

    paired = len(arguments) // 2 * 2
    terms = ["".join(map(letter, labels)) for labels in (*arguments[1:paired:2], *arguments[paired:])]
    return "->".join([",".join(terms[: paired // 2]), *terms[paired // 2 :]]), arguments[:paired:2]


def _labels(term: str, rank: int) -> Labels:
    """An ellipsis stands for as many axes as the letters leave of `rank`."""
    before, ellipsis, after = term.partition("...")
    hidden = range(len(before) + len(after) - rank, 0) if ellipsis else ()
    return *map(_LETTERS.index, before), *hidden, *map(_LETTERS.index, after)


def _parsed(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes, and of the result's."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if not all(map(_TERM.fullmatch, (*terms, wanted))):
        raise OptionError(f"einsum: each term of {subscripts!r} must be letters, with at most one ellipsis")
    if len(terms) != len(shapes):
        raise OptionError(f"einsum: {subscripts!r} has {len(terms)} terms, but there are {len(shapes)} operands")
    inputs = [_labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    for number, (term, labels, shape) in enumerate(zip(terms, inputs, shapes, strict=True)):
        if len(labels) != len(shape):
            raise ShapeError(f"einsum: the term {term!r} does not suit operand {number}, whose shape is {shape}")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        return inputs, tuple(sorted(label for label, count in counts.items() if label < 0 or count == 1))
    hidden = sum(label < 0 for label in counts)
    if hidden and "..." not in wanted:
        raise OptionError(f"einsum: the result in {subscripts!r} needs an ellipsis, for the axes of the operands' one")
    output = _labels(wanted, len(wanted.replace("...", "")) + hidden)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise OptionError(f"einsum: each letter of the result in {subscripts!r} must come once, and be in an operand")
    return inputs, output


def _sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[int, int]:
    """A size of 1 broadcasts between operands, but not within one."""
    sizes: dict[int, int] = {}
    for number, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                what = "an axis of the ellipsis" if label < 0 else f"label {_LETTERS[label]!r}"
                raise ShapeError(f"einsum: {what} has size {size} in operand {number} of {shapes}, but {known} before")
            sizes[label] = size if known == 1 else known
    return sizes


def _path(terms: Sequence[Labels], output: Labels, sizes: dict[int, int], optimize: Any) -> Sequence[Sequence[int]]:
    """The operands of each contraction, as NumPy gives them."""
    if len(terms) < 3:
        return [range(len(terms))]
    if not optimize or optimize is True:
        optimize = "optimal" if len(terms) <= _MOST_FOR_OPTIMAL else "greedy"
    # Under its usual limit on memory, NumPy would leave some operands to one loop over all their axes.
    optimize = (optimize, 2**62) if isinstance(optimize, str) else list(optimize)
    number = list(sizes).index
    arguments: list[Any] = []
    for labels in terms:
        arguments += np.broadcast_to(0, [sizes[label] for label in labels]), list(map(number, labels))
    (_, *path), _ = np.einsum_path(*arguments, list(map(number, output)), optimize=optimize)
    return path


def _product(terms: list[Labels], pair: tuple[int, int], output: Labels, sizes: dict[int, int]) -> _Product:
    """It does to `terms` what the product will do to the operands."""
    # The factor with the result's last axis goes on the right, so that the result is in C order if it can be.
    i, j = pair[::-1] if output and output[-1] in set(terms[pair[0]]) - set(terms[pair[1]]) else pair
    a, b = terms[i], terms[j]
    terms[:] = [labels for at, labels in enumerate(terms) if at not in pair]
    needed = set(output).union(*terms)
    batch, summed = ([label for label in a if label in b and (label in needed) == is_kept] for is_kept in (True, False))
    rows, columns = [label for label in a if label not in b], [label for label in b if label not in a]
    result = batch + rows + columns

    def shape(labels: Sequence[int]) -> list[int]:
        return [sizes[label] for label in labels]

    if summed:
        m, k, n = (math.prod(shape(labels)) for labels in (rows, summed, columns))
        orders, shapes = (batch + rows + summed, batch + summed + columns), [shape(batch) + s for s in ([m, k], [k, n])]
    else:
        result.sort(key=lambda label: output.index(label) if label in output else len(output))
        orders = [label for label in result if label in a], [label for label in result if label in b]
        shapes = [[sizes[label] if label in own else 1 for label in result] for own in (a, b)]
    terms.append(tuple(result))
    axes = [list(map(own.index, order)) for own, order in zip((a, b), orders, strict=True)]
    return _Product((i, j), axes, shapes, bool(summed), shape(result))


@functools.lru_cache(maxsize=1024)
def _contraction(subscripts: str, shapes: tuple[Shape, ...], optimize: Any) -> _Contraction:
    inputs, output = _parsed(subscripts, shapes)
    sizes = _sizes(inputs, shapes)
    # An axis that broadcasts is dropped.
    own = [
        list(dict.fromkeys(label for label, size in zip(labels, shape, strict=True) if size == sizes[label]))
        for labels, shape in zip(inputs, shapes, strict=True)
    ]
    uses = Counter(label for labels in (*own, output) for label in labels)
    entries, terms = [], []
    for labels, distinct in zip(inputs, own, strict=True):
        kept, alone = ([label for label in distinct if (uses[label] > 1) == is_kept] for is_kept in (True, False))
        axes = [[axis for axis, each in enumerate(labels) if each == label] for label in kept + alone]
        entries.append(_Entry(tuple(sizes[label] for label in kept + alone), axes, len(alone)))
        terms.append(tuple(kept))
    products = []
    for group in _path(terms, output, sizes, optimize):
        # A group is multiplied in pairs, from the end of the list, where each product lands.
        *others, last = sorted(group)
        if not others and len(terms) > 1:
            raise OptionError(f"einsum: each step of the path {optimize!r} must have two operands or more")
        for other in reversed(others):
            products.append(_product(terms, (other, last), output, sizes))
            last = len(terms) - 1
    if len(terms) > 1:
        raise OptionError(f"einsum: the path {optimize!r} leaves {len(terms)} operands")
    return _Contraction(entries, products, list(map(terms[0].index, output)))


def _hashable(optimize: Any) -> Any:
    if isinstance(optimize, list | tuple):
        return tuple(map(_hashable, optimize))
    if isinstance(optimize, str) and optimize not in ("greedy", "optimal", "einsum_path"):
        raise OptionError(f'einsum: optimize must be a bool, "greedy", "optimal" or a path, got {optimize!r}')
    return optimize


def einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: str = "K", casting: Any = "safe"
) -> Array:
    """The sum of products that `einsum("ij,jk->ik", a, b)` or `einsum(a, [0, 1], b, [1, 2], [0, 2])` describes.

    The operands are always multiplied in pairs, in a good order, unless `optimize` is a path that gives another. With
    one operand and no sum, the result is a view.
    """
    if not operands:
        raise OptionError("einsum: needs subscripts and at least one operand")
    subscripts, given = (operands[0], operands[1:]) if isinstance(operands[0], str) else _from_sublists(operands)
    if order not in ("C", "F", "A", "K"):
        raise OptionError(f'einsum: order must be "C", "F", "A" or "K", got {order!r}')
    inputs = arrays(*given)
    entries, products, axes = _contraction(subscripts, tuple([x.shape for x in inputs]), _hashable(optimize))
    types = [x.dtype for x in (*inputs, out) if isinstance(x, Tensor)]
    wanted = np.result_type(*types) if dtype is None else chosen_type(dtype, inputs[0].runtime, "einsum")
    for x in inputs:
        if not np.can_cast(x.dtype, wanted, casting):
            raise DTypeError(f"einsum: casting={casting!r} does not allow a cast from {x.dtype} to {wanted}")
    dtype = default(wanted, inputs[0].runtime) if dtype is None else wanted
    pending = [entry(taken(x, dtype)) for entry, x in zip(entries, inputs, strict=True)]
    for product in products:
        product(pending)
    result = pending[0].permute(axes)
    if order in ("C", "F") and out is None:
        turned = range(result.ndim)[:: 1 if order == "C" else -1]
        result = result.permute(turned).contiguous().permute(turned)
    return delivered("einsum", result, out, casting)


def einsum_path(*operands: Any, optimize: Any = "greedy") -> Any:
    """NumPy's order of contractions for `einsum`, and its report. Only the operands' shapes are looked at."""
    return np.einsum_path(*map(stand_in, operands), optimize=optimize)
