"""What a graph asks of a product: an epilogue, and weights that are packed once."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from ruda import dnn, prim
from ruda.core import bfloat16, float16, float32
from ruda.core.metadata import expand
from ruda.dnn._matmul import api
from ruda.kernels import dsl, jit, operator
from ruda.kernels.dsl.arguments import pointer, scalar
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.axes import Axes
from ruda.kernels.skeletons.gemm import Strided, emit_panels
from ruda.kernels.skeletons.map import FusedMap
from tests.support.arrays import assert_close, exact, normal, on_device


@dataclass(frozen=True)
class ScaleClampAdd:
    most: dsl.Value

    def __call__(self, y, scale, residual):
        return dsl.minimum(dsl.tanh(y * scale), self.most) + residual


@operator
def mapped_product(plan: Builder, a: Ref, b: Ref, bias: Ref | None, scale: Ref, residual: Ref, most: Scalar) -> Ref:
    formula = ScaleClampAdd(scalar(most.to(float32, plan.name)))
    epilogue = FusedMap(formula, (expand(scale, residual.shape), residual), float32)
    if bias is None:
        result = api._matmul.emit(plan, a, b, None, None, "strict", epilogue)
    else:
        result = api._linear.emit(plan, a, b, bias, "relu", None, "strict", epilogue)
    assert all(call.kernel.name.startswith("gemm") for call in plan.calls)
    return result


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout"),
    [
        ((2, 13, 20), (20, 37), "contiguous"),
        ((2, 13, 20), (20,), "contiguous"),
        ((40,), (3, 40, 19), "reversed_axes"),
        pytest.param((8, 2**15), (2**15, 12), "contiguous", marks=pytest.mark.large, id="split"),
    ],
    ids=str,
)
def test_matmul_fuses_a_map_of_broadcast_and_whole_operands(a_shape, b_shape, layout, rng):
    a, b = normal(rng, *a_shape) / np.float32(a_shape[-1] ** 0.5), normal(rng, *b_shape)
    product = exact(a) @ exact(b)
    scale, residual = normal(rng, product.shape[-1]), normal(rng, *product.shape)
    result = mapped_product(a, b, None, scale, on_device(residual, layout), 0.5)
    assert_close(result, torch.tanh(product * exact(scale)).clamp(max=0.5) + exact(residual))


def test_linear_maps_after_its_bias_and_activation_and_rounds_once(rng):
    x, weight, bias = (normal(rng, *shape, dtype=float16) for shape in [(14, 24), (36, 24), (36,)])
    scale, residual = normal(rng, 14, 1), normal(rng, 14, 36, dtype=float16)
    activated = torch.relu(exact(x) @ exact(weight).T + exact(bias))
    result = mapped_product(x, weight, bias, scale, residual, 0.75)
    assert_close(result, torch.tanh(activated * exact(scale)).clamp(max=0.75) + exact(residual), float32)


@operator
def steady_product(plan: Builder, a: Ref, b: Ref) -> tuple[Ref, int]:
    """The product, and how many arrays were prepared for it."""
    plan._steady.add(b.array)
    return api._matmul.emit(plan, a, b, None, None, "strict"), len(plan._prepared)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout", "dtype"),
    [
        ((23, 37), (37, 45), "reversed_axes", float32),
        ((3, 17, 19), (3, 19, 33), "contiguous", float32),
        ((14, 37), (37, 45), "reversed_axes", float32),
        pytest.param((9, 2**17), (2**17, 16), "contiguous", float32, marks=pytest.mark.large),
        ((30, 41), (41, 45), "reversed_axes", bfloat16),
        pytest.param((50, 2500), (2500, 141), "reversed_axes", float32, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_a_cpu_packs_steady_weights_ahead(a_shape, b_shape, layout, dtype, runtime, rng):
    a, b = normal(rng, *a_shape, dtype=dtype), normal(rng, *b_shape, dtype=dtype)
    result, prepared = steady_product(a, on_device(b, layout))
    assert_close(result, exact(a) @ exact(b), dtype)
    assert prepared == (runtime.schedule == "cpu")


def test_one_row_reads_steady_weights_in_place(rng):
    a, b = normal(rng, 1, 64), normal(rng, 64, 80)
    result, prepared = steady_product(a, on_device(b, "reversed_axes"))
    assert_close(result, exact(a) @ exact(b))
    assert not prepared


@operator
def panels_of(plan: Builder, lines: Ref) -> Ref:
    batches, count, taps, run = lines.shape
    batch, line, tap = (Axes.of(lines.shape[at : at + 1], lines.strides[at : at + 1]) for at in range(3))
    return emit_panels(plan, Strided(pointer(lines), batch, line, 1, tap), (batches, count, taps, run), 16, float32)


def test_panels_hold_each_taps_runs_with_the_lines_side_by_side(rng):
    lines = normal(rng, 2, 21, 3, 11)
    found = panels_of(lines).numpy().transpose(0, 1, 4, 2, 3).reshape(2, 32, 3, 11)
    np.testing.assert_array_equal(found[:, :21], lines)


@pytest.mark.cuda
def test_tensor_cores_fuse_a_map(rng):
    a, b = normal(rng, 128, 256, dtype=float16) / float16.type(16), normal(rng, 256, 136, dtype=float16)
    scale, residual = normal(rng, 136), normal(rng, 128, 136, dtype=float16)
    mapped = jit(lambda a, b, scale, residual: prim.tanh(dnn.matmul(a, b, out_dtype=float32) * scale) + residual)
    expected = torch.tanh(exact(a) @ exact(b) * exact(scale)) + exact(residual)
    assert_close(mapped(a, b, scale, residual), expected)
    assert re.search("gemm_tensor +matmul . multiply . tanh . add", mapped.explain(a, b, scale, residual))
