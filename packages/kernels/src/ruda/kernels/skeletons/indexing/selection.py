"""What gathering and scattering share: an array of the elements that some indices pick from another."""

from __future__ import annotations

from typing import NamedTuple

from ruda.core.metadata import narrow, with_axis
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.streams import as_parts


class Selector(NamedTuple):
    """Indices along one axis, which has `size` and `stride`. `complaint` describes one that is out of range.

    `indices` have the selection's shape. `given` are the same before they were broadcast along its other axes.
    Without a `record`, a bad index is not reported.
    """

    indices: Ref
    size: int
    stride: int
    complaint: str
    given: Ref
    record: Ref | None = None


class Selection(NamedTuple):
    """Element `c` lies in `array` at `dot(c, strides)`, plus `indices[c] * stride` for each selector."""

    array: Ref
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    selectors: tuple[Selector, ...]

    def checked(self, plan: Builder, *spoils: Ref) -> Selection:
        """With a record for each selector's bad indices, which also spoil these arrays."""
        selectors = (each._replace(record=plan.check(each.complaint, spoils=spoils)) for each in self.selectors)
        return self._replace(selectors=tuple(selectors))

    def narrowed(self, axis: int, span: range) -> Selection:
        """Only a span of one axis."""
        selectors = tuple(each._replace(indices=narrow(each.indices, [axis], [span])) for each in self.selectors)
        shape = (*self.shape[:axis], len(span), *self.shape[axis + 1 :])
        return Selection(self.array.shifted(span.start * self.strides[axis]), shape, self.strides, selectors)

    def in_parts(self) -> Selection:
        """Of a complex array, the same selection as real numbers, with a last axis for the two parts."""
        shape = (*self.shape, 2)
        selectors = tuple(
            each._replace(
                indices=with_axis(each.indices, len(self.shape))._replace(shape=shape), stride=2 * each.stride
            )
            for each in self.selectors
        )
        return Selection(as_parts(self.array), shape, (*(2 * stride for stride in self.strides), 1), selectors)
