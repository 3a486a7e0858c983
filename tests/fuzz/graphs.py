"""Random functions of tensors, as source text: operators, views, and writes in place, on arguments that may alias."""

import math
import re

import numpy as np

from ruda import dnn, fft, kernels, prim
from ruda.core import RudaError
from ruda.kernels import asarray
from ruda.kernels.graph import Trace
from tests.support.tuning import scale

_SHAPES = [(2, 4, 3, 3), (1, 4, 2, 3), (2, 2, 4, 4), (4, 4), (3, 8), (2, 3, 4), (12,), (4, 1), (1, 1, 4, 4), (0, 4), ()]
_DTYPES = ["float32"] * 8 + ["float16", "bfloat16", "complex64"]
_LARGEST = 1500
_SCOPE = {
    "dnn": dnn,
    "fft": fft,
    "prim": prim,
    "rk": kernels,
    "scale": scale,
    "both": prim.elementwise(lambda a, b: (a + b, a - b)),
}
# In these, x is the first operand, y and z broadcast to it, and n is a number. All are continuous.
_MAPS = [
    *("{x} + {y}", "{x} - {y}", "{y} * {x}", "{x} * {n}", "{n} + {x}", "-{x}", "abs({x})", "prim.tanh({x})"),
    *("prim.relu({x})", "prim.maximum({x}, {y})", "prim.where({y} > 9e3, {z}, {x})", "both({x}, {y})[1]"),
    *("{x}.copy()", "{x}.copy()", "{x}.contiguous()", "{x}.contiguous('channels_last')", "{x}.astype({dtype!r})"),
    *("rk.zeros_like({x})", "rk.full_like({x}, {n})", "{x} + rk.arange({x}.size).reshape({x}.shape) / 64"),
    *("prim.complex({x}, {y})", "prim.flip({x}, {axis})", "prim.concatenate([{x}, {x}], {axis})"),
    *("prim.complex({x}, {y}).imag * {x}", "({x} * {y}).real + {x}.imag"),
]
# In these, s is a small integer and mode one of pad's.
_MOVES = [
    *("prim.roll({x}, {s}, {axis})", "prim.roll({x}, {s}, {axis})", "prim.roll({x}, ({s}, 1), (0, -1))"),
    *("prim.roll({x}, {s})", "prim.pad({x}, 1, constant_values={n})", "prim.pad({x}, ({s} % 3, 1), {mode!r})"),
    *("prim.concatenate([{x}, {x} * {y}, {x}], {axis})", "prim.stack([{x} + {n}, {x}], {axis})", "fft.fftshift({x})"),
]
_OPERATORS = [
    *("prim.sum({x}, {axis}, keepdims=True)", "prim.max({x}, {axis})", "prim.cumsum({x}, {axis})", "prim.mean({x})"),
    *("dnn.softmax({x}, {axis})", "dnn.layer_norm({x}, eps=1.0)", "dnn.rms_norm({x}, eps=a)", "prim.sort({x}, {axis})"),
    *("fft.rfft({x})", "fft.fft({x}, axis={axis})", "dnn.matmul({x}, {x}.swapaxes(-1, -2))"),
    *("dnn.avg_pool2d({x}, 2, stride=1)", "dnn.max_pool2d({x}, 2, padding=1)", "prim.take({x}, [0, -1, 0], {axis})"),
]
_WRITES = [
    *("{x} += {y}", "{x} *= {n}", "{x}[...] = {y}", "{x}[...] = {y}", "{x}[...] = {n}", "{x}[...] = {x} * {n} + {y}"),
    *("prim.add({y}, {z}, out={x})", "prim.tanh({y}, out={x})", "both({x}, {y}, out=({x}, {y}))"),
    "rk.require(lambda v: (v == v) | (v != v), {y}, message='never', spoils=[{x}])",
    "scale.launch({x}.copy(), {x}, {n}, {x}.size, grid={x}.size, group=1)",
]


