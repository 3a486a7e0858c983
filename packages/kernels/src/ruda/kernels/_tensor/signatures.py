"""What an elementwise operator computes, and in which types, for the operands that it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ruda.core import DTypeError, Metadata
from ruda.core.dtypes import (
    COMPLEX_PART,
    DType,
    bool_,
    category,
    complex64,
    complex128,
    compute_type,
    float64,
    int64,
    result_type,
)
from ruda.kernels.dsl.complex import Number, as_number
from ruda.kernels.plan import Scalar

Described: TypeAlias = Sequence[Metadata | Scalar]

BITS, INTEGER, ORDERED, REAL, FLOAT, NUMBERS, ANY = (0, 1), (1,), (0, 1, 2), (1, 2), (2,), (1, 2, 3), (0, 1, 2, 3)
_CATEGORY_NAMES = ("bool", "integer", "float", "complex")


class Signature(NamedTuple):
    """`formula` gets each operand as its type in `inputs`. With `is_tuple`, even one output comes in a tuple.

    A scalar that does not fit its type is an error, unless the operator only `compares` it, or `saturates` a float to
    an infinity. One that `narrows` has single precision for double on a device without float64, in place of an error.
    """

    formula: Callable[..., Any]
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    is_tuple: bool = False
    compares: bool = False
    saturates: bool = False
    narrows: bool = False


class Rule(Protocol):
    """An elementwise operator. It is an option of the plans that apply it."""

    @property
    def name(self) -> str: ...

    def signature(self, operands: Described) -> Signature: ...


@dataclass(frozen=True)
class Typed:
    """Casts a formula's operands on the way in, and its results on the way out."""

    signature: Signature

    def __call__(self, *values: Number) -> tuple[Number, ...]:
        formula, inputs, outputs, *_ = self.signature
        results = formula(*(value.astype(compute_type(dtype)) for value, dtype in zip(values, inputs, strict=True)))
        pairs = zip(results if isinstance(results, tuple) else (results,), outputs, strict=True)
        return tuple(as_number(result).astype(compute_type(dtype)) for result, dtype in pairs)


def promoted(operator: str, operands: Described) -> DType:
    try:
        return result_type(*(x if isinstance(x, Metadata) else x.dtype.type(0).item() for x in operands))
    except DTypeError as error:
        raise DTypeError(f"{operator}: {error}") from None


def check_category(operator: str, dtype: DType, takes: Sequence[int]) -> None:
    if category(dtype) not in takes:
        *others, last = (_CATEGORY_NAMES[number] for number in takes)
        raise DTypeError(f"{operator}: needs {', '.join(others)}{' or ' * bool(others)}{last} operands, got {dtype}")


def complex_type(part: DType) -> DType:
    return complex128 if part == float64 else complex64


_GIVES: dict[str, Callable[[DType], DType]] = {
    "same": lambda dtype: dtype,
    "bool": lambda dtype: bool_,
    "real": lambda dtype: COMPLEX_PART.get(dtype, dtype),
    "complex": complex_type,
}


@dataclass(frozen=True, eq=False)
class Operation:
    """`formula` gets its operands in their promoted type, whose category must be among `takes`.

    With `floats`, bools and integers become float32 first. The first few operands may be `conditions`, which
    arrive as bools and stay out of the promotion. `on_complex` replaces `formula` for complex operands, and
    `on_scalar` for a float type whose last operand is a scalar. One that `selects` gives one of its operands, so a
    scalar must fit the result's type, and not only the type that a half is computed in.
    """

    name: str
    formula: Callable[..., Any]
    takes: tuple[int, ...] = ORDERED
    floats: bool = False
    gives: Literal["same", "bool", "real", "complex"] = "same"
    conditions: int = 0
    on_complex: Callable[..., Any] | None = None
    on_scalar: Callable[..., Any] | None = None
    selects: bool = False

    def formula_for(self, dtype: DType, operands: Described) -> Callable[..., Any]:
        """The one for operands that have been promoted to `dtype`."""
        if dtype in COMPLEX_PART:
            return self.on_complex or self.formula
        is_scalar = category(dtype) == 2 and isinstance(operands[-1], Scalar)
        return self.on_scalar if self.on_scalar and is_scalar else self.formula

    def signature(self, operands: Described) -> Signature:
        values = operands[self.conditions :]
        dtype = promoted(self.name, [*values, Scalar(float64 if self.floats else bool_)])
        check_category(self.name, dtype, ANY if self.on_complex and dtype in COMPLEX_PART else self.takes)
        # A half-precision 0.1 equals the scalar 0.1, as it does in PyTorch and NumPy. Arithmetic keeps the scalar's
        # precision.
        compares = self.gives == "bool" and len(values) == 2
        computed = dtype if compares or self.selects else compute_type(dtype)
        # A scalar or a 0-d tensor that is out of range must not wrap around into it.
        may_overflow = any(isinstance(x, Scalar) or (not x.shape and x.dtype != dtype) for x in values)
        if compares and may_overflow and category(dtype) == 1 and dtype.itemsize < 8:
            computed = int64
        inputs = (bool_,) * self.conditions + (computed,) * len(values)
        return Signature(self.formula_for(dtype, operands), inputs, (_GIVES[self.gives](dtype),), compares=compares)
