"""The samplers of `ruda.prim.sampling`, seeded by PyTorch's generators."""

from typing import Any

from ruda.core.dtypes import DType
from ruda.kernels import Tensor
from ruda.prim import sampling
from ruda.torch._device import _next_seed


class Sampler(sampling.Sampler):
    def fill(self, x: Tensor, dtype: DType, *parameters: Any, generator: Any) -> Tensor:
        return self.draw(x, dtype, *parameters, seed=_next_seed(generator))
