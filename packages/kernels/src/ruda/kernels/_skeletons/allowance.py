"""How much scratch memory a plan may take before it must work in slices."""

import math

from ruda.core import Metadata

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
