"""Random numbers from a stream that a seed names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, OptionError
from ruda.core.dtypes import FLOATS, as_dtype, float32, uint64
from ruda.core.numbers import converted
from ruda.kernels import Runtime, Tensor, empty, get_runtime, operator
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons.random import Distribution, emit_random, standard_normal, unit_uniform
from ruda.prim._errors import blaming


@operator
def _draw(plan: Builder, out: Out, distribution: Distribution, seed: Ref | Scalar, offset: Scalar) -> Ref:
    emit_random(plan, distribution, out, seed, offset)
    return out


def _random(
    name: str,
    distribution: Distribution,
    shape: Any,
    dtype: Any,
    runtime: Runtime | str | None,
    *,
    seed: int | Tensor,
    offset: int,
) -> Tensor:
    if (wanted := as_dtype(dtype, name)) not in FLOATS:
        raise DTypeError(f"{name}: dtype must be one of {', '.join(map(str, FLOATS))}, got {wanted}")
    is_on_device = isinstance(seed, Tensor) and seed.dtype == uint64 and seed.size == 1
    for option, number in [("offset", offset)] if is_on_device else [("seed", seed), ("offset", offset)]:
        if (
            not isinstance(number, int | np.integer)
            or isinstance(number, bool)
            or not 0 <= converted(int, number) < 2**64
        ):
            raise OptionError(f"{name}: {option} must be an integer from 0 to 2**64 - 1, got {number!r}")
    runtime = seed.runtime if isinstance(seed, Tensor) and runtime is None else get_runtime(runtime)
    with blaming(name):
        out = empty(shape, wanted, runtime=runtime)
    return _draw.named(name)(out, distribution, seed if is_on_device else converted(int, seed), converted(int, offset))


def random_uniform(
    shape: int | Sequence[int],
    dtype: Any = float32,
    *,
    seed: int | Tensor,
    offset: int = 0,
    runtime: Runtime | str | None = None,
) -> Tensor:
    """Numbers in [0, 1): those from position `offset` on of the stream that `seed` names, in row-major order.

    Every device gives the same bits. The seed may be a uint64 tensor of one element.

    There is no hidden state, so for fresh numbers add the size of each draw to `offset`. Both that and `seed` are from
    0 to `2**64 - 1`. The generator is Philox4x32-10, with `seed` as its key and a 64-bit counter from 0. A number is
    the top 24 bits of a word: 11 for float16, 8 for bfloat16, and 53 of two words for float64.

    >>> bool(random_uniform(5, seed=7)[4] == random_uniform((), seed=7, offset=4))
    True
    """
    return _random("random_uniform", unit_uniform, shape, dtype, runtime, seed=seed, offset=offset)


def random_normal(
    shape: int | Sequence[int],
    dtype: Any = float32,
    *,
    seed: int | Tensor,
    offset: int = 0,
    runtime: Runtime | str | None = None,
) -> Tensor:
    """As `random_uniform`, for the standard normal distribution. Devices agree to within rounding.

    It is Box and Muller's transform of the same words, so draws of the two are independent only with other seeds or
    offsets.
    """
    return _random("random_normal", standard_normal, shape, dtype, runtime, seed=seed, offset=offset)
