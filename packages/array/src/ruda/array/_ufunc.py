"""The class of the ufuncs."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda.array import _folds
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, taken
from ruda.array._promotion import USUAL_CLASSES, Elementwise, Given, promotion
from ruda.core import DTypeError, OptionError
from ruda.core.dtypes import SCALARS, DType, bool_
from ruda.core.metadata import dense
from ruda.kernels import Tensor
from ruda.kernels.elementwise import Operation, apply, apply_binary, refuse_rebinding

_KEYWORDS = {"where": True, "casting": "same_kind", "order": "K", "dtype": None, "subok": True, "signature": None}
_UNSUPPORTED = ("order", "subok", "signature")
_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")


def _resolve(like: np.ufunc, given: Sequence[Given], dtype: DType | None, casting: str) -> Sequence[DType]:
    # With "equiv", which for native byte order is "no", NumPy crashes on one of Python's numbers.
    options: dict[str, Any] = {"casting": "no" if casting == "equiv" else casting}
    if dtype is not None:
        options["signature"] = (*[None] * like.nin, *[dtype] * like.nout)
    if all(x is int for x in given) and dtype is None:  # NumPy would compare them as objects.
        given = [np.dtype(int)] * like.nin
    return like.resolve_dtypes((*given, *[None] * like.nout), **options)


def is_foreign(x: Any) -> bool:
    """Whether `x` is no operand, so that an operator should leave it to the class of `x`."""
    cls = type(x)
    if isinstance(x, (Tensor, list, tuple, range, *SCALARS)):
        return False
    is_array = any(hasattr(cls, name) for name in _PROTOCOLS) or "pyopencl" in cls.__module__
    return not is_array or getattr(cls, "__array_ufunc__", True) is None


def _compares_by_identity(cls: Any) -> bool:
    return cls.__eq__ is object.__eq__ and not hasattr(cls, "__array_ufunc__")


class Ufunc(Elementwise):
    """A function of each element, with the types, the keywords and the methods of NumPy's ufunc `like`.

    `operator` is Python's name for it, if it has one.
    """

    def __init__(self, like: np.ufunc, operation: Operation, doc: str, operator: str = "") -> None:
        super().__init__(operation, functools.partial(_resolve, like), like.__name__, like.nout)
        self.__qualname__, self.__module__, self.__doc__ = like.__name__, "ruda.array", doc
        self.nin, self.nargs, self.identity = like.nin, like.nargs, like.identity
        self._like, self._operator, self._ruda_fingerprint = like, operator, (Ufunc, like)

    @property
    def __signature__(self) -> inspect.Signature:
        each = inspect.Parameter
        parameters = [each(name, each.POSITIONAL_ONLY) for name in (("x",), ("x1", "x2"))[self.nin - 1]]
        parameters.append(each("out", each.POSITIONAL_OR_KEYWORD, default=None))
        return inspect.Signature(parameters + [each(k, each.KEYWORD_ONLY, default=v) for k, v in _KEYWORDS.items()])

    def __repr__(self) -> str:
        return f"<ruda.array ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *operands: Any, **options: Any) -> Any:
        if not options and len(operands) == self.nin:
            a, b = operands[0], operands[-1]
            if self.nin == 1 and type(a) is Array:
                return apply(promotion(self, (Array,)), operands)
            if (type(a) is Array and type(b) in USUAL_CLASSES) or (type(b) is Array and type(a) in USUAL_CLASSES):
                return apply_binary(promotion(self, (type(a), type(b)), False), a, b)
            if self.nout == 1 and isinstance(a, SCALARS) and isinstance(b, SCALARS):
                # The host computes it once, in place of a kernel for each element that it meets.
                return taken(self._on_host(operands))
        return self._run(operands[: self.nin], **self._options(operands, options))

    def _on_host(self, numbers: Sequence[Any]) -> Any:
        try:
            return self._like(*numbers)
        except TypeError:
            raise DTypeError(f"{self.__name__}: cannot take {' and '.join(map(repr, numbers))}") from None

    def _options(self, operands: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
        name, outs = self.__name__, operands[self.nin :]
        if not self.nin <= len(operands) <= self.nargs:
            raise TypeError(f"{name}: takes {self.nin} to {self.nargs} positional arguments, got {len(operands)}")
        if unknown := options.keys() - {"out", *_KEYWORDS}:
            raise TypeError(f"{name}: got an unexpected keyword argument {unknown.pop()!r}")
        for keyword in _UNSUPPORTED:
            if options.pop(keyword, _KEYWORDS[keyword]) != _KEYWORDS[keyword]:
                raise OptionError(f"{name}: {keyword} can only be {_KEYWORDS[keyword]!r}")
        if outs and "out" in options:
            raise TypeError(f"{name}: out is given both by position and by keyword")
        return options | {"out": (*outs, *[None] * (self.nout - len(outs)))} if outs else options

    def _of_two(self, array: Array, a: Any, b: Any, in_place: bool = False) -> Any:
        """For the operators of `array`, which is `a` or `b`."""
        if type(a) in USUAL_CLASSES and type(b) in USUAL_CLASSES:
            return apply_binary(promotion(self, (type(a), type(b)), in_place), a, b, in_place)
        other = b if a is array else a
        if is_foreign(other):
            is_opaque = other is None or isinstance(other, str | bytes) or _compares_by_identity(type(other))
            if is_opaque and self._operator in ("eq", "ne"):
                return xp.full_like(array, self._operator == "ne", dtype=bool_)
            return NotImplemented
        if other is a and not isinstance(a, (Tensor, *SCALARS)):
            refuse_rebinding(a, self._operator, sys._getframe(1).f_back)
        return self._run((a, b), a if in_place else None)

    def _result_type(self, *dtypes: DType) -> DType:
        return promotion(self, (Array,) * self.nin).signature([dense((), dtype) for dtype in dtypes]).outputs[0]

    def _of_two_only(self, method: str) -> None:
        if self.nin != 2:
            raise OptionError(f"{self.__name__}.{method}: needs a function of two operands")

    def outer(self, A: ArrayLike, B: ArrayLike, /, **options: Any) -> Any:
        """The function of each element of `A` with each of `B`, in the shape `A.shape + B.shape`."""
        self._of_two_only("outer")
        a, b = arrays(A, B)
        return self(a[(..., *[None] * b.ndim)], b, **options)

    def reduce(
        self,
        array: ArrayLike,
        /,
        axis: int | Sequence[int] | None = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: ArrayLike = True,
    ) -> Array:
        """The elements over `axis` combined into one, for a function that is associative."""
        self._of_two_only("reduce")
        return _folds.reduce(self, array, axis, dtype=dtype, out=out, keepdims=keepdims, initial=initial, where=where)

    def accumulate(self, array: ArrayLike, /, axis: int = 0, dtype: Any = None, out: Any = None) -> Array:
        """The running combination along `axis`, for a function that is associative."""
        self._of_two_only("accumulate")
        return _folds.accumulate(self, array, axis, dtype, out)

    def at(self, a: Array, indices: Any, b: ArrayLike = None, /) -> None:
        """`a[indices] = function(a[indices], b)`, in which an index counts as often as it appears.

        It is there for `add`, `subtract`, `multiply`, `minimum` and `maximum`.
        """
        _folds.at(self, a, indices, b)
