"""Products, convolutions and attention at full size. As a program, it prints what GPUs' compilers make of them.

Run `python -m tests.support.hot_kernels [PATTERN]` with the tools of the environment `gpu-compilers`.
"""

import argparse
import functools
import itertools
import re

import ruda.kernels as rk
from ruda import dnn
from ruda.core import float16, float32
from tests.support import gpu_compilers


def product(order, dtype, rows=4096, columns=4096, k=4096):
    """`order` has an N for an operand that lies by rows, and a T for one that lies by columns."""
    a, b = (
        rk.empty(shape, dtype) if letter == "N" else rk.empty(shape[::-1], dtype).permute(1, 0)
        for letter, shape in zip(order, ((rows, k), (k, columns)), strict=True)
    )
    dnn.matmul(a, b)


def layer(dtype, columns=3072):
    dnn.linear(rk.empty((4096, 768), dtype), rk.empty((columns, 768), dtype), rk.empty(columns), activation="gelu")


def convolution(direction, layout, dtype, inputs=128, outputs=128, size=28, kernel=3, stride=1, groups=1):
    def image(*shape):
        batch, channels, *plane = shape
        return (
            rk.empty(shape, dtype)
            if layout == "NCHW"
            else rk.empty((batch, *plane, channels), dtype).permute(0, 3, 1, 2)
        )

    x, weight = image(32, inputs, size, size), image(outputs, inputs // groups, kernel, kernel)
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    if direction == "forward":
        dnn.conv2d(x, weight, **options)
    else:
        gradient = dnn.conv2d_x_backward if direction == "dx" else dnn.conv2d_weight_backward
        gradient(x, weight, image(32, outputs, size // stride, size // stride), **options)


def attention(direction, dtype, width, queries=2048, group=1, masked=False, biased=False):
    """Whether it is causal is an argument of the same kernels."""
    q, kv = rk.empty((4, 8 * group, queries, width), dtype), rk.empty((4, 8, 2048, width), dtype)
    options = {"attn_mask": rk.empty((queries, 2048), bool)} if masked else {}
    options |= {"attn_bias": rk.empty((queries, 2048), dtype), "dropout_p": 0.1, "seed": 0} if biased else {}
    if direction == "forward":
        dnn.attention(q, kv, kv, **options)
    else:
        dnn.attention_backward(q, kv, kv, q, q, rk.empty((*q.shape[:-1], 2)), **options)


def _workloads(dtype):
    for order in ("NN", "NT", "TN", "TT"):
        yield f"product {order}", functools.partial(product, order, dtype)
    yield "product odd", functools.partial(product, "NN", dtype, 4001, 4001, 4001)
    yield "product small", functools.partial(product, "NT", dtype, 192, 320, 1024)
    yield "linear", functools.partial(layer, dtype)
    yield "linear odd", functools.partial(layer, dtype, 50257)
    for rows, order in ((1, "NT"), (8, "NT"), (8, "NN")):
        yield f"product {order} of {rows} rows", functools.partial(product, order, dtype, rows)
    layers = {
        "3x3": {},
        "3x3/2": {"outputs": 256, "stride": 2},
        "1x1": {"inputs": 256, "outputs": 64, "size": 56, "kernel": 1},
        "7x7/2": {"inputs": 3, "outputs": 64, "size": 224, "kernel": 7, "stride": 2},
        "depthwise": {"groups": 128},
    }
    for (name, options), layout, direction in itertools.product(
        layers.items(), ("NCHW", "NHWC"), ("forward", "dx", "dw")
    ):
        yield f"conv {name} {layout} {direction}", functools.partial(convolution, direction, layout, dtype, **options)
    kinds = {"attention": {}, "masked attention": {"group": 4, "masked": True}, "biased attention": {"biased": True}}
    for width in (64, 128):
        for (kind, options), direction in itertools.product(kinds.items(), ("forward", "backward")):
            yield f"{kind} {width} {direction}", functools.partial(attention, direction, dtype, width, **options)
        for group in (1, 4, 8):
            yield f"decoding {width} by {group}", functools.partial(attention, "forward", dtype, width, 1, group)


WORKLOADS = {f"{name} {dtype}": workload for dtype in (float32, float16) for name, workload in _workloads(dtype)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--gpu", nargs="+", choices=gpu_compilers.GPUS, default=list(gpu_compilers.GPUS))
    options = parser.parse_args()
    print("| Workload | GPU | Kernel | Items | Registers | Spilled | Waves | Local bytes |\n" + "|---" * 8 + "|")
    for name, target in itertools.product(filter(re.compile(options.pattern).search, WORKLOADS), options.gpu):
        for function in gpu_compilers.planned(target, WORKLOADS[name]):
            code, local = gpu_compilers.built(target, function), gpu_compilers.local_bytes(target, function)
            cells = name, target, function.name, function.group[0], code.registers, code.spills, code.waves, local
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
