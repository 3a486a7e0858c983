"""The generator, with its draws of integers, orders and samples."""

import math
from typing import Any, Self

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._domains import NOT_NEGATIVE, Domain
from ruda.array._operands import ArrayLike, Device, stored, taken, wrapped
from ruda.array.random._distributions import Distributions
from ruda.array.random._streams import Size
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_count, as_shape
from ruda.core.dtypes import SCALARS, as_dtype, bool_, category, int64, uint8, uint64
from ruda.kernels import Tensor, arange, empty, get_runtime
from ruda.kernels.dsl import log
from ruda.kernels.skeletons.random import centred_uniform, raw_words
from ruda.prim.sampling import Sampler, bounded_integer, standard_exponential

_INTEGER = Sampler("integers", raw_words, lambda a, b, c, first, last: bounded_integer(a, b, c, first, last - first))
# The largest of these is a draw, the next is one from the rest, and so on.
_PRIORITY = Sampler("choice", centred_uniform, lambda u, p: log(p) - log(standard_exponential(u)))
_TRUE = Domain(lambda holds: holds != 0, "hold")
# Of this many times fewer draws than there are choices, it is as good as impossible that half repeat earlier ones.
_SPARSE, _SPARE_DRAWS = 8, 64


def _check(name: str, label: str, demand: str, holds: Any) -> None:
    if isinstance(holds, SCALARS):
        holds = [bool(holds)]
    _TRUE._replace(demand=demand).check(name, label, holds)


def _is_count(x: Any) -> bool:
    return hasattr(x, "__index__") and not getattr(x, "ndim", 0)


