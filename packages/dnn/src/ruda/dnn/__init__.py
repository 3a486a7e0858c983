"""Neural-network operators. Where the docs are silent, they behave like `torch.nn.functional`.

On a CPU they may treat denormal floats as zero.
"""

import lazy_loader as _lazy_loader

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
