"""Operators for which PyTorch has no decomposition, written with others that the device has."""

from typing import Any

import torch

from ruda.torch._aten.memory import fill_out
from ruda.torch._dispatch import composite, register, rerouted

_SUM, _MEAN, _MAX = range(3)


@rerouted("_cdist_forward")
def distances(a: torch.Tensor, b: torch.Tensor, p: float, mode: int | None) -> Any:
    """PyTorch takes large Euclidean problems to a matrix product before they come here."""
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if a.shape[-1] else differences.sum(-1)


@rerouted("_pdist_forward")
def pairwise_distances(x: torch.Tensor, p: float) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1, device="cpu")
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@rerouted("_embedding_bag_forward_only")
@rerouted("_embedding_bag")
def embedding_bag(
    table: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, by_frequency: bool, mode: int, sparse: bool,
    weights: Any, has_last_offset: bool, padding: int,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    """Padding goes to a bag past the last, which is dropped."""
    count, places = len(offsets) - has_last_offset, torch.arange(indices.numel(), device=table.device)
    bags = (torch.searchsorted(offsets, places, right=True) - 1).masked_fill(indices == padding, count) % (count + 1)
    rows = torch.embedding(table, indices, padding, by_frequency, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    sizes = bags.new_zeros(count + 1).index_add_(0, bags, torch.ones_like(bags))
    zeros = rows.new_zeros(count + 1, table.shape[1])
    if mode == _MAX:
        output = zeros.fill_(-torch.inf).scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax")
        output = output.masked_fill(sizes[:, None] == 0, 0)
    else:
        output = zeros.index_add(0, bags, rows)
        output = output / sizes[:, None].clamp(1) if mode == _MEAN else output
    return output[:count].clone(), bags, sizes[:count], bags.new_empty(0)


@composite("rrelu_with_noise")
def rrelu(x: torch.Tensor, noise: torch.Tensor, low: float, high: float, training: bool, generator: Any) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


def _linspace_into(start: Any, end: Any, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    """Integers are made on the host: the decomposition truncates some of them differently."""
    if out.is_floating_point() or out.is_complex():
        ramp = torch._refs.linspace(start, end, steps, dtype=out.dtype, device=out.device)
    else:
        ramp = torch.linspace(start, end, steps, dtype=out.dtype, device="cpu")
    return fill_out(out, ramp)


register(torch.ops.aten.linspace.out, _linspace_into)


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
