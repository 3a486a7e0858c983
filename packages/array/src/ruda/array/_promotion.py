"""Runs a formula of each element in the types that NumPy would choose. They are worked out once, for a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from ruda.array._array import Array
from ruda.array._operands import check_casting, chosen_type, runtime_of, taken, wrapped
from ruda.core import DTypeError, Metadata, OptionError
from ruda.core.dtypes import COMPLEX_PART, SCALARS, DType, as_dtype, bool_, category, compute_type, int64
from ruda.core.numbers import converted
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.complex import Complex, as_number, cast
from ruda.kernels.elementwise import ANY, NUMBER_CLASSES, Described, Operation, Signature, apply

# An operand's type. That of one of Python's numbers is its class, which lends only its kind to a promotion.
Given: TypeAlias = DType | type
# From the operands' types and the `dtype` that was asked for, to the types of a formula's inputs and then its results.
Resolve: TypeAlias = Callable[[Sequence[Given], DType | None, str], Sequence[DType]]

# A warm call on operands of these has nothing to convert.
USUAL_CLASSES = NUMBER_CLASSES | {Array}
_WEAK: tuple[Given, ...] = (bool_, int, float, complex)


def joint_type(*given: Given) -> DType:
    """`numpy.result_type`."""
    return np.result_type(*(x() if isinstance(x, type) else x for x in given))


def one_type(given: Sequence[Given], dtype: DType | None, casting: Any) -> list[DType]:
    """The `Resolve` of a function whose operands and result all have one type."""
    if dtype is None:
        dtype = joint_type(*given)
    elif not all(np.can_cast(joint_type(dtype, x) if isinstance(x, type) else x, dtype, casting) for x in given):
        raise TypeError
    return [dtype] * (len(given) + 1)


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


@dataclass(frozen=True)
class _Stored:
    """`formula`, whose results are of the types `gives`. If `is_masked`, a mask and the outputs follow its operands."""

    formula: Callable[..., Any]
    gives: tuple[DType, ...]
    is_masked: bool

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        count = len(values) - (1 + len(self.gives)) * self.is_masked
        returned = self.formula(*values[:count])
        pairs = zip(_as_tuple(returned), self.gives, strict=True)
        results = tuple(as_number(x) if category(dtype) >= 2 else cast(x, dtype) for x, dtype in pairs)
        if not self.is_masked:
            return results
        mask, *olds = values[count:]
        return tuple(where(mask, cast(new, old.dtype), old) for new, old in zip(results, olds, strict=True))


@dataclass(frozen=True, eq=False)
class _Promotion:
    """A `Rule` for one kind of call. `classes` are the operands'; `outs` has a dtype or None for each result, if any.

    `in_place` stands for an output that is the first operand.
    """

    function: Elementwise
    classes: tuple[type, ...]
    in_place: bool = False
    outs: tuple[DType | None, ...] = ()
    dtype: DType | None = None
    casting: str = "same_kind"
    is_masked: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    def _given(self, x: Any, cls: type) -> Given:
        if isinstance(x, Metadata):
            return x.dtype
        return as_dtype(cls, self.name) if issubclass(cls, np.generic) else _WEAK[category(x.dtype)]

    def _resolved(self, given: Sequence[Given]) -> list[DType]:
        operation, listed = self.function._operation, " and ".join(getattr(x, "__name__", str(x)) for x in given)
        try:
            dtypes = [as_dtype(x) for x in self.function._resolve(given, self.dtype, self.casting)]
        except TypeError:
            asked = "" if self.dtype is None else f" with dtype={self.dtype}"
            asked += "" if self.casting == "same_kind" and not asked else f" under casting={self.casting!r}"
            raise DTypeError(f"{self.name}: cannot take {listed}{asked}") from None
        if dtypes[0] in COMPLEX_PART and not (operation.on_complex or operation.conditions or 3 in operation.takes):
            raise DTypeError(f"{self.name}: cannot take {listed}")
        for own, dtype in zip(given, dtypes, strict=False):
            self._check_keeps_parts(np.dtype(own), dtype)
        return dtypes

    def _check_keeps_parts(self, source: DType, target: DType) -> None:
        if source in COMPLEX_PART and category(target) in (1, 2):
            raise DTypeError(f"{self.name}: {source} to {target} would lose the imaginary part; take .real first")

    def _stored_as(self, result: DType, out: DType | None) -> DType:
        if out is None:
            return result
        if not np.can_cast(result, out, self.casting):  # type: ignore[arg-type]
            raise DTypeError(
                f"{self.name}: the result is {result}, which casting={self.casting!r} cannot store in {out}"
            )
        self._check_keeps_parts(result, out)
        return out if self.is_masked or category(out) < category(result) else result

    def signature(self, operands: Described) -> Signature:
        operation, count = self.function._operation, len(self.classes)
        given = list(map(self._given, operands, self.classes))
        dtypes = self._resolved(given)
        inputs, results = dtypes[:count], tuple(dtypes[count:])
        formula = operation.formula_for(inputs[min(operation.conditions, count - 1)], operands[:count])
        inputs[: operation.conditions] = [bool_] * operation.conditions
        compares = operation.gives == "bool" and count == 2 and not self.is_masked
        if operation.gives == "bool" and any(x is int for x in given) and category(inputs[0]) == 1:
            # The number may lie outside the array's range.
            inputs = [int64 if dtype.itemsize < 8 else dtype for dtype in inputs]
        outs = (operands[0].dtype,) if self.in_place else self.outs or (None,) * len(results)
        outputs = tuple(map(self._stored_as, results, outs))
        if self.is_masked or outputs != results:
            formula = _Stored(formula, results, self.is_masked)
        if self.is_masked:
            inputs += [bool_, *map(compute_type, outputs)]
        narrows = self.dtype is None
        return Signature(formula, tuple(inputs), outputs, len(outputs) > 1, compares, saturates=True, narrows=narrows)


# One object for each kind of call, since plans know a rule by its identity.
promotion: Callable[..., _Promotion] = functools.cache(_Promotion)


def _operand(x: Any, others: Sequence[Any]) -> Any:
    """Numbers stay on the host, and so does a 0-d array of NumPy's, as the number that it holds."""
    if type(x) is np.ndarray and not x.ndim and x.dtype.kind in "biufc":
        return x[()]
    return x if type(x) is Array or isinstance(x, SCALARS) else taken(x, None, runtime_of(*others))


