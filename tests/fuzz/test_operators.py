"""Every public operator on random shapes, views, types, options and special values, beside PyTorch or NumPy."""

import importlib
import inspect

import numpy as np
import pytest

from ruda.core import float32
from ruda.kernels import asarray
from tests.fuzz import elementwise, fourier, images, layers, primitives, products  # noqa: F401
from tests.fuzz.trial import CASES, Trial, agree

pytestmark = [pytest.mark.fuzz, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")]


@pytest.mark.parametrize("operator", CASES)
def test_an_operator_agrees_with_its_reference(operator, trials):
    for number in trials(1):
        trial = Trial(operator, number)
        try:
            CASES[operator](trial, trial.name)
        except Exception as error:
            error.add_note("\n".join([f"--fuzz 1 --fuzz-from {number}", *(text for _, text in trial.calls)]))
            raise
        assert any(called is trial.operator for called, _ in trial.calls)


@pytest.mark.parametrize("package", ["prim", "dnn", "dnn.convolution", "fft"])
def test_every_operator_has_a_case(package):
    module = importlib.import_module(f"ruda.{package}")
    operators = {f"{package}.{name}" for name in module.__all__ if not inspect.isclass(getattr(module, name))}
    assert not operators - CASES.keys()


@pytest.mark.parametrize("wrong", [[1, 2.0001], [1, np.nan], [1, np.inf], [1], [np.nan, 2]])
def test_the_comparison_can_fail(wrong):
    for got, expected in ((wrong, [1, 2.0]), ([1, 2.0], wrong)):
        with pytest.raises(AssertionError):
            agree(asarray(got, float32), expected, float32)
