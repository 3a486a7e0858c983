"""Seeded random problems from the kernel groups, to find slow corners: odd sizes, batch 1 and both memory formats.

Sizes are drawn evenly on a logarithmic scale, again and again until the problem takes about 0.2 to 10 ms on two cores.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from random import Random

import torch
from torch.nn import functional as F

from benchmarks import attention, conv, fft, indexing, matmul, norms, pooling, prim, sampling, sort
from benchmarks.method import Setting, Workload

_FLOPS = 4e7, 1.5e9
_ELEMENTS = 3e5, 6e6


class _Draw(Random):
    def size(self, low: int, high: int) -> int:
        """A third of them are multiples of 8."""
        n = round(low * math.pow(high / low, self.random()))
        return n // 8 * 8 if n >= 8 + low and self.random() < 1 / 3 else n

    def batch(self) -> int:
        return self.choice((1, 1, 1, 2, 3, 4, 8, 13))

    def shape(self, *ranges: tuple[int, int]) -> tuple[int, ...]:
        while True:
            shape = tuple(self.size(*each) for each in ranges)
            if _ELEMENTS[0] <= math.prod(shape) <= _ELEMENTS[1]:
                return shape

    def images(self) -> tuple[int, ...]:
        while True:
            side = self.size(6, 256)
            shape = self.batch(), self.size(3, 1024), side, round(side * self.uniform(1, 1.5))
            if _ELEMENTS[0] <= math.prod(shape) <= _ELEMENTS[1]:
                return shape

    def one_of(self, workloads: Iterable[Workload]) -> Workload:
        return self.choice(list(workloads))


def _product(draw: _Draw, setting: Setting) -> Workload:
    while True:
        batch = draw.size(2, 256) if draw.random() < 0.25 else 1
        m, k, n = draw.size(1, 4096), draw.size(8, 4096), draw.size(8, 4096)
        if _FLOPS[0] <= 2 * batch * m * k * n <= _FLOPS[1]:
            return matmul.product(setting, batch, m, k, n, draw.choice(("NN", "NT", "TN", "TT")))


def _convolution(which: str, transposed: bool = False) -> Callable[[_Draw, Setting], Workload]:
    def make(draw: _Draw, setting: Setting) -> Workload:
        while True:
            kind = "dense" if transposed else draw.choice(("dense",) * 4 + ("depthwise", "grouped"))
            groups = {"dense": 1, "depthwise": draw.size(8, 1024), "grouped": draw.choice((2, 4, 8, 32))}[kind]
            inputs, outputs = (groups * (1 if kind == "depthwise" else draw.size(3, 512 // groups)) for _ in range(2))
            kernel = draw.choice((2, 3, 4) if transposed else (3, 3, 5, 7) if groups > 1 else (1, 1, 3, 3, 3, 5, 7))
            stride, side, batch = 2 if transposed else draw.choice((1, 1, 2)), draw.size(6, 160), draw.batch()
            size = side, round(side * draw.uniform(1, 1.5))
            positions = batch * math.prod(size) / (1 if transposed else stride**2)
            # A depthwise layer waits for memory.
            flops = 2 * positions * outputs * max(inputs // groups * kernel**2, 64)
            if _FLOPS[0] <= flops <= _FLOPS[1] and batch * inputs * math.prod(size) <= _ELEMENTS[1]:
                layer = conv.Layer(inputs, outputs, size, kernel, stride, 1, groups, batch, draw.random() < 0.5)
                found = conv.convolution(setting, layer._replace(transposed=transposed), which)
                return found._replace(name=f"{batch} of {found.name}")

    return make


def _attention(draw: _Draw, setting: Setting) -> Workload:
    while True:
        heads, keys, width = draw.size(1, 64), draw.size(24, 2048), draw.choice((32, 40, 64, 64, 80, 96, 128))
        queries = keys if draw.random() < 0.7 else draw.size(1, 512)
        if _FLOPS[0] <= 4 * heads * queries * keys * width <= _FLOPS[1]:
            layer = attention.Layer(heads, queries, keys, width, is_causal=queries == keys and draw.random() < 0.4)
            is_backward = draw.random() < 0.4
            found = attention.passes(setting, layer, is_backward)
            return found._replace(name=found.name + " backward" * is_backward)


def _pooling(draw: _Draw, setting: Setting) -> Workload:
    kind, window, shape = draw.choice(("max", "avg", "adaptive_avg", "adaptive_max")), draw.randint(2, 3), draw.images()
    options = ("stride", draw.randint(1, 2)), ("padding", draw.randint(0, 1))
    if kind.startswith("adaptive"):
        layer = pooling.Layer(f"{shape[0]} of, to {(window := draw.randint(1, 6))},", kind, shape, window)
    else:
        layer = pooling.Layer(
            f"{shape[0]} of, k{window} s{options[0][1]} p{options[1][1]},", kind, shape, window, options
        )
    return draw.one_of(pooling.passes(setting, layer))


def _resizing(draw: _Draw, setting: Setting) -> Workload:
    shape, factor = draw.images(), draw.choice((0.5, 0.7, 1.3, 2))
    mode, size = draw.choice(("nearest", "bilinear", "bicubic")), tuple(int(n * factor) for n in shape[2:])
    return draw.one_of(sampling.resize_passes(setting, sampling.Resize(f"{shape[0]} of,", mode, shape, size)))


def _norm(draw: _Draw, setting: Setting) -> Workload:
    kind = draw.choice(("layer", "batch", "group", "softmax"))
    if kind == "softmax":
        name, shape = draw.choice(("softmax", "log_softmax")), draw.shape((1, 10**5), (4, 10**6))
        return draw.one_of(norms.softmax(setting, name, shape, draw.choice((-1, -1, 0)) if shape[0] > 1 else -1))
    if kind == "layer":
        shape = draw.shape((1, 10**5), (16, 10**5))
        return draw.one_of(norms.norm(setting, kind, shape, lambda x, w, b: F.layer_norm(x, w.shape, w, b)))
    shape, is_channels_last = draw.images(), draw.random() < 0.5
    if kind == "batch":
        return draw.one_of(norms.norm(setting, kind, shape, norms.batch_norm, is_channels_last, training=True))
    n = draw.choice([n for n in range(1, 33) if shape[1] % n == 0])
    found = norms.norm(setting, kind, shape, lambda x, w, b: F.group_norm(x, n, w, b), is_channels_last, groups=n)
    return draw.one_of(each._replace(name=f"{each.name}, {n} groups") for each in found)


def _primitive(draw: _Draw, setting: Setting) -> Workload:
    x, axis = setting.normal(*draw.shape((2, 10**5), (2, 10**5))), draw.randint(0, 1)
    title, kind = "×".join(map(str, x.shape)), draw.choice(("reduce", "reduce", "map", "scan", "take"))
    if kind == "reduce":
        return prim.reduction(draw.choice(("sum", "max", "argmax", "var")), x, axis)
    if kind == "scan":
        return indexing.cumsum(f"{title}, axis {axis}", x, axis)
    if kind == "take":
        return indexing.take(f"rows of {title}", x, torch.randint(len(x), (len(x),), device=x.device))
    others = {"a row": x[0].clone(), "a column": x[:, :1].clone(), "a transpose": x.T.contiguous().T}
    name = draw.choice(list(others))
    return prim.streaming(f"{title} plus {name}", lambda a, b: a + b, torch.add, lambda a, b: a + b, x, others[name])


def _sorting(draw: _Draw, setting: Setting) -> Workload:
    keys, make = (
        setting.normal(*draw.shape((1, 10**4), (32, 10**6))),
        draw.choice((sort.sort, sort.argsort, sort.top_ten)),
    )
    return make("×".join(map(str, keys.shape)), keys)


def _transform(draw: _Draw, setting: Setting) -> Workload:
    batch, *lengths = draw.shape((1, 10**4), *draw.choice(([(16, 10**5)], [(16, 2048)] * 2)))
    if draw.random() < 0.4:
        lengths = [2 ** round(math.log2(n)) for n in lengths]
    return draw.one_of(fft.transforms(setting, batch, tuple(lengths)))


_KINDS: dict[str, tuple[int, Callable[[_Draw, Setting], Workload]]] = {
    "matmul": (24, _product),
    "conv": (30, _convolution("forward")),
    "dgrad": (20, _convolution("x")),
    "wgrad": (20, _convolution("weight")),
    "conv_transpose": (8, _convolution("forward", transposed=True)),
    "attention": (14, _attention),
    "pooling": (16, _pooling),
    "resizing": (12, _resizing),
    "norms": (18, _norm),
    "prim": (18, _primitive),
    "sort": (8, _sorting),
    "fft": (12, _transform),
}


def workloads(setting: Setting) -> Iterator[Workload]:
    """200 of them. Each depends only on the seed, its kind and its number, with which its name begins."""
    for kind, (count, make) in _KINDS.items():
        for label in map("{} {}:".format, itertools.repeat(kind), range(count)):
            if setting.pattern in label:
                found = make(_Draw(f"{setting.seed} {label}"), setting)
                yield found._replace(name=f"{label} {found.name}")
