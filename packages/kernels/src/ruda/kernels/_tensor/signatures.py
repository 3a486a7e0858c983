"""What an elementwise operator computes, and in which types, for the operands that it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ruda.core import DTypeError, Metadata
from ruda.core._dtypes import (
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
from ruda.kernels._skeletons.streams import Scalar
from ruda.kernels.dsl._complex import Number, as_number

Described: TypeAlias = Sequence[Metadata | Scalar]

BITS, INTEGER, ORDERED, REAL, FLOAT, NUMBERS, ANY = (0, 1), (1,), (0, 1, 2), (1, 2), (2,), (1, 2, 3), (0, 1, 2, 3)
_CATEGORY_NAMES = ("bool", "integer", "float", "complex")


class Signature(NamedTuple):
    """`formula` gets each operand as its type in `inputs`. With `is_tuple`, even one output comes in a tuple."""

    formula: Callable[..., Any]
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    is_tuple: bool = False


class Rule(Protocol):
    """An elementwise operator. It keys the cache of plans, so equal rules must compute the same."""

    @property
    def name(self) -> str: ...

    def signature(self, operands: Described) -> Signature: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Typed:
    """Casts a formula's operands on the way in, and its results on the way out."""

    signature: Signature

    def __call__(self, *values: Number) -> tuple[Number, ...]:
        formula, inputs, outputs, _ = self.signature
        results = formula(*(value.astype(compute_type(dtype)) for value, dtype in zip(values, inputs, strict=True)))
        pairs = zip(results if isinstance(results, tuple) else (results,), outputs, strict=True)
        return tuple(as_number(result).astype(compute_type(dtype)) for result, dtype in pairs)


def promoted(operator: str, operands: Described) -> DType:
    try:
        return result_type(*(x if isinstance(x, Metadata) else x.dtype.type(0) for x in operands))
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
    `on_scalar` for a float type whose last operand is a scalar.
    """

    name: str
    formula: Callable[..., Any]
    takes: tuple[int, ...] = ORDERED
    floats: bool = False
    gives: Literal["same", "bool", "real", "complex"] = "same"
    conditions: int = 0
    on_complex: Callable[..., Any] | None = None
    on_scalar: Callable[..., Any] | None = None

    def signature(self, operands: Described) -> Signature:
        values = operands[self.conditions :]
        dtype = promoted(self.name, [*values, Scalar(float64 if self.floats else bool_)])
        check_category(self.name, dtype, ANY if self.on_complex and dtype in COMPLEX_PART else self.takes)
        formula, has_scalar = self.formula, any(isinstance(x, Scalar) for x in values)
        if dtype in COMPLEX_PART:
            formula = self.on_complex or formula
        elif self.on_scalar and category(dtype) == 2 and isinstance(operands[-1], Scalar):
            formula = self.on_scalar
        # In a comparison, a scalar that is out of range must not wrap around into it; and a half-precision 0.1
        # equals the scalar 0.1, as it does in PyTorch and NumPy. Arithmetic keeps the scalar's precision.
        computed = dtype if self.gives == "bool" else compute_type(dtype)
        if self.gives == "bool" and has_scalar and category(dtype) == 1 and dtype.itemsize < 8:
            computed = int64
        return Signature(formula, (bool_,) * self.conditions + (computed,) * len(values), (_GIVES[self.gives](dtype),))
