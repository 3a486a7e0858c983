"""Work that goes in slices, so that its scratch memory stays small."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ruda.core import Metadata
from ruda.kernels.skeletons.axes import ceil_div

# Operators promise to stay within twice this much beyond the size of their operands and results.
SPARE_BYTES = 2**25


def scratch_allowance(*layouts: Metadata | None) -> int:
    """In bytes, for these operands and results. An element that a view repeats counts once."""
    sizes = (
        math.prod(length for length, stride in zip(x.shape, x.strides, strict=True) if stride) * x.dtype.itemsize
        for x in layouts
        if x is not None
    )
    return SPARE_BYTES + sum(sizes)


def boxes(shape: Sequence[int], most: int) -> Iterator[tuple[range, ...]]:
    """Cut a row-major array into nearly equal, unbroken parts of at most `most` elements, the largest first.

    Each is a range for each axis, as `ruda.core.metadata.narrow` takes them.
    """
    sides: list[int] = []
    left = max(most, 1)
    for length in reversed(shape):
        sides.insert(0, ceil_div(length, ceil_div(length, left)))
        left = max(left // length, 1)
    cuts = ([range(at, min(at + side, n)) for at in range(0, n, side)] for n, side in zip(shape, sides, strict=True))
    return itertools.product(*cuts)
