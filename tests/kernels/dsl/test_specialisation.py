from dataclasses import dataclass

import numpy as np
import pytest

from ruda.core import DTypeError, KernelError, OptionError
from ruda.kernels import asarray, empty
from ruda.kernels.dsl import Pointer, Value, kernel

OFFSETS = [0]


@dataclass(frozen=True)
class Scaled:
    data: Pointer
    scale: Value
    negate: bool


@kernel
def affine(x: Scaled, shift: Value, out):
    value = x.data[0] * x.scale + shift + OFFSETS[0]
    out[0] = -value if x.negate else value


def evaluate(x, scale, shift, negate=False):
    out = empty(1)
    affine.launch(Scaled(x, np.float32(scale), negate), shift, out, grid=1, group=1)
    return out.item()


def test_scalars_and_offsets_are_run_time_arguments():
    x = asarray([1.0, 2, 3])
    assert evaluate(x, 2, 0.5) == 2.5
    traces = len(affine._traces)
    assert [evaluate(x[i:], i, 0.25 * i) for i in (1, 2)] == [2.25, 6.5]
    assert len(affine._traces) == traces


def test_python_fields_and_captured_values_specialise():
    x = asarray([1.0])
    assert (evaluate(x, 2, 0.0), evaluate(x, 2, 0.0, negate=True)) == (2, -2)
    OFFSETS[0] = 10
    try:
        assert evaluate(x, 2, 0.0) == 12
    finally:
        OFFSETS[0] = 0


def test_constants_that_compare_equal_are_still_distinct():
    @kernel
    def reciprocal(x, zero, out):
        out[0] = 1 / (x[0] * zero)

    results, out = [], empty(1)
    for zero in (0.0, -0.0):
        reciprocal.launch(asarray([1.0]), zero, out, grid=1, group=1)
        results.append(out.item())
    assert results == [np.inf, -np.inf]


def test_an_int_argument_widens_when_it_must():
    @kernel
    def double(n: Value, out):
        out[0] = n + n

    out = empty(1, np.int64)
    for n in (5, 2**30 + 1, -(2**40)):
        double.launch(n, out, grid=1, group=1)
        assert out.item() == 2 * n


@pytest.mark.parametrize(("target", "marker"), [("opencl", "__kernel"), ("cuda", "__global__")])
def test_generated_code_keeps_the_python_names(target, marker):
    source = affine.source(Scaled(empty(1), np.float32(1), True), 1.0, empty(1), target=target, group=1)
    assert marker in source
    assert "float value = " in source
    assert "x_data[0] * x_scale" in source


def test_bad_launches_are_named():
    x = Scaled(empty(1), np.float32(1), False)
    with pytest.raises(OptionError, match="affine: missing a required argument: 'out'"):
        affine.launch(x, 1.0, grid=1, group=1)
    with pytest.raises(OptionError, match="affine: group takes 1 to 3 integers of at least 1, got 0"):
        affine.launch(x, 1.0, empty(1), grid=1, group=0)
    with pytest.raises(DTypeError, match="affine: out is a NumPy array"):
        affine.launch(x, 1.0, np.zeros(1), grid=1, group=1)
    with pytest.raises(KernelError, match="exceeds the device's"):
        affine.launch(x, 1.0, empty(1), grid=1, group=2**20)
    with pytest.raises(KernelError, match=r"affine\.launch"):
        affine(x, 1.0, empty(1))
