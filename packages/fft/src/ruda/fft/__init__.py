"""Fast Fourier transforms of any length, with NumPy's conventions.

A result keeps the order of its operand's axes in memory. `out` needs the result's shape, and may be `x`. A NaN or an
infinity spoils only its own line. The relative error in the 2-norm is below 1e-6 in single precision and 1e-14 in
double, for prime lengths too. The gradient of `fft` is `ifft` of `grad`, and the other way round, with the norms
"backward" and "forward" exchanged.

Time grows as `n log n` for every length, and is least for those of `next_fast_len`. A prime factor above 13 on a GPU,
or 31 on a CPU, costs two transforms of about twice the length. A real transform of even length costs a complex one of
half that length. A few kernels serve every length on a CPU; a GPU compiles one for each. Their tables stay on the
device with the plans, and count in `runtime.stats().bytes_in_use`.
"""

import lazy_loader as _lazy_loader

from ruda.core import __version__ as __version__

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
