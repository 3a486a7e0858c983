"""What is fused into a matrix product: addends, and an activation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ruda.core import OptionError
from ruda.core.dtypes import DType, float32, float64
from ruda.kernels.dsl import Formula, Value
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


_NAMED = {None: AddThenActivate()} | {name: AddThenActivate(op.formula) for name, op in ACTIVATIONS.items()}


def fused(operator: str, activation: Activation, dtype: DType) -> AddThenActivate:
    if callable(activation):
        return AddThenActivate(Formula(activation, [float64 if dtype == float64 else float32]))
    if not isinstance(activation, str | None) or activation not in _NAMED:
        names = ", ".join(f'"{name}"' for name in ACTIVATIONS)
        raise OptionError(f"{operator}: activation must be {names}, a formula or None; got {activation!r}")
    return _NAMED[activation]
