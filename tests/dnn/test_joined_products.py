"""Under `jit`, products of one input and several steady weights are one launch."""

import numpy as np
import pytest

from ruda import dnn, prim
from ruda.kernels import asarray, jit
from tests.support.arrays import assert_close, normal

K = 24


def products_in(function, *arguments):
    return sum(" gemm" in line and "merge" not in line for line in function.explain(*arguments).splitlines())


@pytest.fixture
def layers(rng):
    """Three weights and biases on the device, and a function that applies them on the host."""
    weights, biases = ([asarray(normal(rng, n, *rest)) for n in (16, 8, 8)] for rest in ((K,), ()))

    def expected(x):
        return [x.astype(float) @ w.numpy().T + b.numpy() for w, b in zip(weights, biases, strict=True)]

    return weights, biases, expected


@pytest.mark.parametrize("rows", [(1,), (2, 7)], ids=str)
def test_joined_weights_of_several_sizes_follow_a_write(rows, layers, rng):
    weights, biases, expected = layers

    @jit
    def mixed(x):
        q, k, v = (dnn.linear(x, w, b) for w, b in zip(weights, biases, strict=True))
        return dnn.softmax(q), dnn.softmax(k), dnn.softmax(v)

    x = normal(rng, *rows, K)
    assert products_in(mixed, x) == 1
    for written in (weights[0], weights[2], biases[1]):
        for got, scores in zip(mixed(x), expected(x), strict=True):
            assert_close(got, np.exp(scores) / np.exp(scores).sum(-1, keepdims=True))
        written[...] = normal(rng, *written.shape)


def test_a_product_that_has_an_epilogue_or_is_returned_stays_apart(layers, rng):
    weights, biases, expected = layers

    @jit
    def gated(x):
        returned, gate, up = (dnn.linear(x, w, b) for w, b in zip(weights, biases, strict=True))
        return returned, prim.relu(gate) * up

    x = normal(rng, 14, K)
    (returned, product), (first, gate, up) = gated(x), expected(x)
    assert products_in(gated, x) == 3
    assert_close(returned, first)
    assert_close(product, np.maximum(gate, 0) * up)


def test_products_on_both_sides_of_a_write_to_their_input_stay_apart(layers, rng):
    (_, a, b), _, _ = layers

    @jit
    def stepped(x):
        before = dnn.matmul(x, a.swapaxes(0, 1))
        x[0] = 1
        return dnn.matmul(before.swapaxes(0, 1), dnn.matmul(x, b.swapaxes(0, 1)))

    x = normal(rng, 14, K)
    got, before = stepped(asarray(x)), x.astype(float) @ a.numpy().T
    x[0] = 1
    assert_close(got, before.T @ (x.astype(float) @ b.numpy().T))


def test_weights_that_are_arguments_are_not_joined(layers, rng):
    (_, a, b), _, _ = layers
    scores = jit(lambda x, a, b: dnn.matmul(dnn.linear(x, a), dnn.linear(x, b).swapaxes(0, 1)))
    assert products_in(scores, normal(rng, 14, K), a, b) == 3
