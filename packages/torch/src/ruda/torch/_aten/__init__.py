"""The kernels of ATen's operators, by subject. Importing a module registers them."""

from ruda.torch._aten import (  # noqa: F401
    activations,
    attention,
    composed,
    convolution,
    fourier,
    images,
    indexing,
    losses,
    memory,
    norms,
    optimizers,
    ordering,
    pointwise,
    products,
    random,
    recurrent,
    reductions,
    special,
)
