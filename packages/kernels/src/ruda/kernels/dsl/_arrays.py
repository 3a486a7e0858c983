"""The arrays of a user's kernel: their sizes and strides as hidden arguments, and what each launch must give."""

from __future__ import annotations

import os
from collections.abc import Hashable

from ruda.core import OptionError, ShapeError
from ruda.core.dtypes import int64
from ruda.core.metadata import extent, is_dense
from ruda.kernels._ir import Node, Type, walk
from ruda.kernels._runtime.faults import RECORD, BadIndexError
from ruda.kernels.dsl._subscripts import Lowering, Span
from ruda.kernels.dsl._trace import Axes, Trace
from ruda.kernels.dsl._values import Value
from ruda.kernels.plan import Array, Call, Ref, Scalar
from ruda.kernels.plan._data import Check


def wants_checks(asked: bool | None) -> bool | None:
    """Whether a kernel is checked. With None, it is if it uses shapes."""
    setting = os.environ.get("RUDA_CHECK_BOUNDS", "").strip()
    if setting not in ("", "0", "1"):
        raise OptionError(f"RUDA_CHECK_BOUNDS must be 0, 1 or unset, got {setting!r}")
    return (setting == "1" or bool(asked)) if setting else asked


def _measure(x: Ref, what: str, axis: int) -> int:
    if what == "size":
        return x.shape[axis]
    if what == "stride":
        # One that is never applied may be too large for the type of the indices.
        return x.strides[axis] if x.shape[axis] > 1 and x.size else 0
    low, high = extent(x)
    return x.offset - low if what == "start" else high - low


class Arrays:
    """Those of one trace. Only the measures that the kernel reads become arguments."""

    def __init__(self, kernel: str, trace: Trace) -> None:
        trace.sites = {}
        self._kernel, self._trace = kernel, trace
        # Each pointer, and the parameter of the Python function that it is, or is part of.
        self._owners: dict[Node, str] = {}
        self._spans: dict[Node, Span] = {}
        self._measures: list[Node] = []

    def add(self, pointer: Node, owner: str, ndim: int, is_raw: bool) -> None:
        """Take in the next of the kernel's pointers."""

        def measure(what: str, axis: int = 0) -> Value:
            type = Type(self._trace.index_type if what in ("size", "stride") else int64)
            node = Node("parameter", type, attr=(len(self._owners), what, axis), name=f"{pointer.name}_{what}_{axis}")
            node.nonnegative = what != "stride"
            self._measures.append(node)
            return Value(node)

        shape, strides = (tuple(measure(what, axis) for axis in range(ndim)) for what in ("size", "stride"))
        self._trace.axes[pointer] = Axes(shape, strides, is_raw)
        self._spans[pointer] = Span(measure("start"), measure("length"))
        self._owners[pointer] = owner

    def finish(self, checked: bool | None) -> list[Node]:
        """Make offsets of the subscripts, and add any checks. It gives the parameters that follow the visible ones."""
        trace = self._trace
        is_checked = trace.uses_shapes if checked is None else checked
        self._lowering = lowering = Lowering(self._kernel, trace, self._spans if is_checked else None)
        lowering.visit(trace.block)
        used = {arg for node in walk(trace.block) for arg in node.args}
        self._measures = [node for node in self._measures if node in used]
        return [lowering.record] * bool(lowering.messages) + self._measures

    def outline(self) -> Hashable:
        """What may differ between traces that give the same code."""
        lowering = self._lowering
        uses = tuple((lowering.flat.get(pointer), lowering.bare.get(pointer)) for pointer in self._owners)
        return self._trace.uses_shapes, uses, tuple(lowering.messages)

    def completed(self, call: Call, in_operator: bool) -> Call:
        """`call` with its hidden arguments. It raises for a view that the kernel would take wrong elements of."""
        for pointer, x in zip(self._owners, call.refs, strict=True):
            if not (is_dense(x) or self._trace.axes[pointer].is_raw):
                self._check_view(pointer, x, in_operator)
        measures = [Scalar.of(_measure(call.refs[x.attr[0]], *x.attr[1:]), x.type.dtype) for x in self._measures]
        call = call._replace(scalars=(*call.scalars, *measures))
        if not self._lowering.messages:
            return call
        record = Array(RECORD, check=Check(tuple(self._lowering.messages), BadIndexError, ()))
        return call._replace(refs=(*call.refs, Ref.of(record)))

    def _check_view(self, pointer: Node, x: Ref, in_operator: bool) -> None:
        site = self._lowering.flat.get(pointer)
        if in_operator:
            # An operator's kernels apply strides unasked. So in one that uses shapes too, `x[i]` may mean either.
            site = (site or self._lowering.bare.get(pointer)) if self._trace.uses_shapes else None
        if site is not None:
            raise ShapeError(
                f"{self._kernel}: {pointer.name} is not contiguous (shape {x.shape}, strides {x.strides}), but "
                f"{site.file}:{site.line} gives it a flat index. Give an index for each axis, as in "
                f"{pointer.name}[{'i,' if x.ndim == 1 else 'i, j'}]; or pass a copy made by .contiguous(), and assign "
                "it back if the kernel writes it; or, if the kernel applies the strides itself, declare "
                f'@kernel(strided=["{self._owners[pointer]}"])'
            )
