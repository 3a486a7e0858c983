"""What a graph asks of a convolution: a map fused into each algorithm."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from ruda.core import float16, float32
from ruda.core.metadata import expand
from ruda.dnn.convolution import _col2im
from ruda.dnn.convolution._operators import convolve, x_backward
from ruda.kernels import dsl, operator
from ruda.kernels.dsl.arguments import scalar
from ruda.kernels.plan import Builder, Ref, Scalar, plans
from ruda.kernels.skeletons.map import FusedMap
from tests.support import convolutions
from tests.support.arrays import assert_close, exact, normal, on_device
from tests.support.convolutions import FIRST, LAST, Problem


@dataclass(frozen=True)
class ScaleFloorAdd:
    """It turns a NaN into the floor."""

    floor: dsl.Value

    def __call__(self, y, scale, residual):
        return dsl.where(y * scale > self.floor, y * scale, self.floor) + residual


def mapped(y, scale, residual, floor=-0.5):
    return torch.where(y * exact(scale) > floor, y * exact(scale), floor) + exact(residual)


def _epilogue(plan, scale, residual, floor):
    return FusedMap(
        ScaleFloorAdd(scalar(floor.to(float32, plan.name))), (expand(scale, residual.shape), residual), float32
    )


@operator
def forward(
    plan: Builder, x: Ref, weight: Ref, bias: Ref, scale: Ref, residual: Ref, floor: Scalar, given, transposed
) -> Ref:
    return convolve.emit(plan, x, weight, bias, given, None, None, transposed, _epilogue(plan, scale, residual, floor))


@operator
def backward(plan: Builder, weight: Ref, grad: Ref, scale: Ref, residual: Ref, floor: Scalar, given) -> Ref:
    return x_backward.emit(plan, residual, weight, grad, given, epilogue=_epilogue(plan, scale, residual, floor))


def check(problem, strategy, layout, rng, dtype=float32):
    x, weight, grad = problem.operands(rng, dtype).values()
    bias, scale = normal(rng, grad.shape[1]), normal(rng, grad.shape[1], *[1] * (x.ndim - 2))
    longer = {"output_padding": 0} if problem.transposed else {}
    options = {"stride": 1, "padding": 0} | longer | {"dilation": 1, "groups": 1} | problem.options
    given = x.ndim - 2, *options.values(), strategy, "strict"
    result = forward(
        on_device(x, layout), weight, bias, scale, on_device(grad, layout), -0.5, given, problem.transposed
    )
    reference = convolutions.convolve_transposed if problem.transposed else convolutions.convolve
    assert_close(result, mapped(reference(exact(x), exact(weight), exact(bias), **options), scale, grad), float32)


@pytest.mark.parametrize(
    ("problem", "strategy", "layout", "dtype"),
    [
        (Problem((2, 12, 7, 9), (20, 12, 3, 3), {"padding": 1}), "implicit_gemm", LAST, float16),
        (Problem((2, 12, 7, 9), (20, 12, 3, 3), {"padding": 1}), "winograd", LAST, float32),
        (Problem((2, 20, 7, 9), (20, 1, 3, 3), {"padding": 1, "groups": 20}), "direct", LAST, float32),
        (Problem((2, 2, 7, 19), (2, 1, 3, 3), {"padding": 1, "groups": 2}), "direct", FIRST, float32),
        (Problem((2, 5, 9), (5, 6, 2), {"stride": 3}, transposed=True), "implicit_gemm", LAST, float32),
        (Problem((2, 5, 9), (5, 6, 2), {"stride": 2}, transposed=True), "implicit_gemm", FIRST, float32),
    ],
)
def test_each_algorithm_fuses_a_map(problem, strategy, layout, dtype, rng):
    check(problem, strategy, layout, rng, dtype)


def test_col2im_fuses_a_map_in_each_box(rng, monkeypatch):
    monkeypatch.setattr(_col2im, "_MOST_BYTES", {"cpu": 1500, "gpu": 1500})
    plans.clear()
    check(Problem((19, 4, 6, 7), (4, 3, 3, 2), {"stride": (2, 3)}, transposed=True), "col2im", LAST, rng)
    plans.clear()


def test_a_data_gradient_is_mended_under_a_map_that_hides_nans(rng):
    problem = Problem((2, 3, 6, 8), (2, 3, 3, 3), {"padding": 1})
    x, weight, grad = problem.operands(rng).values()
    weight[1, 0, 0, 0], scale = np.nan, normal(rng, 3, 1, 1)
    given = 2, 1, 1, 1, 1, "implicit_gemm", "strict"
    result = backward(weight, on_device(grad, LAST), scale, on_device(x, LAST), -0.5, given)
    gradient = torch.nn.grad.conv2d_input(x.shape, exact(weight), exact(grad), padding=1)
    assert not gradient[:, 0, -1].isnan().any()
    assert_close(result, mapped(gradient, scale, x))
