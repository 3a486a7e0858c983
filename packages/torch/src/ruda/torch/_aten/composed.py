"""Operators that are written with others that the device has."""

from typing import Any

import torch

from ruda import prim
from ruda.torch._dispatch import composite
from ruda.torch._tensors import to_ruda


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


@composite("_efficientzerotensor")
def zeros(size: list[int], dtype: Any, layout: Any, device: Any, pinned: Any) -> torch.Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


def _unique_slices(x: torch.Tensor, dim: int, sorts: bool) -> tuple[torch.Tensor, ...]:
    rows, order = x.movedim(dim, 0)[..., None].flatten(1), torch.arange(x.shape[dim], device=x.device)
    for column in reversed(range(rows.shape[1] * sorts)):
        order = order[rows[order, column].argsort(stable=True)]
    rows, starts = rows[order], torch.ones_like(order, dtype=torch.bool)
    starts[1:] = (rows[1:] != rows[:-1]).any(1)
    runs = starts.cumsum(0) - 1
    return x.index_select(dim, order[starts]), runs.scatter(0, order, runs), runs.bincount()


composite("unique_dim")(lambda x, dim, *options: _unique_slices(x, dim, True))
composite("unique_dim_consecutive")(lambda x, dim, *options: _unique_slices(x, dim, False))


def _unique_elements(x: torch.Tensor, sorts: bool) -> tuple[torch.Tensor, ...]:
    values, runs, counts = _unique_slices(x.flatten(), 0, sorts)
    return values, runs.view(x.shape), counts


@composite("_unique _unique2")
def unique(x: torch.Tensor, is_sorted: bool, *wanted: bool) -> tuple[torch.Tensor, ...]:
    values, *extras = _unique_elements(x, True)
    return values, *(each if is_wanted else each.new_empty(0) for each, is_wanted in zip(extras, wanted, strict=False))


@composite("unique_consecutive")
def unique_consecutive(x: torch.Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> Any:
    return _unique_slices(x, dim, False) if dim is not None and x.ndim else _unique_elements(x, False)


@composite("nonzero_static")
def nonzero_static(x: torch.Tensor, size: int, fill: int) -> torch.Tensor:
    found = x.nonzero()[:size]
    return torch.cat([found, found.new_full((size - len(found), x.ndim), fill)])
