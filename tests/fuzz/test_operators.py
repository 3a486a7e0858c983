"""Every public operator on random shapes, views, types, options and special values, beside PyTorch or NumPy."""

import importlib
import inspect

import numpy as np
import pytest

from ruda.array import Array
from ruda.core import float32, float64
from ruda.kernels import Tensor, asarray, empty, jit
from ruda.kernels.graph import TraceError
from tests.fuzz import elementwise, fourier, images, layers, primitives, products  # noqa: F401
from tests.fuzz.trial import CASES, DOUBLES, Trial, agree

pytestmark = [pytest.mark.fuzz, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")]


# The shapes of their results depend on values.
_READ_VALUES = ("nonzero", "unique", "compress", "bincount", "index", "index_put", "index_add")


def plainly(operator):
    return operator


def jitted(operator):
    def call(*args, **kwargs):
        try:
            return jit(operator)(*args, **kwargs)
        except TraceError:
            assert operator.__name__ in _READ_VALUES
            return operator(*args, **kwargs)

    return call


# An `Array` goes the way of any tensor, and also shows whether its own methods and subscripts mislead an operator.
@pytest.mark.parametrize(("wrap", "tensor_class"), [(plainly, Array), (jitted, Tensor)], ids=["plainly", "jitted"])
@pytest.mark.parametrize("operator", CASES)
def test_an_operator_agrees_with_its_reference(operator, wrap, tensor_class, trials, caplog):
    for number in trials(1):
        trial = Trial(operator, number, wrap, tensor_class)
        try:
            CASES[operator](trial, trial.name)
        except Exception as error:
            error.add_note("\n".join([f"--fuzz 1 --fuzz-from {number}", *(text for _, text in trial.calls)]))
            raise
        assert any(called is trial.operator for called, _ in trial.calls)
        assert "is not replayed" not in caplog.text


@pytest.mark.parametrize("package", ["prim", "dnn", "dnn.convolution", "fft"])
def test_every_operator_has_a_case(package):
    module = importlib.import_module(f"ruda.{package}")
    exports = {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    operators = {name for name, each in exports.items() if callable(each) and not inspect.isclass(each)}
    assert not operators - CASES.keys()


@pytest.mark.parametrize("wrong", [[1, 2.0001], [1, np.nan], [1, np.inf], [1], [np.nan, 2]])
def test_the_comparison_can_fail(wrong):
    for got, expected in ((wrong, [1, 2.0]), ([1, 2.0], wrong)):
        with pytest.raises(AssertionError):
            agree(asarray(got, float32), expected, float32)


@pytest.mark.float64
@pytest.mark.parametrize("number", DOUBLES)
def test_a_double_that_went_by_way_of_float32_fails(number):
    with pytest.raises(AssertionError):
        agree(asarray([number], float32).astype(float64), [number], float64, abs(number))


@pytest.mark.parametrize(("length", "width"), [(6000, 6000), (1_000_000, 24)], ids=["square", "multiple"])
def test_too_much_scratch_fails(length, width):
    def planted(x, width):
        empty((len(x), width))
        return x.copy()

    trial, x = Trial("prim.positive", 0), np.ones(length, float32)
    trial.call(x, 2, operator=planted)
    with pytest.raises(AssertionError, match="bytes of scratch"):
        trial.call(x, width, operator=planted)
