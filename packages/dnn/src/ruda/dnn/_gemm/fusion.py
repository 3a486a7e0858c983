"""What is fused into a matrix product: addends, an activation, and the map that a graph puts after it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ruda.core import OptionError
from ruda.core.dtypes import DType, compute_type, float32, float64
from ruda.kernels.dsl import Formula, Value
from ruda.kernels.skeletons.map import FusedMap
from ruda.prim import ACTIVATIONS

Activation: TypeAlias = str | Callable[[Value], Any] | None


@dataclass(frozen=True)
class AddThenActivate:
    """`activation(total + addends)`."""

    activation: Callable[[Value], Value] | None = None

    def __call__(self, total: Value, *addends: Value) -> Value:
        for addend in addends:
            total = total + addend
        return total if self.activation is None else self.activation(total)

    def cost_class(self, dtype: DType) -> int:
        """Activations of one class take about as long."""
        return 0 if self.activation is None else Formula(self.activation, [dtype]).steps.bit_length()


@dataclass(frozen=True)
class ThenMap:
    """`formula(first(total, *addends), *operands)` in `dtype`. Of the values after `total`, the last are `operands`."""

    first: AddThenActivate
    formula: Callable[..., Value]
    operands: int
    dtype: DType

    def __call__(self, total: Value, *values: Value) -> Value:
        addends = len(values) - self.operands
        return self.formula(self.first(total, *values[:addends]).astype(self.dtype), *values[addends:])

    def cost_class(self, dtype: DType) -> int:
        """Formulas of one class take about as long."""
        return Formula(self, [dtype] + [self.dtype] * self.operands, several=True).steps.bit_length()


# The formula of a product's epilogue. It takes the sum, the addends and then the operands of a `FusedMap`.
Fusion: TypeAlias = AddThenActivate | ThenMap


def followed_by(first: AddThenActivate, epilogue: FusedMap | None) -> Fusion:
    """`first`, and then `epilogue`, whose operands go after the addends."""
    if epilogue is None:
        return first
    return ThenMap(first, epilogue.formula, len(epilogue.operands), compute_type(epilogue.dtype))


_NAMED = {None: AddThenActivate()} | {name: AddThenActivate(op.formula) for name, op in ACTIVATIONS.items()}


def fused(operator: str, activation: Activation, dtype: DType) -> AddThenActivate:
    if callable(activation):
        return AddThenActivate(Formula(activation, [float64 if dtype == float64 else float32]))
    if not isinstance(activation, str | None) or activation not in _NAMED:
        names = ", ".join(f'"{name}"' for name in ACTIVATIONS)
        raise OptionError(f"{operator}: activation must be {names}, a formula or None; got {activation!r}")
    return _NAMED[activation]
