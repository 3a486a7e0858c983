"""The numbers of a graph: constants, those that each call gives or draws, and what Python computes from them."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.kernels._runtime.array import DeviceArray

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def _text(number: Any) -> str:
    """As text, a NaN equals itself and the zeros differ."""
    return hex(number) if type(number) is int else repr(number)


class _Step(NamedTuple):
    """The number at `index` is `function` of those at `operands`."""

    target: int
    function: Callable[..., Any]
    operands: tuple[int, ...]
    is_guard: bool


class Numbers:
    """A table, in which a graph's `Scalar`s find their `source`. `values` are those of the call that was traced.

    A *guard* is a step whose result the traced function has acted on, so the graph is right only if it recurs.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.is_open = True
        self.variables: list[weakref.ref[Variable]] = []
        self._constants: dict[tuple[type, str], int] = {}
        self._given: list[int] = []
        self._varying: set[int] = set()
        self._drawn: set[int] = set()
        # Those that depend on a draw are apart, so that a call which fails another guard uses up no random numbers.
        self._steps: list[_Step] = []
        self._drawn_steps: list[_Step] = []
        self._is_unused = True

    def source(self, number: Any) -> int:
        """The index of a variable of this table, or else of a constant."""
        if type(number) is Variable:
            if number._numbers is self:
                return number._index
            number = number._pinned()
        key = type(number), _text(number)
        if key not in self._constants:
            self._constants[key] = len(self.values)
            self.values.append(number)
        return self._constants[key]

    def varies(self, source: int) -> bool:
        return source in self._varying

    @property
    def given_any(self) -> bool:
        return bool(self._given)

    def given(self, value: Any) -> Any:
        """A variable for the next of the numbers that each call gives."""
        self._given.append(len(self.values))
        return self._variable(value)

    def computed(self, function: Callable[..., Any], *operands: Any, is_guard: bool = False) -> Any:
        """`function(*operands)`, computed anew for each call. Without operands it is a draw."""
        sources = tuple(map(self.source, operands))
        value = self.tried(function, *sources)
        step = _Step(len(self.values), function, sources, is_guard)
        if sources and self._drawn.isdisjoint(sources):
            self._steps.append(step)
        else:
            self._drawn.add(step.target)
            self._drawn_steps.append(step)
        variable = self._variable(value)
        return value if is_guard else variable

    def tried(self, function: Callable[..., Any], *sources: int) -> Any:
        """`function` of the traced values. If it raises, they are pinned, since the caller may catch that and go on."""
        try:
            return function(*(self.values[source] for source in sources))
        except Exception:
            for source in self._varying.intersection(sources):
                self.computed(_text, Variable(self, source), is_guard=True)
            raise

    def _variable(self, value: Any) -> Variable:
        self._varying.add(len(self.values))
        self.values.append(value)
        variable = Variable(self, len(self.values) - 1)
        self.variables.append(weakref.ref(variable))
        return variable

    def evaluate(self, given: Sequence[Any]) -> list[Any] | None:
        """The table for a call, or None if the function would take another course with these numbers.

        The first call is the one that was traced, whose draws have been made.
        """
        if self._is_unused or not self._varying:
            self._is_unused = False
            return self.values
        return self._evaluated(given, (*self._steps, *self._drawn_steps))

    def without_draws(self, given: Sequence[Any]) -> list[Any]:
        """The table once more, for a call that `evaluate` has accepted. What is drawn keeps its traced value."""
        return self._evaluated(given, self._steps) or self.values

    def _evaluated(self, given: Sequence[Any], steps: Sequence[_Step]) -> list[Any] | None:
        values = self.values.copy()
        for index, value in zip(self._given, given, strict=True):
            values[index] = value
        for target, function, operands, is_guard in steps:
            try:
                value = function(*[values[source] for source in operands])
            except (ArithmeticError, ValueError, TypeError):
                return None
            if type(value) is not type(values[target]) or (is_guard and value != values[target]):
                return None
            values[target] = value
        return values


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False, is_guard: bool = False) -> Any:
    def method(self: Variable, *others: Any) -> Any:
        if any(
            isinstance(other, DeviceArray | str | None) or hasattr(type(other), "__torch_function__")
            for other in others
        ):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        if self._numbers.is_open and all(isinstance(other, _NUMBERS) for other in others):
            return self._numbers.computed(function, *operands, is_guard=is_guard)
        return function(*map(pinned, operands))

    return method


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, is_reflected=True)


def _on_value(function: Callable[..., Any]) -> Any:
    return lambda self, *others, **options: function(self._pinned(), *others, **options)


def _each(method: Callable[[Any], Any], *functions: Any) -> list[Any]:
    return list(map(method, functions))


class Variable:
    """Stands in for a Python number while a function is traced, and passes `isinstance` as that number.

    Arithmetic gives another variable, and a comparison a guard on its outcome. Any other use *pins* it, which is a
    guard on its value. It is no subclass of float, whose value `math.exp` would read unseen.
    """

    __slots__ = ("__weakref__", "_index", "_numbers")

    def __init__(self, numbers: Numbers, index: int) -> None:
        self._numbers, self._index = numbers, index

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._numbers.values[self._index])

    def _pinned(self) -> Any:
        if self._numbers.is_open:
            self._numbers.computed(_text, self, is_guard=True)
        return self._numbers.values[self._index]

    tolist = _pinned

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):
            return getattr(self._numbers.values[self._index], name)
        return getattr(self._pinned(), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_plain = method == "__call__" and not options and ufunc.nout == 1 and self._numbers.is_open
        if is_plain and all(isinstance(x, _NUMBERS) for x in inputs):
            is_test = all(signature.endswith(("?", "O")) for signature in ufunc.types)
            return self._numbers.computed(ufunc, *inputs, is_guard=is_test)
        return getattr(ufunc, method)(*map(pinned, inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self._pinned(),)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __neg__, __pos__, __abs__, __invert__ = _each(_arithmetic, operator.neg, operator.pos, abs, operator.invert)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__, __bool__ = (
        _arithmetic(getattr(operator, name), is_guard=True) for name in ("lt", "le", "gt", "ge", "eq", "ne", "truth")
    )
    __float__, __int__, __complex__, __index__ = _each(_on_value, float, int, complex, operator.index)
    __hash__, __repr__, __format__, __round__, __divmod__ = _each(_on_value, hash, repr, format, round, divmod)
    __array__ = _on_value(np.array)
    __rdivmod__ = _on_value(lambda value, other: divmod(other, value))
    __trunc__, __floor__, __ceil__, __str__ = _each(_on_value, int, math.floor, math.ceil, str)
    real, imag = (property(_arithmetic(operator.attrgetter(name))) for name in ("real", "imag"))

    def _ruda_convert(self, kind: Callable[[Any], Any]) -> Any:
        """For `ruda.core.numbers.converted`."""
        return self._numbers.computed(kind, self) if self._numbers.is_open else kind(self._pinned())


def pinned(x: Any) -> Any:
    """The value of a variable, on which the graph then depends. Anything else is left as it is."""
    return x._pinned() if type(x) is Variable else x
