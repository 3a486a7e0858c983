"""Neural-network operators. Where the docs are silent, they behave like `torch.nn.functional`.

A spatial option takes an int, or one for each axis. A flag is True or False, and `align_corners` also takes None.

Products and convolutions share these options:

- `activation` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or a formula. It is applied as each sum is
  stored.
- `precision="tf32"` lets tensor cores round float32 factors to 11 bits, and changes nothing on other devices.
- `strategy` is None for a tuned winner or else a heuristic's choice, "autotune" to tune the problem first, or a
  `Strategy`. `conv2d` lists more.

A product of up to eight rows or columns, as in decoding, reads the other operand once, in place, in either order of
axes. Under `jit`, the elementwise operators after a product or a convolution are fused into it, and captured weights
are packed once. Products of one input with weights of up to 4 MiB each, such as Q, K and V, become one launch.
"""

import lazy_loader as _lazy_loader

from ruda.core import __version__ as __version__
from ruda.core.pickling import forward_modules as _forward_modules

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_forward_modules(
    __name__,
    {
        "_attention.operators": "_attention.api",
        "_ctc.operators": "_ctc.api",
        "_gemm.linear_backward": "_matmul.api",
        "_grid_sampling.operators": "_grid_sampling.api",
        "_normalization.results": "_normalization.api",
        "_pooling.maxima": "_pooling.api.maximum",
    },
)
