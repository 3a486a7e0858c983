"""What gathering and scattering share: an array of the elements that some indices pick from another."""

from __future__ import annotations

from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.metadata import subscript, with_axis
from ruda.kernels.skeletons.streams import as_parts


class Selector(NamedTuple):
    """Indices along one axis, which has `size` and `stride`. `complaint` describes one that is out of range.

    `indices` have the selection's shape. `given` are the same before they were broadcast along its other axes.
    """

    indices: Metadata
    size: int
    stride: int
    complaint: str
    given: Metadata


class Selection(NamedTuple):
    """Element `c` lies in `array` at `dot(c, strides)`, plus `indices[c] * stride` for each selector."""

    array: Metadata
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    selectors: tuple[Selector, ...]

    def sliced(self, axis: int, start: int, stop: int) -> Selection:
        """The part between two places along one axis."""
        key = (*[slice(None)] * axis, slice(start, stop))
        selectors = tuple(each._replace(indices=subscript(each.indices, key)) for each in self.selectors)
        array = self.array._replace(offset=self.array.offset + start * self.strides[axis])
        return Selection(array, (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), self.strides, selectors)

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
