"""Elementwise functions: a formula of `ruda.prim`'s, in the types that NumPy's function would use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.array._array import Array
from ruda.array._operands import runtime_of, taken
from ruda.core import DTypeError, Metadata
from ruda.core.dtypes import SCALARS, SINGLE, DType, bool_, category
from ruda.core.metadata import dense
from ruda.kernels import Tensor
from ruda.kernels.elementwise import Described, Operation, Signature, apply, apply_binary
from ruda.kernels.plan import Scalar

_PYTHON = frozenset((bool, int, float, complex))
_WEAK = (bool_, int, float, complex)


@dataclass(frozen=True, eq=False)
class _Promotion:
    """`operation`, on operands cast as `like` casts them. `scalars` has the type of each that is a NumPy scalar."""

    operation: Operation
    like: np.ufunc
    has_float64: bool
    scalars: tuple[DType | None, ...]

    @property
    def name(self) -> str:
        return self.like.__name__

    def signature(self, operands: Described) -> Signature:
        given = [
            x.dtype if isinstance(x, Metadata) else _WEAK[category(x.dtype)] if own is None else own
            for x, own in zip(operands, self.scalars, strict=True)
        ]
        try:
            dtypes = self.like.resolve_dtypes((*given, *[None] * self.like.nout))[: self.like.nin]
        except TypeError:
            raise DTypeError(f"{self.name}: cannot take {' and '.join(str(np.dtype(x)) for x in given)}") from None
        if not self.has_float64:
            dtypes = tuple(SINGLE.get(dtype, dtype) for dtype in dtypes)
        pairs = zip(operands, dtypes, strict=True)
        return self.operation.signature([dense((1,), t) if isinstance(x, Metadata) else Scalar(t) for x, t in pairs])


class Ufunc:
    """A function of each element, as NumPy's ufuncs are. Operands broadcast."""

    def __init__(self, like: np.ufunc, operation: Operation) -> None:
        self.__name__, self.nin = like.__name__, like.nin
        self._like, self._operation = like, operation
        self._rules: dict[Any, _Promotion] = {}
        # Without NumPy's scalars, on a device without float64 and on one with it.
        self._usual = [self._rule(has_float64, (None,) * like.nin) for has_float64 in (False, True)]

    def _rule(self, has_float64: bool, scalars: tuple[DType | None, ...]) -> _Promotion:
        key = has_float64, str(scalars)
        return self._rules.get(key) or self._rules.setdefault(
            key, _Promotion(self._operation, self._like, has_float64, scalars)
        )

    def __call__(self, *operands: Any, out: Any = None) -> Array:
        runtime = runtime_of(*operands)
        given = [x if type(x) is Array or isinstance(x, SCALARS) else taken(x, None, runtime) for x in operands]
        if not any(isinstance(x, Tensor) for x in given):
            given[0] = taken(given[0], None, runtime)
        scalars = tuple(x.dtype if isinstance(x, np.generic) else None for x in given)
        return apply(self._rule(runtime.limits.float64, scalars), given, out)  # type: ignore[no-any-return]

    def _of_two(self, array: Array, a: Any, b: Any, in_place: bool = False) -> Array:
        """For the operators of `array`, which is `a` or `b`."""
        if (type(a) is Array or type(a) in _PYTHON) and (type(b) is Array or type(b) in _PYTHON):
            return apply_binary(self._usual[array.runtime.limits.float64], a, b, in_place)  # type: ignore[no-any-return]
        return self(a, b, out=a if in_place else None)