def _without_numpy(number: Any, name: str) -> Any:
    """As one of Python's, which never becomes an upload. Under `jit` it may stand in for a number that varies."""
    if not isinstance(number, np.generic):
        return number
    return converted((bool, int, float, complex)[category(as_dtype(number.dtype, name))], number)


class Elementwise:
    """`operation`, in the types that `resolve` gives. Operands broadcast, and numbers among them cause no compile."""

    # No formula of a user's is behind one, so `jit` need not keep a spare plan in case that changes.
    _ruda_is_fixed = True

    def __init__(self, operation: Operation, resolve: Resolve, name: str | None = None, nout: int = 1) -> None:
        self.__name__, self.nout = name or operation.name, nout
        self._operation, self._resolve = operation, resolve

    def _outputs(self, out: Any) -> tuple[Any, ...]:
        outs = () if out is None or out is ... else out if isinstance(out, tuple) else (out,)
        if outs and len(outs) != self.nout:
            raise OptionError(f"{self.__name__}: out needs an entry for each of {self.nout} results, got {len(outs)}")
        for x in outs:
            if not (x is None or isinstance(x, Tensor)):
                raise DTypeError(
                    f"{self.__name__}: out must be an Array, not {type(x).__name__}. To update data on the host, "
                    "download the operand first with np.asarray(x) or x.numpy()"
                )
        return outs if any(x is not None for x in outs) else ()

    def _mask(self, where: Any, others: Sequence[Any]) -> Any:
        mask = _operand(where, others)
        if isinstance(mask, Tensor) and mask.dtype != bool_:
            raise DTypeError(f"{self.__name__}: where must be of bools, got {mask.dtype}")
        return mask

    def _run(
        self, operands: Sequence[Any], out: Any = None, where: Any = True, dtype: Any = None, casting: str = "same_kind"
    ) -> Array:
        """The result, or a tuple of several. Inside a formula it has the kernel language's promotion."""
        classes = tuple(map(type, operands))
        is_plain = where is True and dtype is None and casting == "same_kind"
        if is_plain and Array in classes and USUAL_CLASSES.issuperset(classes):
            if out is None:
                return apply(promotion(self, classes), operands)  # type: ignore[no-any-return]
            if type(out) is Array and self.nout == 1:
                return apply(promotion(self, classes, False, (out.dtype,)), operands, out)  # type: ignore[no-any-return]
        if any(isinstance(x, Value | Complex) for x in operands):
            if where is not True or dtype is not None:
                raise OptionError(f"{self.__name__}: in a formula it takes no where and no dtype")
            return apply(self._operation, operands, out)  # type: ignore[no-any-return]
        check_casting(self.__name__, casting)
        outs = self._outputs(out)
        everything = (*operands, *outs, where)
        wanted = None if dtype is None else chosen_type(dtype, runtime_of(*everything), self.__name__)
        given = [_operand(x, everything) for x in operands]
        classes = tuple(x.__class__ for x in given)
        if where is not True:
            mask = self._mask(where, everything)
            if not outs or any(x is None for x in outs):
                # What NumPy would leave unset is computed too.
                computed = _as_tuple(self._run(given, None, True, dtype, casting))
                outs = tuple(_BROADCAST._run((new, mask)) if x is None else x for new, x in zip_longest(computed, outs))
            given += [mask, *outs]
        stored = tuple(None if x is None else x.dtype for x in outs)
        rule = promotion(self, classes, False, stored, wanted, casting, where is not True)
        returned = _as_tuple(apply(rule, [_without_numpy(x, self.__name__) for x in given], outs or None))
        results = tuple(wrapped(new) if x is None else x for new, x in zip_longest(returned, outs))
        return results if self.nout > 1 else results[0]  # type: ignore[return-value]


def _as_first(given: Sequence[Given], *_: Any) -> list[DType]:
    return [*map(joint_type, given), joint_type(given[0])]


_BROADCAST = Elementwise(Operation("copy", lambda x, *_: x, ANY), _as_first)
