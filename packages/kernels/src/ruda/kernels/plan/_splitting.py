"""Cuts a long launch into ranges of its grid, so that a GPU can draw its display between them."""

import math

from ruda.core.dtypes import float64, int32
from ruda.kernels._runtime.device import Limits
from ruda.kernels.plan._data import Call, Scalar

# A range has a multiple of so many work-groups for each core, so that it fills the device with whole waves of them.
_GROUPS_PER_CORE = 8
# Most GPUs are at least so much slower in float64.
_FLOAT64_COST = 16


def held_work(call: Call) -> float:
    """The `work` of `call` in single precision. That of a user's launch is unknown, and does not count."""
    if call.work == math.inf:
        return 0.0
    return call.work * (_FLOAT64_COST if any(ref.dtype == float64 for ref in call.refs) else 1)


def split(call: Call, limits: Limits) -> list[Call]:
    """Calls that together do `call`, each within `limits.launch_work` if it still fills the device."""
    if limits.launch_work == math.inf or (work := held_work(call)) <= limits.launch_work:
        return [call]
    length = max(call.grid)
    axis = call.grid.index(length)
    wave = math.ceil(_GROUPS_PER_CORE * limits.compute_units / (math.prod(call.grid) // length))
    step = max(int(length * limits.launch_work / work) // wave, 1) * wave
    # A last range that would leave the device idle joins the one before it.
    firsts = range(0, length - wave + 1, step)
    if len(firsts) < 2 or length > limits.grid_shape[axis]:
        return [call]

    def part(first: int, end: int) -> Call:
        x, y, z = (end - first if at == axis else size for at, size in enumerate(call.grid))
        return call._replace(
            kernel=call.kernel.for_ranges[axis],
            grid=(x, y, z),
            scalars=(*call.scalars, Scalar.of(first, int32), Scalar.of(length, int32)),
            work=call.work * (end - first) / length,
        )

    return list(map(part, firsts, (*firsts[1:], length)))