class Program:
    """`source` defines `function(x0, x1, x2, a)`, which captures the list `W`. `cuts` make its arguments of `memories`.

    Each statement is tried out under a trace, which compiles nothing, and left out if an operator refuses it.
    """

    def __init__(self, number, length):
        self._rng = rng = np.random.default_rng(number)
        self._trace, self._lines, self._names, self._captured = Trace(), [], [], []
        self._scope = _SCOPE | {"W": self._captured, "a": 0.5}
        shape, dtype = self._choice(_SHAPES), self._choice(_DTYPES)
        self.memories = [(3 * math.prod(shape) + 48, self._choice([dtype, self._choice(_DTYPES)])) for _ in range(3)]
        self.cuts = [self._cut(at, shape) for at in range(3)]
        self.weights = []
        for at, x in enumerate(self.arguments([asarray(host) for host in self.draw(rng, self.memories)])):
            self._scope[f"x{at}"] = self._trace.argument(x)
            self._names.append(f"x{at}")
        steps = [self._view] * 5 + [self._map] * 6 + [self._write] * 4 + [self._operator] * 2
        steps += [self._convolution, self._products, self._attention, self._update, self._weight, self._again]
        steps += [self._move, self._stencil, self._borders] * self._choice([0, 1, 4])
        while len(self._lines) < length:
            self._choice(steps)()
        unread = [name for name in self._names[3:] if len(re.findall(rf"\b{name}\b", " ".join(self._lines))) == 1]
        results = [self._names[-1], *(name for name in unread if rng.random() < 0.8), *[self._tensor()] * (length % 2)]
        body = "".join(f"    {line}\n" for line in self._lines)
        self.source = f"def function(x0, x1, x2, a):\n{body}    return [{', '.join(results)}]\n"
        self.dtypes = {self._scope[name].dtype for name in self._names}

    @staticmethod
    def draw(rng, kinds):
        """A host array for each shape and dtype."""
        parts = [(rng.uniform(-1, 1, (2, *np.atleast_1d(shape).astype(int))), dtype) for shape, dtype in kinds]
        return [np.array(x[0] + 1j * x[1] if dtype == "complex64" else x[0]).astype(dtype) for x, dtype in parts]

    def arguments(self, memories, moves=(0, 0, 0)):
        """Each lies `16 * move` elements further on."""
        found = []
        for (memory, start, step, shape, order), move in zip(self.cuts, moves, strict=True):
            flat = memories[memory][start + 16 * move :][::step][: math.prod(shape)]
            found.append(flat.reshape([shape[axis] for axis in order]).permute(np.argsort(order).tolist()))
        return found

    def function(self, weights):
        scope = _SCOPE | {"W": weights, "__name__": "program"}
        exec(self.source, scope)
        return scope["function"]

    def _cut(self, at, shape):
        rank = len(shape)
        order = self._choice([[*range(rank)]] * 2 + [[0, *range(2, rank), 1] if rank > 2 else [*range(rank)][::-1]])
        return self._choice([at, at, 0]), self._choice([0, 0, 0, 1, 16]), self._choice([1, 1, 1, 2]), shape, order

    def _choice(self, options):
        return options[self._rng.integers(len(options))]

    def _tensor(self, holds=lambda x: True):
        """The name of one, more likely a recent one."""
        names = [name for name in self._names if holds(self._scope[name])] or self._names
        return names[-min(self._rng.geometric(0.4), len(names))] if self._rng.random() < 0.7 else self._choice(names)

    def _run(self, line):
        try:
            self._trace.run(lambda: exec(line, self._scope))
        except (RudaError, IndexError):
            return False
        return True

    def _add(self, expression):
        """The name of its result. If there is none, that of another tensor will do."""
        name = f"v{len(self._names)}"
        if self._run(f"{name} = {expression}") and self._scope[name].size <= _LARGEST:
            self._lines.append(f"{name} = {expression}")
            self._names.append(name)
        return self._names[-1]

    def _fields(self, x):
        shape = self._scope[x].shape

        def fits(y):
            return y.ndim <= len(shape) and all(n in (1, m) for n, m in zip(y.shape[::-1], shape[::-1], strict=False))

        axis, n = int(self._rng.integers(max(len(shape), 1))), self._choice(["0.5", "-1.5", "a", "a", "(1 - a)"])
        return {"x": x, "y": self._tensor(fits), "z": self._tensor(fits), "n": n, "axis": axis}

    def _map(self):
        self._add(self._choice(_MAPS).format(**self._fields(self._tensor()), dtype=self._choice(_DTYPES)))

    def _operator(self):
        self._add(self._choice(_OPERATORS).format(**self._fields(self._tensor())))

    def _write(self, x=None):
        if self._run(line := self._choice(_WRITES).format(**self._fields(x or self._tensor()))):
            self._lines.append(line)

    def _view(self, x=None):
        shape = self._scope[x := x or self._tensor()].shape
        cuts = [self._choice([":"] * 5 + ["::-1", "1:", ":-1", "::2", "1::2", "0", ":1", "None"]) for _ in shape]
        split = next(((*shape[:at], 2, n // 2, *shape[at + 1 :]) for at, n in enumerate(shape) if n % 2 == 0), (-1,))
        views = [f"[{', '.join(cuts) or '...'}]"] * 3 + [f".permute({self._rng.permutation(len(shape)).tolist()})"] * 2
        views += [f".reshape({each})" for each in (-1, shape[::-1], split, (-1, *shape[2:]), (*shape[:-2], -1))]
        views += [f".expand({tuple(2 if n == 1 else n for n in (*[1] * (1 not in shape), *shape))})", ".real"]
        views += [".real", ".imag"] * 3 * (self._scope[x].dtype.kind == "c")
        return self._add(x + self._choice(views))

    def _new_weight(self, shape, dtype):
        self.weights.append((shape, str(dtype)))
        self._captured.append(asarray(self.draw(self._rng, self.weights[-1:])[0]))
        return f"W[{len(self.weights) - 1}]"

    def _weight(self):
        like = self._scope[self._tensor()]
        self._add(self._new_weight(self._choice([like.shape, like.shape[-1:]]), like.dtype))

    def _again(self):
        if earlier := [line.partition(" = ")[2] for line in self._lines if re.match(r"v\d+ = ", line)]:
            self._add(self._choice(earlier))
            self._map()

    def _meddle(self):
        """Something may come between the steps of a pattern that a pass looks for."""
        if self._rng.random() < 0.3:
            self._choice([self._write, self._write, self._map])()

    def _update(self):
        """As a functional program writes a cache."""
        copy = self._add(f"{(x := self._tensor())}.copy()")
        self._meddle()
        self._write(self._view(copy))
        self._meddle()
        if self._rng.random() < 0.6 and self._run(line := f"{x}[...] = {copy}"):
            self._lines.append(line)

    def _move(self, x=None):
        fields = {
            "s": self._choice([1, -1, 1, -1, 0, 2]),
            "mode": self._choice(["edge", "wrap", "reflect", "symmetric"]),
        }
        return self._add(self._choice(_MOVES).format(**self._fields(x or self._tensor()), **fields))

    def _windows(self, x, count):
        """Views of one shape, at several shifts."""
        shape = self._scope[x].shape
        lengths = [max(n - self._choice([0, 1, 2, 2, 99]), min(n, 1)) for n in shape]
        starts = [[self._rng.integers(n - m + 1) for n, m in zip(shape, lengths, strict=True)] for _ in range(count)]
        cuts = [", ".join(f"{at}:{at + m}" for at, m in zip(each, lengths, strict=True)) for each in starts]
        return [f"{x}[{each or '...'}]" for each in cuts]

    def _stencil(self):
        x, count = self._tensor(), self._choice([2, 2, 3, 4])
        if self._rng.random() < 0.5:
            terms = [x, *(self._move(x) for _ in range(count - 1))]
        else:
            terms = self._windows(self._move(x) if self._rng.random() < 0.6 else x, count)
        self._meddle()
        target = self._choice([terms[0], terms[0], "x0", "x1", "x2"])
        if self._rng.random() < 0.4 and self._run(line := f"{target} += 0.5 * ({' + '.join(terms[1:])})"):
            self._lines.append(line)
        else:
            self._add(f"{terms[0]} - 0.5 * ({' + '.join(terms[1:])})")

    def _borders(self):
        """Assignments to one box after another, from the same array or from its original."""
        x = self._tensor()
        new = self._choice([x, *[self._add(self._choice(["{}.copy()", "rk.zeros_like({})", "-{}"]).format(x))] * 3])
        for _ in range(self._choice([1, 2, 4])):
            target, a, b = self._windows(new, 3)
            a, b = (each.replace(new, self._choice([x, new]), 1) for each in (a, b))
            if self._run(line := f"{target} = {self._choice(['a', '0', a, f'{a} + {b}'])}"):
                self._lines.append(line)
            self._meddle()

    def _convolution(self):
        like = self._scope[x := self._tensor(lambda x: x.ndim == 4)]
        if like.ndim == 4:
            if self._rng.random() < 0.5:
                x = self._add(f"prim.pad({x}, [(0, 0), (0, 0), (1, 0), (1, 1)], constant_values={self._choice('00a')})")
                self._meddle()
            side, channels = self._choice([1, 3]), like.shape[1]
            weight = self._new_weight((channels, channels, side, side), like.dtype)
            y = self._add(f"dnn.conv2d({x}, {weight}, padding={side // 2})")
            if self._rng.random() < 0.3:
                mean = self._new_weight((channels,), like.dtype)
                self._add(f"dnn.batch_norm({y}, running_mean={mean}, running_var={mean} * {mean} + 1)")

    def _products(self):
        like = self._scope[x := self._tensor(lambda x: x.ndim)]
        products = []
        for _ in range(self._choice([1, 2, 2, 3]) * bool(like.ndim)):
            weight = self._new_weight((like.shape[-1],) * 2, like.dtype)
            products.append(self._add(f"dnn.linear({x}, {self._add(weight) if self._rng.random() < 0.2 else weight})"))
            self._meddle()
        for y in products:
            self._add(self._choice([*_OPERATORS[:6], "{x} * {y}", "{x}[..., ::-1] + {n}"]).format(**self._fields(y)))

    def _attention(self):
        shape = self._scope[x := self._tensor(lambda x: x.ndim == 4 and x.shape[1] % 2 == 0)].shape
        if len(shape) == 4:
            key = self._add(f"{x}[:, ::2, None].expand(-1, -1, 2, -1, -1).reshape({shape})")
            self._meddle()
            self._add(f"dnn.attention({x}, {key}, {key}, scale=0.1)")