class Generator(Distributions):
    """Draws arrays as the `Generator` of NumPy does, but with other numbers. Make one with `default_rng`.

    Parameters broadcast with each other, and to `size` if that is given. One on the device that is out of range is a
    ValueError at the next read.
    """

    def __repr__(self) -> str:
        return f"{type(self).__name__}(Philox) on {self.device.device.spec}"

    def _bounded(self, shape: Any, first: Any, last: Any, dtype: Any = int64) -> Array:
        out = wrapped(empty(shape, dtype, runtime=self.device))
        ends = (end if isinstance(end, Tensor) else end % 2**64 for end in (first, last))
        _INTEGER.draw(out, uint64, *ends, seed=self._next_seed())
        return out

    def integers(
        self, low: ArrayLike, high: ArrayLike = None, size: Size = None, dtype: Any = int64, endpoint: bool = False
    ) -> Array:
        """Equally likely integers from `low` to below `high`, or from 0 to below `low`. `endpoint` includes the end."""
        if category(dtype := as_dtype(dtype, "integers")) > 1:
            raise DTypeError(f"integers: dtype must be an integer type or bool, got {dtype}")
        low, high = (0, low) if high is None else (low, high)
        size, *ends = self._parameters("integers", size, ("low", low, None), ("high", high, None))
        first, end = (_as_integers(each) for each in ends)
        if math.prod(size):
            least, most = (0, 1) if dtype == bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            is_filled = first <= end if endpoint else first < end
            _check("integers", "low", f"be {'at most' if endpoint else 'below'} high", is_filled)
            _check("integers", "low and high", f"fit {dtype}", (first >= least) & (end <= most + (not endpoint)))
        return self._bounded(size, first, end if endpoint else end - 1, dtype)

    def bytes(self, length: int) -> bytes:
        """That many random bytes, on the host."""
        return self._bounded(as_count(length, 0, "bytes", "length"), 0, 255, uint8).numpy().tobytes()

    def _order(self, shape: Any, axis: int = -1) -> Array:
        return wrapped(prim.argsort(self._bounded(shape, 0, 2**63 - 1), axis))

    def permutation(self, x: ArrayLike, axis: int = 0) -> Array:
        """A copy with its slices along `axis` in a random order; of an integer, `arange(x)` in such an order."""
        if _is_count(x):
            return self._order(max(x.__index__(), 0))
        x = taken(x, None, self.device)
        return wrapped(prim.take(x, self._order(x.shape[as_axis(axis, x.ndim, "permutation")]), axis))

    def permuted(self, x: ArrayLike, *, axis: int | None = None, out: Array | None = None) -> Array:
        """A copy with each line along `axis`, or else all the elements, in a random order of its own."""
        x = taken(x, None, self.device)
        if axis is None:
            return stored("permuted", self.permutation(x.reshape(-1)).reshape(x.shape), out)
        order = self._order(x.shape, as_axis(axis, x.ndim, "permuted"))
        return stored("permuted", prim.take_along_axis(x, order, axis), out)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Put the slices along `axis` in a random order, in place. `x` may also be a list or NumPy's array."""
        if isinstance(x, Tensor):
            stored("shuffle", self.permutation(x, axis), wrapped(x))
        elif isinstance(x, np.ndarray):
            x[...] = x.take(self._order(x.shape[as_axis(axis, x.ndim, "shuffle")]).numpy(), axis)
        else:
            as_axis(axis, 1, "shuffle")
            x[:] = [x[i] for i in self._order(len(x)).numpy()]

    def _distinct(self, choices: int, count: int) -> Tensor:
        """Of many choices, the first `count` distinct ones among some more draws, so that memory follows `count`."""
        draws = 2 * count + _SPARE_DRAWS
        if choices < _SPARSE * draws:
            return self._order(choices)[:count].copy()
        drawn = self._bounded(draws, 0, choices - 1)
        order = prim.argsort(drawn)
        ordered = prim.take(drawn, order)
        is_repeat = prim.pad(prim.equal(ordered[1:], ordered[:-1]), (1, 0))
        return prim.take(drawn, prim.argsort(prim.scatter(is_repeat, order, is_repeat, 0))[:count])

    def _weighted(self, choices: int, count: int, replace: bool, p: ArrayLike) -> Tensor:
        chances = taken(p, None, self.device)
        if chances.shape != (choices,):
            raise ShapeError(f"choice: p must have shape ({choices},), a chance for each choice, got {chances.shape}")
        NOT_NEGATIVE.check("choice", "p", p)
        # Values that are on the host are checked there, at once.
        library, seen = (xp, chances) if isinstance(p, Tensor) else (np, np.asarray(p))
        slack = float(xp.finfo(chances.dtype).eps) ** 0.5 if category(chances.dtype) == 2 else 0
        _check("choice", "p", "add up to 1", abs(library.sum(seen) - 1) <= slack)
        if not replace:
            _check("choice", "p", "have at least size chances above 0", library.count_nonzero(seen) >= count)
            return prim.topk(self._draw(_PRIORITY, choices, chances), count).indices
        # Each gets its share of 2**62 tickets. Their running sum is exact; one of floats need not even rise.
        ends = prim.cumsum(taken(prim.ceil(taken(chances, self._float) * 2.0**62), int64))
        return prim.searchsorted(ends[:-1], self._bounded(count, 0, ends[-1] - 1), "right")

    def choice(
        self,
        a: ArrayLike,
        size: Size = None,
        replace: bool = True,
        p: ArrayLike = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Array:
        """Slices of `a` along `axis`, or integers below `a`, with the chances `p`. Their order is always random."""
        pool = None if _is_count(a) else taken(a, None, self.device)
        choices = a.__index__() if pool is None else pool.shape[as_axis(axis, pool.ndim, "choice")]
        count = math.prod(shape := as_shape(() if size is None else size, "choice"))
        if count and choices < (1 if replace else count):
            raise OptionError(f"choice: cannot take {count} of {choices} choices with replace={replace}")
        if not count:
            drawn: Tensor = arange(0, runtime=self.device)
        elif p is not None:
            drawn = self._weighted(choices, count, replace, p)
        else:
            drawn = self._bounded(count, 0, choices - 1) if replace else self._distinct(choices, count)
        return wrapped(drawn.reshape(shape) if pool is None else prim.take(pool, drawn.reshape(shape), axis))

    def spawn(self, n_children: int) -> list[Self]:
        """New generators, independent of this one and of each other. It counts as a draw."""
        keys = self._bounded((as_count(n_children, 0, "spawn", "n_children"), 1), 0, 2**64 - 1, uint64)
        return [self._with_key(key.as_subclass(Tensor).copy()) for key in keys]


def _as_integers(bound: Any) -> Any:
    if isinstance(bound, Tensor):
        return bound if bound.dtype == uint64 else taken(bound, int64)
    return bound if isinstance(bound, int) else int(bound)


def default_rng(seed: Any = None, *, device: Device = None) -> Generator:
    """A generator on `device`, seeded by integers, by one of NumPy's generators, or without a seed by fresh entropy.

    A `Generator` is given back as it is. The same seed gives the same numbers on any device, to within rounding, but
    not the numbers that NumPy gives.
    """
    if not isinstance(seed, Generator):
        return Generator(seed, device=device)
    if device is not None and get_runtime(device) is not seed.device:
        raise OptionError(f"default_rng: the generator is on {seed.device}, not on {device}")
    return seed
