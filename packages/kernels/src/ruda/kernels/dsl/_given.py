"""The arguments of `Kernel.launch`, split into what a plan depends on and the data that it runs on."""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, OptionError
from ruda.core.dtypes import COMPLEX_PART, as_dtype, bool_, compute_type, float64, int64
from ruda.core.numbers import scalar_converter
from ruda.kernels._runtime import interop
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels.dsl import arguments
from ruda.kernels.dsl._fingerprint import OpaqueError, fingerprint
from ruda.kernels.dsl._structs import leaves, map_leaves, members
from ruda.kernels.dsl._values import Value
from ruda.kernels.plan import Ref, Scalar

_NUMBERS = frozenset((int, float, bool))


class Binding(NamedTuple):
    """For one way to call a kernel: each parameter's name, the position of its value, and whether it is a `Value`.

    Positions count through the positional arguments, the keywords and the `defaults`.
    """

    kernel: str
    parameters: list[tuple[str, int, bool]]
    defaults: list[Any]

    @staticmethod
    def of(kernel: str, signature: inspect.Signature, positional: int, keywords: Sequence[str]) -> Binding:
        try:
            given = signature.bind(*range(positional), **dict(zip(keywords, itertools.count(positional)))).arguments
        except TypeError as error:
            raise OptionError(f"{kernel}: {error}") from None
        every = signature.parameters
        missing = [name for name in every if name not in given]
        positions = given | dict(zip(missing, itertools.count(len(given))))
        parameters = [
            (name, positions[name], each.annotation is Value or str(each.annotation).split(".")[-1] == "Value")
            for name, each in every.items()
        ]
        return Binding(kernel, parameters, [every[name].default for name in missing])


class Given:
    """`key` has all that a plan depends on, if it `is_keyed`. Ints below `narrow` in size share one."""

    __slots__ = ("_binding", "_is_foreign", "_narrow", "_values", "arrays", "is_keyed", "key", "numbers")

    def __init__(self, binding: Binding, values: Sequence[Any], narrow: int) -> None:
        self._binding, self._values, self._narrow = binding, values, narrow
        self.key: list[Any] = []
        self.arrays: list[DeviceArray] = []
        self.numbers: list[Any] = []
        self.is_keyed, self._is_foreign = True, False
        for _, position, is_value in binding.parameters:
            value = values[position]
            if is_value and (cls := value.__class__) in _NUMBERS:
                self.key.append((cls, cls is int and abs(value) >= narrow))
                self.numbers.append(value)
            else:
                self._add(value)
        if self._is_foreign:
            borrowed = iter(DeviceArray._borrow(binding.kernel, list(leaves(values))))
            Given.__init__(self, binding, map_leaves(lambda *_: next(borrowed), values, ""), narrow)

    def _add(self, value: Any) -> None:
        if isinstance(value, DeviceArray):
            self.key.append(value._layout)
            self.arrays.append(value)
        elif isinstance(value, np.generic):
            self.key.append((np.generic, type(value), None))
            self.numbers.append(value)
        elif type(value) is int or value is None:
            self.key.append(value)
        elif (parts := members(value)) is not None:
            others = [x for name, x in getattr(value, "__dict__", {}).items() if name not in parts]
            self._add_constant((type(value), len(parts), *others))
            for part in parts.values():
                self._add(part)
        elif isinstance(value, Value):
            self.is_keyed = False  # One from `arguments`, whose number is part of the plan.
        elif interop.backend_of(value):
            self._is_foreign = True
        else:
            self._add_constant(value)

    def _add_constant(self, value: Any) -> None:
        try:
            self.key.append((fingerprint(value),))
        except OpaqueError:
            self.is_keyed = False

    def described(self) -> tuple[dict[str, Any], list[Ref]]:
        """The arguments as a plan takes them, and a view for each of `arrays`."""
        kernel, sources = self._binding.kernel, itertools.count()
        inputs: list[Ref] = []

        def describe(leaf: Any, name: str) -> Any:
            if isinstance(leaf, DeviceArray | np.generic) and leaf.dtype in COMPLEX_PART:
                raise DTypeError(f"{kernel}: {name} is complex; pass its real and imag parts, which are strided")
            if isinstance(leaf, DeviceArray):
                inputs.append(Ref.new(leaf._layout))
                return arguments.pointer(inputs[-1])
            if isinstance(leaf, np.generic):
                dtype = compute_type(as_dtype(leaf.dtype, kernel))
                return arguments.scalar(Scalar(dtype, next(sources), operator.methodcaller("item")))
            if isinstance(leaf, np.ndarray):
                raise DTypeError(f"{kernel}: {name} is a NumPy array; upload it with asarray first")
            return leaf

        named = {}
        for name, position, is_value in self._binding.parameters:
            value = self._values[position]
            if not (is_value and value.__class__ in _NUMBERS):
                named[name] = map_leaves(describe, value, name)
            elif value.__class__ is int:
                number = Scalar(int64, next(sources), scalar_converter(int64, f"{kernel}: {name}"))
                named[name] = arguments.any_index(number, like=value)
            elif value.__class__ is float:
                named[name] = arguments.weak(Scalar(float64, next(sources)))
            else:
                named[name] = arguments.scalar(Scalar(bool_, next(sources)))
        return named, inputs
