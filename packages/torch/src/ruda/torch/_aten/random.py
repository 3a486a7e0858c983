"""Random numbers. They follow `torch.manual_seed`, but are not the numbers that the CPU or CUDA would give."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ruda import prim
from ruda.core._dtypes import COMPLEX_PART, DType, bool_, category, compute_type, float32, int64
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value
from ruda.torch._aten.ordering import search_rows
from ruda.torch._aten.pointwise import fused
from ruda.torch._device import _next_seed
from ruda.torch._dispatch import composite, native, register
from ruda.torch._tensors import runtime, to_torch

_affine = fused("random", lambda unit, scale, shift: unit * scale + shift)


def _uniform(shape: Sequence[int], generator: Any, dtype: DType = float32) -> Tensor:
    return prim.random_uniform(shape, dtype, seed=_next_seed(generator), runtime=runtime())


def _parts(x: Tensor) -> list[Tensor]:
    return [x.real, x.imag] if x.dtype in COMPLEX_PART else [x]


@native("uniform_")
def uniform(x: Tensor, low: float, high: float, generator: Any) -> None:
    if low > high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    for part in _parts(x):
        _affine(_uniform(x.shape, generator, part.dtype), high - low, low, out=part)


@native("normal_")
def normal(x: Tensor, mean: float, std: float, generator: Any) -> None:
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    for part in _parts(x):
        unit = prim.random_normal(x.shape, compute_type(part.dtype), seed=_next_seed(generator), runtime=x.runtime)
        _affine(unit, std / math.sqrt(len(_parts(x))), mean, out=part)


@composite("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal_around(mean: Any, std: Any, generator: Any) -> Any:
    return torch.empty_like(mean + std).normal_(generator=generator) * std + mean


@native("exponential_")
def exponential(x: Tensor, rate: float, generator: Any) -> None:
    if not rate > 0:
        raise RuntimeError(f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    # Half a step keeps the result above zero.
    x[...] = prim.log1p(-prim.maximum(_uniform(x.shape, generator, compute_type(x.dtype)), 2.0**-25)) / -rate


@native("geometric_")
def geometric(x: Tensor, p: float, generator: Any) -> None:
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p to be in (0, 1), but got p={p}")
    x[...] = prim.floor(prim.log1p(-_uniform(x.shape, generator)) / math.log1p(-p)) + 1


@native("bernoulli_.float bernoulli_.Tensor")
def bernoulli(x: Tensor, p: Any, generator: Any) -> None:
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    prim.less(_uniform(x.shape, generator), p, out=x)


@prim.elementwise
def _joined(high: Value, middle: Value, low: Value) -> Value:
    return (high * 2**15).astype(int64) << 48 | (middle * 2**24).astype(int64) << 24 | (low * 2**24).astype(int64)


def _bits(shape: Sequence[int], generator: Any) -> Any:
    """63 of them in each element."""
    units = _uniform((3, math.prod(shape)), generator)
    return _joined(*units).reshape(shape)


@native("random_ random_.to random_.from")
def random(x: Tensor, *options: Any) -> None:
    (low, high), generator = (0, *options[:-1])[-2:] if options[1:] else (0, None), options[-1]
    if high is None and x.dtype == bool_:
        high = 2
    elif high is None:
        high = 1 + (int(np.iinfo(x.dtype).max) if category(x.dtype) == 1 else 2 << ml_dtypes.finfo(x.dtype).nmant)
    if low >= high:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    bits = _bits(x.shape, generator)
    if high - low > 2**63:
        bits = prim.clip(bits ^ _bits(x.shape, generator) << 1, low, high - 1)
    else:
        bits = (bits if high - low == 2**63 else bits % (high - low)) + low
    x[...] = bits


def _randperm_into(n: int, *, generator: Any, out: torch.Tensor) -> torch.Tensor:
    return out.resize_(n).copy_(to_torch(prim.argsort(_bits((n,), generator))))


register(torch.ops.aten.randperm.generator_out, _randperm_into)


@native("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    weights = weights.astype(compute_type(weights.dtype))
    if not bool(prim.all((weights >= 0) & (weights < math.inf)) & prim.all(prim.sum(weights, -1) > 0)):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or a row of zeros")
    if replacement:
        totals = prim.cumsum(weights, -1)
        # Above zero and up to the total, so that no weight of zero is drawn.
        targets = (1 - _uniform((*weights.shape[:-1], count), generator, weights.dtype)) * totals[..., -1:]
        return search_rows(totals, targets, right=False)
    times = weights.copy()
    exponential(times, 1, generator)
    return prim.topk(weights / times, count).indices


_apply_mask = fused("dropout", lambda x, kept, scale: x * kept * scale, (2, 3))


@native("native_dropout", "kept")
def dropout(x: Tensor, p: float, train: bool | None) -> Any:
    p = 0 if train is False else p
    kept = _uniform(x.shape, None) >= p
    return _apply_mask(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


native("native_dropout_backward", "kept")(_apply_mask)
