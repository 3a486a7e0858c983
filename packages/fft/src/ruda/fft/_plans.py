"""Plans a transform over several axes as one pass for each, and remembers the recent plans."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, DType
from ruda.core.metadata import dense, memory_order
from ruda.fft import _passes
from ruda.fft._jobs import Job, Lines, Pass
from ruda.kernels import Runtime, Tensor
from ruda.kernels.elementwise import complex_type
from ruda.kernels.skeletons.streams import is_worth_streaming

MOST_PLANS = 512
MOST_TABLE_BYTES = 2**28


class Transform(NamedTuple):
    """The `axes` in the order in which they are transformed, each with its length.

    The real axis is the first if the transform is forward, and else the last. Its first bin, and the last of an
    even length, are multiplied by `edge`. A `split` spectrum is two real tensors.
    """

    axes: tuple[tuple[int, int], ...]
    inverse: bool
    real: bool
    scale: float
    edge: float = 1.0
    split: bool = False

    def is_real(self, step: int) -> bool:
        return self.real and step == (len(self.axes) - 1 if self.inverse else 0)

    def reads(self, step: int) -> int:
        _, n = self.axes[step]
        return n // 2 + 1 if self.is_real(step) and self.inverse else n

    def shape_after(self, shape: tuple[int, ...], step: int) -> tuple[int, ...]:
        axis, n = self.axes[step]
        return _resized(shape, axis, n // 2 + 1 if self.is_real(step) and not self.inverse else n)

    def result(self, x: Metadata, dtype: DType) -> Metadata:
        """Its axes lie in memory in the order of those of `x`."""
        shape = x.shape
        for step in range(len(self.axes)):
            shape = self.shape_after(shape, step)
        is_real = self.split or (self.real and self.inverse)
        return dense(shape, dtype if is_real else complex_type(dtype), memory_order(x))

    def cropped(self, x: Metadata) -> Metadata:
        """Only what is read of `x`."""
        shape = list(x.shape)
        for step, (axis, _) in reversed(list(enumerate(self.axes))):
            shape[axis] = min(x.shape[axis], self.reads(step))
        return x._replace(shape=tuple(shape))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _job(transform: Transform, step: int, dtype: DType, source: Metadata, target: Metadata) -> Job:
    (axis, n), inverse, is_last = transform.axes[step], transform.inverse, step == len(transform.axes) - 1
    source = source._replace(shape=_resized(source.shape, axis, min(source.shape[axis], transform.reads(step))))
    job = Job(
        dtype, target.shape[:axis] + target.shape[axis + 1 :], n,
        Lines.of(source, axis, transform.split and inverse), Lines.of(target, axis, transform.split and not inverse),
        inverse, transform.scale if is_last else 1.0, edge=transform.edge,
        streamed=len(transform.axes) == 1 and is_worth_streaming([source, target]),
    )  # fmt: skip
    if not transform.is_real(step):
        return job
    if n % 2:
        # Going back, each bin but the first stands for its mirror image too.
        return job._replace(real=True, scale=2 * job.scale, edge=job.edge / 2) if inverse else job._replace(real=True)
    job = job._replace(n=n // 2, real=True, paired=True)
    if inverse:
        return job._replace(target=job.target.paired())
    return job._replace(source=job.source.paired(), scale=job.scale / 2)


def _plan(runtime: Runtime, transform: Transform, x: Metadata, out: Metadata) -> Pass:
    """A step that keeps the shape works in place, so there is scratch memory only where a later one changes it."""
    dtype, order = COMPLEX_PART.get(out.dtype, out.dtype), memory_order(x)
    layouts = [transform.cropped(x)]
    for step in range(len(transform.axes)):
        layouts.append(dense(transform.shape_after(layouts[-1].shape, step), complex_type(dtype), order))
    first_in_out = len(layouts) - 1
    while first_in_out > 1 and out.dtype in COMPLEX_PART and layouts[first_in_out - 1].shape == out.shape:
        first_in_out -= 1
    layouts[first_in_out:] = [out] * (len(layouts) - first_in_out)
    passes = [
        _passes.plan(runtime, _job(transform, step, dtype, *layouts[step : step + 2]))
        for step in range(len(transform.axes))
    ]
    whole = passes[0]
    for source, target, later in zip(layouts[1:], layouts[2:], passes[1:], strict=False):
        scratch = dense((2 * source.size,), dtype)
        whole = whole.then_in_place(later) if source == target else whole.then(runtime, scratch, later)
    return whole


class _Recent:
    """The latest plans, as many as the bounds on their number and on their tables' memory allow."""

    def __init__(self) -> None:
        self._plans: OrderedDict[tuple[Runtime, Transform, Metadata, Metadata], Pass] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, runtime: Runtime, transform: Transform, x: Metadata, out: Metadata) -> Pass:
        key = runtime, transform, x, out
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
                return self._plans[key]
        made = _plan(*key)
        with self._lock:
            self._plans[key] = made
            while len(self._plans) > 1 and (len(self._plans) > MOST_PLANS or self._bytes() > MOST_TABLE_BYTES):
                self._plans.popitem(last=False)
        return made

    def _bytes(self) -> int:
        tables = {id(table): table for made in self._plans.values() for table in made.tables}
        return sum(table._storage.nbytes for table in tables.values() if isinstance(table, Tensor))


plan = _Recent()
