"""What gathering and scattering share: an array of the elements that some indices pick from another."""

from __future__ import annotations

from typing import NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import COMPLEX_PART
from ruda.core._metadata import with_axis


class Selector(NamedTuple):
    """Indices along one axis, which has `size` and `stride`. `complaint` describes one that is out of range."""

    indices: Metadata
    size: int
    stride: int
    complaint: str


class Selection(NamedTuple):
    """Element `c` lies in `array` at `dot(c, strides)`, plus `indices[c] * stride` for each selector."""

    array: Metadata
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    selectors: tuple[Selector, ...]

    def in_parts(self) -> Selection:
        """Of a complex array, the same selection as real numbers, with a last axis for the two parts."""
        shape = (*self.shape, 2)
        selectors = tuple(
            each._replace(
                indices=with_axis(each.indices, len(self.shape))._replace(shape=shape), stride=2 * each.stride
            )
            for each in self.selectors
        )
        return Selection(in_parts(self.array), shape, (*(2 * stride for stride in self.strides), 1), selectors)


def in_parts(layout: Metadata) -> Metadata:
    """A complex array as a real one with a last axis of two."""
    strides = (*(2 * stride for stride in layout.strides), 1)
    return Metadata((*layout.shape, 2), strides, 2 * layout.offset, COMPLEX_PART[layout.dtype])
