"""What a plan is made of. Nothing here compiles, allocates or runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.numbers import scalar_converter
from ruda.kernels._ir import Function, Triple
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES, DeviceArray
from ruda.kernels._runtime.faults import DeferredError
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.tensor_maps import TensorMap


class Check(NamedTuple):
    """The error that a kernel's report becomes, and the arrays that it spoils though the kernel does not write them.

    If there is a `caller`, the error names that in place of the operator.
    """

    message: str | tuple[str, ...]
    kind: type[DeferredError]
    spoils: tuple[Array, ...]
    caller: str = ""


class Computed(NamedTuple):
    """The elements of an array that is never stored: `formula` of those of `inputs`, which have its shape."""

    formula: Callable[..., Any]
    inputs: tuple[Ref, ...]


@dataclass(frozen=True, eq=False)
class Array:
    """A piece of memory that a plan knows only by its layout.

    It is a constant if it has `data`, and a record of bad values if it has a `check`. Any other is an operand if a plan
    lists it among its inputs, a result if the plan returns it, and otherwise scratch. A graph may give an operator
    one that is `computed`, if all that reads it is a skeleton that takes a prologue.
    """

    layout: Metadata
    data: DeviceArray | None = None
    check: Check | None = None
    computed: Computed | None = None


class Ref(Metadata):
    """A view of an `Array`. `_replace`, and the functions of `ruda.core.metadata`, give other views of that array.

    Of an operand's own offset a plan knows only the remainder by 16. So `offset` tells a view's alignment and its
    distance from other views, and may be negative.
    """

    array: Array

    @classmethod
    def of(cls, array: Array, layout: Metadata | None = None) -> Self:
        """A view of all of `array`, or the one at `layout`."""
        ref = cls(*(array.layout if layout is None else layout))
        ref.array = array
        return ref

    @classmethod
    def new(cls, layout: Metadata) -> Self:
        """All of an array that nothing else refers to."""
        return cls.of(Array(Metadata(*layout)))

    @property
    def layout(self) -> Metadata:
        """Without the array, and with only the alignment of the offset: what two views that are alike share."""
        return Metadata(self.shape, self.strides, self.offset % ALIGNMENT_CLASSES, self.dtype)

    def view(self, layout: Metadata) -> Self:
        """The same memory at `layout`, whose offset counts as this view's does."""
        return self.of(self.array, layout)

    def shifted(self, elements: int) -> Self:
        """The view that starts so many elements later."""
        return self._replace(offset=self.offset + elements)

    def _replace(self, /, **fields: Any) -> Self:
        return self.of(self.array, Metadata(*self)._replace(**fields))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and other.array is self.array and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.array, *self))


# Annotations for an operator's operands that it writes: every element of an `Out`, and any of an `InOut`.
Out: TypeAlias = Annotated[Ref, "overwritten"]
InOut: TypeAlias = Annotated[Ref, "updated"]


def _same(number: Any) -> Any:
    return number


class Scalar(NamedTuple):
    """A number of a kernel: `convert` of the one that each call gives at `source`, or else `value`."""

    dtype: DType
    source: int | None = None
    convert: Callable[[Any], Any] = _same
    value: Any = None

    @staticmethod
    def of(value: Any, dtype: DType) -> Scalar:
        """The same number at every call."""
        return Scalar(dtype, value=value)

    def map(self, function: Callable[[Any], Any], dtype: DType | None = None) -> Scalar:
        """`function` of this number. It runs on the host, and may raise, before a call launches anything."""
        dtype, earlier = self.dtype if dtype is None else dtype, self.convert
        if self.source is None:
            return Scalar.of(function(self.value), dtype)
        if earlier is _same or function is _same:
            return Scalar(dtype, self.source, function if earlier is _same else earlier)
        return Scalar(dtype, self.source, lambda number: function(earlier(number)))

    def to(self, dtype: DType, operator: str) -> Scalar:
        """As `dtype`. A number that does not fit it is an error, which names `operator`."""
        return self.map(scalar_converter(dtype, operator), dtype)


class Call(NamedTuple):
    """One launch of a traced kernel: a view for each of its pointers, and its scalars.

    `work` is a rough count of multiply-adds, which decides how the launch is split, sent and waited for.
    """

    kernel: Function
    grid: Triple
    refs: tuple[Ref, ...]
    scalars: tuple[Scalar, ...]
    work: float
    tensor_maps: tuple[tuple[TensorMap, Ref], ...] = ()

    @property
    def writes(self) -> tuple[Ref, ...]:
        """The views that the kernel stores through."""
        return tuple(self.refs[position] for position in self.kernel.written)

    def _rebound(self, ref: Callable[[Ref], Ref], scalar: Callable[[Scalar], Scalar]) -> Call:
        """The same launch, with what `ref` gives for each of its views and `scalar` for each of its numbers."""
        maps = tuple((each, ref(view)) for each, view in self.tensor_maps)
        return self._replace(
            refs=tuple(map(ref, self.refs)), scalars=tuple(map(scalar, self.scalars)), tensor_maps=maps
        )


class Plan(NamedTuple):
    """The launches that compute `results` from `inputs`, in order.

    `unused` are the scalars of launches that had no work. They too must fit their types. `prepared` is the scratch
    that a graph should keep from call to call, if it can.
    """

    runtime: Runtime
    inputs: tuple[Array, ...]
    results: tuple[Ref, ...]
    calls: tuple[Call, ...]
    unused: tuple[Scalar, ...] = ()
    prepared: frozenset[Array] = frozenset()

    def arrays(self) -> list[Array]:
        """Every array, each once: the inputs first."""
        refs = (*self.results, *(ref for call in self.calls for ref in call.refs))
        found = dict.fromkeys((*self.inputs, *(ref.array for ref in refs)))
        spoiled = (array for each in found if each.check for array in each.check.spoils)
        return list(found | dict.fromkeys(spoiled))
