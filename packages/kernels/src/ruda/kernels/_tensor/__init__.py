"""`Tensor`, and how tensors are made, copied and combined element by element."""

# `Tensor`'s methods call the other modules, which make tensors, so the class has to exist first.
from ruda.kernels._tensor import tensor as tensor
