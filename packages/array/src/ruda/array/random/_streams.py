"""A generator's state: the key of its next stream. It is on the device, so that a replay of `jit`'s advances it too."""

import secrets
from typing import Any, TypeAlias

import numpy as np

from ruda import prim
from ruda.array._array import Array
from ruda.array._domains import Domain
from ruda.array._operands import ArrayLike, Device, default, taken, wrapped
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_shape, broadcast_shapes
from ruda.core.dtypes import COMPLEX_PART, SCALARS, DType, float64, uint64
from ruda.kernels import Runtime, Tensor, empty, full, get_runtime
from ruda.kernels.plan import traced_draw
from ruda.prim.sampling import RejectionSampler, Sampler

Size: TypeAlias = Any
# An argument's name, its value, and the values that it may have.
Parameter: TypeAlias = tuple[str, ArrayLike, Domain | None]

# Both are odd, and keep the keys of nearby seeds and draws far apart.
_SEED_STEP, _DRAW_STEP = 0xD1342543DE82EF95, 0x9E3779B97F4A7C15


def first_key(seed: Any) -> int:
    if seed is None:
        return traced_draw(lambda: secrets.randbits(64))
    if isinstance(seed, int) and 0 <= seed < 2**64:
        return (seed + 1) * _SEED_STEP % 2**64
    if isinstance(seed, np.integer | Tensor) and not seed.ndim and seed.dtype.kind in "iu":
        return first_key(int(seed))
    if isinstance(seed, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return int.from_bytes(np.random.default_rng(getattr(seed, "_bit_generator", seed)).bytes(8), "little")
    try:
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    except (TypeError, ValueError) as error:
        kind = DTypeError if isinstance(error, TypeError) else OptionError
        raise kind(f"seed must be None, or one or several integers that are not negative, got {seed!r}") from None
    return int(sequence.generate_state(1, uint64)[0])


@prim.elementwise
def _advanced(key: Any) -> Any:
    return key + _DRAW_STEP, key


class Streams:
    """Each draw has a stream of its own, so draws of any kinds and sizes are independent."""

    def __init__(self, seed: Any = None, *, device: Device = None) -> None:
        self._key = full(1, first_key(seed), uint64, runtime=get_runtime(device))

    @property
    def device(self) -> Runtime:
        """Where it draws."""
        return self._key.runtime

    def __copy__(self) -> Any:
        return self._with_key(self._key.copy())

    def _with_key(self, key: Tensor) -> Any:
        other = object.__new__(type(self))
        other._key = key
        return other

    def _next_seed(self) -> Tensor:
        """One launch reads and advances the key, so two threads never get the same."""
        return _advanced(self._key, out=(self._key, empty(1, uint64, runtime=self.device)))[1]  # type: ignore[no-any-return]

    @property
    def _float(self) -> DType:
        return default(float64, self.device)

    def _parameters(self, name: str, size: Size, *parameters: Parameter) -> tuple[Any, ...]:
        """The result's shape, and then each parameter as a number or an array."""
        found = []
        for label, value, domain in parameters:
            found.append(value if isinstance(value, SCALARS) else taken(value, None, self.device))
            if isinstance(value, complex) or getattr(found[-1], "dtype", None) in COMPLEX_PART:
                raise DTypeError(f"{name}: {label} must be real")
            if domain is not None:
                domain.check(name, label, value)
        common = broadcast_shapes([x.shape for x in found if isinstance(x, Tensor)], name)
        shape = common if size is None else as_shape(size, name)
        if broadcast_shapes([common, shape], name) != shape:
            raise ShapeError(f"{name}: the parameters have shape {common}, which does not broadcast to size {shape}")
        return shape, *found

    def _draw(
        self, sampler: Sampler | RejectionSampler, shape: Any, *parameters: Any, dtype: DType | None = None
    ) -> Array:
        """A result of an integer `dtype` is computed in the widest float type."""
        out = wrapped(empty(shape, self._float if dtype is None else dtype, runtime=self.device))
        sampler.draw(out, out.dtype if out.dtype.kind == "f" else self._float, *parameters, seed=self._next_seed())
        return out
