"""A CPU packs a planar image with a few vector loads for each vector of positions, though its rows end midway."""

import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from tests.support.arrays import assert_close, differentiated, normal
from tests.support.runtimes import twin


@pytest.mark.parametrize(("stride", "vector_bytes"), [(2, 16), pytest.param(1, 64, marks=pytest.mark.large)])
def test_rows_of_any_length(stride, vector_bytes, runtime, rng):
    if runtime.schedule != "cpu":
        pytest.skip("only the CPU schedule packs")
    options = {"stride": stride, "padding": (1, 0)}
    with rk.use(twin(runtime, vector_bytes=vector_bytes, vector_registers=32)):
        for width in (7, 23):
            x, weight = normal(rng, 2, 19, 3, width), normal(rng, 5, 19, 3, 3)
            expected, grad, (_, of_weight) = differentiated(lambda *x: F.conv2d(*x, **options), rng, x, weight)
            assert_close(dnn.conv2d(x, weight, **options, strategy="implicit_gemm"), expected)
            assert_close(dnn.conv2d_weight_backward(x, weight, grad, **options, strategy="implicit_gemm"), of_weight)
