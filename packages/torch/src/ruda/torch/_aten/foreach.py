"""The `_foreach_` operators, for lists of floats whose rows have one shape and type.

For other lists, PyTorch's own loop over the pointwise operator runs. So it does in a graph, which fuses those.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ruda import prim
from ruda.core.dtypes import FLOATS, DType, compute_type, float32
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, sqrt, where
from ruda.kernels.elementwise import OPERATIONS
from ruda.kernels.graph import Trace
from ruda.kernels.skeletons.multi import Totals
from ruda.torch import _lists
from ruda.torch._aten.pointwise import lerp
from ruda.torch._dispatch import Kernel, Operator, by_position, overloads, register
from ruda.torch._lists import Recipe
from ruda.torch._replay import LARGEST_HALF, replayed
from ruda.torch._tensors import TORCH_DTYPES, raw, restrided, to_torch

_LOOP = torch._C.DispatchKey.CompositeExplicitAutograd
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TORCH_FLOATS = {TORCH_DTYPES[dtype] for dtype in FLOATS}

_SAME_NAME = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor log log10 log1p log2 maximum minimum reciprocal rsqrt
    sigmoid sin sinh sqrt tan tanh trunc
"""
_RENAMED = {"neg": "negative", "round": "rint", "clamp_min": "maximum", "clamp_max": "minimum", "pow": "power"}


def _of_prim(name: str) -> Callable[..., Any]:
    function = getattr(prim, name)
    return lambda *values: function(*values)


# Each takes the arguments of every overload.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "lerp": lerp,
    "frac": lambda x: x - prim.trunc(x),
    "sign": lambda x: where(x > 0, 1.0, 0.0) - where(x < 0, 1.0, 0.0),
}
_FORMULAS |= {name: _of_prim(_RENAMED.get(name, name)) for name in (*_SAME_NAME.split(), *_RENAMED)}


def _is_plain(x: torch.Tensor) -> bool:
    return type(x) in _PLAIN and x.is_ruda and x.dtype in _TORCH_FLOATS and not x.is_neg()  # type: ignore[attr-defined]


def _columns(arguments: Sequence[Any], recipe: Recipe, casts: bool = False) -> list[Any] | None:
    """The arguments as ruda's tensors, unless some row needs promotion, broadcasting, an order or an error."""
    first, columns = arguments[0], []
    for x in arguments:
        if isinstance(x, torch.Tensor):
            # A 0-d tensor promotes only another.
            if not _is_plain(x) or x.ndim or not (recipe.written or all(y.ndim or y.dtype == x.dtype for y in first)):
                return None
            x = raw(x)
        elif type(x) is list and (len(x) != len(first) or not x):
            return None
        elif type(x) is list and type(x[0]) is not float:
            pairs = zip(x, first, strict=True)
            if not all(_is_plain(a) and a.shape == b.shape and (casts or a.dtype == b.dtype) for a, b in pairs):
                return None
            x = [*map(raw, x)]
        columns.append(x)
    return columns if _lists.are_independent(columns, recipe.written) else None


def _map(recipe: Recipe, *arguments: Any) -> Any:
    """A tuple of the new tensors, or False if the lists need the loop."""
    if (columns := _columns(arguments, recipe, casts=not recipe.reads)) is None:
        return False
    results: dict[int, Tensor] = {}
    for positions in _lists.by_type(columns):
        results |= zip(positions, _lists.apply(recipe, _lists.rows_of(columns, positions)), strict=False)
    return tuple(to_torch(results[at]) for at in sorted(results))


def _as_floats(x: Any, largest: float) -> Any:
    """An argument with floats for its numbers, or None if one is complex, or larger than `largest`."""
    if type(x) is list:
        if not x or isinstance(x[0], torch.Tensor):
            return x
        numbers = [_as_floats(each, largest) for each in x]
        return None if None in numbers else numbers
    if isinstance(x, torch.Tensor):
        return _as_floats(x.item(), largest) if x.is_cpu and not x.ndim else x
    # The product is a new object, by which a recording tells it from an equal number.
    return x * 1.0 if type(x) in (int, float) and abs(x) <= largest else None


