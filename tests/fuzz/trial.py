"""One random problem: its operands, their views on the device, and the comparison of what comes back."""

import functools
import importlib
import math
import zlib

import numpy as np
import torch

from ruda.core import bfloat16, complex64, complex128, float16, float32, float64
from ruda.kernels import Tensor, asarray, get_runtime
from tests.support.arrays import TOLERANCE, assert_same, exact
from tests.support.single_precision import supported

CASES = {}
FLOATS = (float32, float32, float32, float16, bfloat16, float64)
SIGNED = tuple(map(np.dtype, ("int8", "int16", "int32", "int64")))
INTEGERS = (*SIGNED, *map(np.dtype, ("uint8", "uint16", "uint32", "uint64")))
BOOL, COMPLEX = (np.dtype(bool),), (complex64, complex128)
REAL = (*FLOATS, *FLOATS, *INTEGERS, *BOOL)
EVERY = (*REAL, *COMPLEX)
# Vectors, tiles and blocks are powers of two, so their edges lie beside those.
_EDGES = sorted({2**bits + by for bits in range(17) for by in (-1, 0, 1)} - {0})
_TOLERANCE = {**TOLERANCE, complex64: TOLERANCE[float32], complex128: TOLERANCE[float64]}
# An operator's scratch memory may exceed its operands and results by this much.
SPARE_BYTES = 64 * 2**20
# Numbers that float32 rounds, the last to zero. A float64 result that went by way of float32 is out of tolerance.
DOUBLES = (0.1, -1 / 3, math.pi, 4e-67)


def covers(package, names):
    """Registers `case(trial, name)` for some operators. `{}` in a name stands for 1, 2 and 3 spatial axes."""

    def register(case):
        CASES.update({f"{package}.{name.format(rank)}": case for name in names.split() for rank in (1, 2, 3)})
        return case

    return register


def is_float(dtype):
    return dtype in FLOATS


def wide(x):
    """In the type that references are computed in."""
    x = np.asarray(x)
    return x.astype(float64 if is_float(x.dtype) else complex128 if x.dtype in COMPLEX else x.dtype)


def at_least_single(dtype):
    return float64 if dtype == float64 else float32


