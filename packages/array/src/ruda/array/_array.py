"""The `Array` class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ruda.array as xp
from ruda.kernels import Runtime, Tensor


def _forms(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator, with its reflected and its in-place form."""
    return (
        lambda self, other: getattr(xp, name)._of_two(self, self, other),
        lambda self, other: getattr(xp, name)._of_two(self, other, self),
        lambda self, other: getattr(xp, name)._of_two(self, self, other, True),
    )


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: getattr(xp, name)(self)


class Array(Tensor):
    """A `Tensor` with NumPy 2's promotion, methods and subscripts. Make one with `asarray`, `zeros` and their kin."""

    __slots__ = ("_tag",)

    @property
    def device(self) -> Runtime:
        return self.runtime

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return xp

    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("negative", "positive", "abs", "bitwise_invert"))
    __add__, __radd__, __iadd__ = _forms("add")
    __sub__, __rsub__, __isub__ = _forms("subtract")
    __mul__, __rmul__, __imul__ = _forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _forms("floor_divide")
    __mod__, __rmod__, __imod__ = _forms("remainder")
    __pow__, __rpow__, __ipow__ = _forms("pow")
    __lshift__, __rlshift__, __ilshift__ = _forms("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _forms("bitwise_right_shift")
    __xor__, __rxor__, __ixor__ = _forms("bitwise_xor")
    __and__, __rand__, __iand__ = _forms("bitwise_and")
    __or__, __ror__, __ior__ = _forms("bitwise_or")
    __lt__, __le__ = _forms("less")[0], _forms("less_equal")[0]
    __gt__, __ge__ = _forms("greater")[0], _forms("greater_equal")[0]
    __eq__, __ne__ = _forms("equal")[0], _forms("not_equal")[0]  # type: ignore[assignment]


ndarray = Array


def is_scalar(x: Any) -> bool:
    """Whether it stands for one of NumPy's scalars, which `+=` replaces. Any 0-d `Array` does, unless it is tagged."""
    return isinstance(x, Array) and not x.shape and not hasattr(x, "_tag")


def as_0d_array(x: Array) -> Array:
    """`x`, or for a scalar a view of it that is updated in place."""
    if not is_scalar(x):
        return x
    view = x.as_subclass(Array)
    view._tag = True
    return view