def _with_loop(op: Operator, together: Kernel) -> None:
    """`together` takes the arguments by position, and gives False for those that it leaves to PyTorch's loop."""
    attempt, is_in_place = by_position(op, together), op._schema.is_mutable

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if Trace.current() or (results := attempt(*args, **kwargs)) is False:
            return op._op_dk(_LOOP, *args, **kwargs)
        return _lists.count_writes(args[0]) if is_in_place else list(results)

    register(op, kernel)


def _register_map(op: Operator, recipe: Recipe, count: int | None = None) -> None:
    """The formula takes the first `count` arguments."""
    warm = replayed(op, functools.partial(_map, recipe), takes_lists=True, reads_target=recipe.reads)
    # The bounds of a clamp must fit the type of the elements.
    largest = LARGEST_HALF if any(word in op._opname for word in ("clamp", "imum", "pow")) else 3e38

    def together(*arguments: Any) -> Any:
        converted = [_as_floats(x, largest) for x in arguments[:count]]
        return False if any(x is None for x in converted) else warm(*converted)

    _with_loop(op, together)


for _name, _formula in _FORMULAS.items():
    for _op in (*overloads(f"_foreach_{_name}"), *overloads(f"_foreach_{_name}_")):
        # The tensor of `addcmul` and `addcdiv` is a list of numbers, on the host.
        if _op._overloadname in ("default", "List", "Scalar", "ScalarList", "Tensor" * (not _name.startswith("addc"))):
            _is_by_cases = _name == "pow" and _op._overloadname != "List"
            _chosen: Any = OPERATIONS["pow"].on_scalar if _is_by_cases else _formula
            _register_map(_op, Recipe(_chosen, (0,) * _op._schema.is_mutable))

_register_map(torch.ops.aten._foreach_zero_.default, Recipe(lambda x: 0.0, (0,), reads=False))
_register_map(torch.ops.aten._foreach_copy_.default, Recipe(lambda x, source: source, (0,), reads=False), 2)


@functools.cache
def _norm(order: float, dtype: DType, out: DType) -> Recipe:
    if order != 2:
        combine: Any = (lambda a, b: a + b) if order == 1 else (lambda a, b: prim.maximum(a, b))
        return Recipe(lambda x: abs(x), totals=Totals(1, combine, lambda total: total, dtype, out))
    # Blue's algorithm: huge and tiny elements are scaled, and have sums of their own, so that no square is lost.
    edge, scale = (2.0**40, 2.0**90) if dtype == float32 else (2.0**480, 2.0**600)

    def squares(x: Value) -> tuple[Value, ...]:
        is_huge, is_tiny = abs(x) > edge, abs(x) < 1 / edge
        parts = where(is_huge, x, 0) * (1 / scale), where(is_huge | is_tiny, 0, x), where(is_tiny, x, 0) * scale
        return tuple(part * part for part in parts)

    def root(huge: Value, usual: Value, tiny: Value) -> Any:
        size: Any = prim.hypot(prim.hypot(sqrt(huge) * scale, sqrt(usual)), sqrt(tiny) * (1 / scale))
        return where(usual != usual, usual, size)

    return Recipe(squares, totals=Totals(3, lambda a, b: a + b, root, dtype, out))


def _norms_in_one(tensors: list[torch.Tensor], order: str) -> Any:
    if (columns := _columns([tensors], Recipe(abs))) is None or len(_lists.by_type(columns)) > 1:
        return False
    if not all(x.size for x in columns[0]):
        return False
    dtype = columns[0][0].dtype
    return to_torch(*_lists.apply(_norm(float(order), compute_type(dtype), dtype), columns))


_NORM = torch.ops.aten._foreach_norm.Scalar
_warm_norms = replayed(_NORM, _norms_in_one, takes_lists=True)


def _norms(tensors: list[torch.Tensor], order: Any, dtype: torch.dtype | None) -> Any:
    """They share one storage."""
    if order not in (1, 2, math.inf) or type(order) is complex or not tensors or dtype not in (None, tensors[0].dtype):
        return False
    norms = _warm_norms(tensors, str(float(order)))
    return norms is not False and [restrided(norms, (), (), at) for at in range(len(tensors))]


_with_loop(_NORM, _norms)
