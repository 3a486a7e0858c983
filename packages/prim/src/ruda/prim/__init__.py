"""Parallel primitives. Where the docs are silent, they behave like NumPy's.

Types promote as in PyTorch. Indexing and arranging take every dtype, and indices of any integer type.

The elementwise functions broadcast, take scalars, and keep the order of their operands' axes in memory. Given device
values, they become part of a kernel or a formula.

- `out` is a tensor or a device array that the result broadcasts to, of the result's category or a higher one. If it
  overlaps an operand, that operand is as if copied first.
- Integers wrap around. Division, roots, exponentials and angles give float32 from them.
- Arithmetic, `where`, `round`, `rint`, square roots, exponentials, logarithms, angles, equality and most tests take
  complex numbers. They follow NumPy on branch cuts and at infinities and NaNs, and overflow only if the result does.
- On a CPU, float32 `exp`, `expm1`, `log`, `log1p`, `log2`, `sin`, `cos`, `tanh` and `erf` are within 3 units in the
  last place, and `tan` and `power` within 5. The common float64 ones are within 2, and `tan` within 4. The rest are
  as accurate as the driver's.

Reductions and scans accumulate half types in float32, in a fixed order. A float32 sum of 2^26 terms is within 1e-5 of
the sum of their sizes, and `var` loses no digits to a large mean. Of no elements, `min`, `max`, `argmin` and `argmax`
are a `ShapeError`, as is `vector_norm` with a negative or infinite `ord`.
"""

import lazy_loader as _lazy_loader

from ruda.core import __version__ as __version__
from ruda.core.pickling import forward_modules as _forward_modules

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_forward_modules(__name__, {"_prelu": "_elementwise.prelu"})