class Trial:
    def __init__(self, operator, number, wrap=lambda operator: operator, tensor_class=Tensor):
        """Each call goes through what `wrap` makes of its operator."""
        self._wrap = wrap
        package, _, self.name = operator.rpartition(".")
        self.operator = getattr(importlib.import_module(f"ruda.{package}"), self.name)
        self.rng = np.random.default_rng([zlib.crc32(operator.encode()), number])
        self.calls, self._tensor_class = [], tensor_class
        # Most problems are tiny. Some are large enough to be cut into blocks and stages.
        self.budget = self.choice([60, 600, 600, 6000, 6000, 200_000])
        # In small ones, only scratch that grows as a product of sizes can pass its bound. In these, a multiple can.
        if number % 16 == 15:
            self.budget = 1_000_000
        self.has_specials, self.has_repeats = self.chance(0.25), False

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def choice(self, options):
        chosen = list(options)[self.integer(0, len(options) - 1)]
        return supported(chosen) if isinstance(chosen, np.dtype) else chosen

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def integers(self, count, low, high):
        return tuple(self.integer(low, high) for _ in range(count))

    def size(self, most):
        if self.chance(0.4):
            return self.choice([edge for edge in _EDGES if edge <= max(most, 1)])
        return int(max(most + 1, 2) ** self.rng.random())

    def shape(self, rank=None, budget=None, empty=0.04):
        """With the probability `empty`, one of its sizes is 0."""
        sizes = []
        for _ in range(self.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5]) if rank is None else rank):
            sizes.append(self.size((budget or self.budget) // math.prod(sizes)))
        if sizes and self.chance(empty):
            sizes[-1] = 0
        return tuple(self.rng.permutation(sizes).tolist())

    def broadcastable(self, shape):
        return tuple(1 if self.chance(0.3) else n for n in shape[self.integer(0, len(shape)) * self.chance(0.3) :])

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def axes(self, rank):
        """None, an int or a tuple."""
        if not rank or self.chance(0.2):
            return None
        chosen = self.rng.permutation(rank)[: self.integer(1, rank)].tolist()
        return self.axis(rank) if self.chance() else tuple(axis - rank * self.chance() for axis in chosen)

    def sum_of(self, terms):
        """The size that the error of a sum is measured against. Equal terms round alike, so their errors add up."""
        return terms if self.has_repeats else terms**0.5

    def array(self, shape, dtype, specials=()):
        """Normal numbers or small integers. In some trials a few are `specials`; some repeat along an axis."""
        own = tuple(1 if n and self.chance(0.04) else n for n in shape)
        self.has_repeats |= own != tuple(shape)
        if dtype in COMPLEX:
            host = self.rng.standard_normal(own) + 1j * self.rng.standard_normal(own)
        elif is_float(dtype):
            host = self.rng.standard_normal(own)
        else:
            host = self.rng.integers(-100 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 100, own)
        host = np.asarray(host).astype(dtype)
        if self.has_specials and host.size and len(specials):
            count = self.choice([1, 2, 1 + host.size // 8])
            host.flat[self.rng.integers(host.size, size=count)] = self.rng.choice(
                np.array(specials).astype(dtype), count
            )
        return np.broadcast_to(host, shape)

    def floats(self, shape, dtype):
        return self.array(shape, dtype, [np.nan, np.inf, -np.inf] * is_float(dtype))

    def extremes(self, shape, dtype):
        """For operators that are exact, or work on one element."""
        if dtype in INTEGERS:
            return self.array(shape, dtype, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype))
        specials = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, 2.5, 80, -100, 6e4, -1e30, 1e-30]
        return self.array(shape, dtype, specials * is_float(dtype))

    def maybe(self, shape, dtype):
        return self.array(shape, dtype) if self.chance(0.6) else None

    def needs(self, count):
        return tuple(self.chance(0.75) for _ in range(count))

    def view(self, host):
        """A tensor with the values of `host`, in any order of axes, with gaps that hold NaN or all ones."""
        stored = host[(*(slice(0, 1) if stride == 0 else slice(None) for stride in host.strides), ...)]
        rank, kind = (
            host.ndim,
            self.choice(["contiguous", "contiguous", "channels_last", "channels_last", "any", "any"]),
        )
        order, key = list(range(rank)), [slice(None)] * rank
        sizes = list(stored.shape)
        if kind == "channels_last":
            order = order[:1] + order[2:] + order[1:2]
        elif kind == "any":
            order = self.rng.permutation(rank).tolist() if self.chance() else order
            for axis in self.rng.permutation(rank)[:2]:
                step, before, n = self.choice([1, 1, 1, 2, 3, -1, -2]), self.integer(0, 2), sizes[axis]
                sizes[axis] = before + n * abs(step) + self.integer(0, 1)
                last = before + (n - 1) * abs(step)
                forward = slice(before, before + n * abs(step), abs(step))
                key[axis] = forward if step > 0 or not n else slice(last, before - 1 if before else None, step)
        offset = self.choice([0, 0, 0, 1, 3, 4])
        memory = np.full((offset + math.prod(sizes)) * host.itemsize, 0xFF, np.uint8).view(host.dtype)
        stored_shape, back = [sizes[axis] for axis in order], np.argsort(order).tolist()
        memory[offset:].reshape(stored_shape).transpose(back)[(*key, ...)] = stored
        view = asarray(memory)[offset:].reshape(stored_shape).permute(back)[tuple(key)].expand(host.shape)
        return view.as_subclass(self._tensor_class)

    def output(self, shape, dtype):
        """A view to write to."""
        return self.view(np.array(self.array(shape, dtype)))

    def call(self, *args, operator=None, **kwargs):
        """Calls the operator under test. NumPy arrays go to the device as views, which must not change.

        Its scratch memory must not exceed the size of the operands and the results by more than `SPARE_BYTES`.
        """
        inputs = []

        def place(x):
            if isinstance(x, np.ndarray):
                inputs.append((self.view(x), x))
                return inputs[-1][0]
            return type(x)(map(place, x)) if type(x) in (list, tuple) else x

        args, kwargs = place(args), {name: place(x) for name, x in kwargs.items()}
        operator = operator or self.operator
        named = [*map(_describe, args), *(f"{name}={_describe(x)}" for name, x in kwargs.items())]
        self.calls.append((operator, f"{getattr(operator, '__name__', operator)}({', '.join(named)})"))
        runtime = get_runtime()
        runtime.reset_peak()
        before = runtime.stats()
        result = self._wrap(operator)(*args, **kwargs)
        after, operands, results = runtime.stats(), _nbytes([*args, *kwargs.values()]), _nbytes(result)
        scratch = after.peak_bytes - before.bytes_in_use - results
        # A race between candidates holds copies of everything.
        assert scratch <= operands + results + SPARE_BYTES or after.tunings > before.tunings, (
            f"{scratch} bytes of scratch for {operands} of operands and {results} of results"
        )
        for tensor, host in inputs:
            assert_same(tensor, host)
        for part in result if isinstance(result, list | tuple) else [result]:
            assert not (inputs and isinstance(part, Tensor)) or type(part) is self._tensor_class
        return result

    def differentiate(self, function, *operands):
        """PyTorch's result, a gradient for it in the first operand's type, and the gradients of the operands."""
        leaves = [None if x is None else exact(x).requires_grad_() for x in operands]
        result = function(*leaves)
        grad = self.array(tuple(result.shape), operands[0].dtype)
        result.backward(exact(grad))
        gradients = [x if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        return result.detach(), grad, gradients


def _nbytes(x):
    if isinstance(x, Tensor):
        return x.size * x.dtype.itemsize
    return sum(map(_nbytes, x)) if isinstance(x, list | tuple) else 0


def _describe(x):
    if isinstance(x, Tensor):
        return f"<{x.dtype} {x.shape} strides {x.strides} offset {x._offset}>"
    return f"[{', '.join(map(_describe, x))}]" if type(x) in (list, tuple) else repr(x)


def agree(tensor, expected, dtype, scale=None, floor=1.0, spoiled=None):
    """Each element is within the API's tolerance of `scale`: by default the largest one, or `floor` if that is more.

    NaNs and infinities must match. Only where `spoiled` holds may a result be either in place of the other.
    """
    expected = wide(expected)
    assert (tensor.shape, tensor.dtype) == (expected.shape, dtype), f"not {dtype} {expected.shape}: {_describe(tensor)}"
    if dtype not in _TOLERANCE:
        return assert_same(tensor, expected.astype(dtype))
    got, rounded = wide(tensor.numpy()), wide(expected.astype(dtype))
    finite = np.isfinite(rounded)
    if scale is None:
        scale = max(abs(expected[finite]).max(initial=0), floor)
    least = float(_least_normal(dtype))
    near = abs(got - expected) <= _TOLERANCE[dtype] * np.maximum(scale, least)
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    right = same | (near & np.isfinite(expected) & np.isfinite(got))
    if spoiled is not None:
        right |= spoiled & ~np.isfinite(got)
    wrong = np.argwhere(~right)
    assert not len(wrong), (
        f"{len(wrong)} of {got.size} differ: at {wrong[0]}, {got[tuple(wrong[0])]} is not {expected[tuple(wrong[0])]}"
    )


@functools.cache
def _least_normal(dtype):
    return np.finfo(float32 if dtype == bfloat16 else dtype).tiny


def agree_loosely(tensor, expected, dtype, floor=1.0):
    """As `agree`, for sums in which an infinity may meet a zero or its opposite, in an order that is not defined."""
    agree(tensor, expected, dtype, floor=floor, spoiled=~np.isfinite(wide(expected)))


def agree_as_needed(found, expected, dtypes, needs, floor=1.0):
    for name, got, each, dtype, need in zip(found._fields, found, expected, dtypes, needs, strict=True):
        if need and each is not None:
            agree_loosely(got, each, dtype, floor)
        else:
            assert got is None, name
