"""Operators that are written with others that the device has."""

import functools
from typing import Any

import torch

from ruda import prim
from ruda.kernels import require
from ruda.torch._aten.random import is_probability
from ruda.torch._dispatch import Operator, composite, rerouted
from ruda.torch._tensors import to_ruda
from ruda.torch._tracing import are_plain, composition


@composite("rrelu_with_noise")
def rrelu(x: torch.Tensor, noise: torch.Tensor, low: float, high: float, training: bool, generator: Any) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


@composite("renorm")
def renorm(x: torch.Tensor, p: float, dim: int, most: float) -> torch.Tensor:
    """For a half type, the norms and the factors are float32."""
    if isinstance(p, complex) or isinstance(most, complex) or p <= 0 or most < 0 or x.ndim < 2:
        wanted = "a positive p, a maxnorm that is not negative, and at least 2 dimensions"
        raise RuntimeError(f"renorm needs {wanted}, got {p}, {most} and {x.ndim}")
    others = list(range(x.ndim))
    del others[dim]
    norms = torch.linalg.vector_norm(x, p, others, True, dtype=torch.promote_types(x.dtype, torch.float32))
    factors = torch.where(norms > most, most / (norms + 1e-7), 1.0)
    out = x.new_empty(x.shape)
    prim.multiply(to_ruda(x), to_ruda(factors), out=to_ruda(out))
    return out


@composite("embedding_renorm_")
def renorm_rows(table: torch.Tensor, indices: torch.Tensor, most: float, p: float) -> torch.Tensor:
    """A repeated index writes the same row again."""
    indices = indices.flatten().long()
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, p, 1, True, dtype=torch.promote_types(table.dtype, torch.float32))
    return table.index_put_((indices,), (rows * torch.where(norms > most, most / (norms + 1e-7), 1.0)).to(table.dtype))


@composite("kaiser_window kaiser_window.periodic kaiser_window.beta")
def kaiser_window(*arguments: Any) -> torch.Tensor:
    """PyTorch's own calls a kernel that no device can register. A window is made once, so the host computes it."""
    *shape, dtype, layout, device, _ = arguments
    return torch.kaiser_window(*shape, dtype=dtype, layout=layout, device="cpu").to(device)


@composite("_efficientzerotensor")
def zeros(size: list[int], dtype: Any, layout: Any, device: Any, pinned: Any) -> torch.Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


@composite("nonzero_static")
def nonzero_static(x: torch.Tensor, size: int, fill: int) -> torch.Tensor:
    found = x.nonzero()[:size]
    return torch.cat([found.T, found.new_full((x.ndim, size - len(found)), fill)], 1).T


def _quantile(op: Operator, x: torch.Tensor, q: torch.Tensor, dim: int | None, keepdim: bool, method: str) -> Any:
    """PyTorch checks the values of `q` only on the CPU."""
    if are_plain(q):
        q = q.clone()
        require(is_probability, to_ruda(q), message="q values must be in the range [0, 1]", spoils=[to_ruda(q)])
    return composition(op)(x, q, dim, keepdim, interpolation=method)


for _name in ("quantile", "nanquantile"):
    rerouted(_name)(functools.partial(_quantile, getattr(torch.ops.aten, _name).default))
