"""The cases of `ruda check`, and the comparison that judges them."""

import pkgutil

import numpy as np
import pytest

from ruda import dnn, fft, prim
from ruda.core import bfloat16, float16, float32, float64
from ruda.kernels.check import _catalogue
from ruda.kernels.check._case import compare
from tests.support.arrays import TOLERANCE

pytestmark = pytest.mark.host


def folder(function):
    return ".".join(function.__module__.split(".")[:3])


def test_every_family_of_operators_has_a_case():
    """A family is a folder or a file of its package."""
    public = [getattr(package, name) for package in (prim, dnn, fft) for name in package.__all__]
    families = {folder(x) for x in public if callable(x) and not isinstance(x, type)}
    checked = {folder(pkgutil.resolve_name(f"ruda.{entry.case.operator}")) for entry in _catalogue.entries()}
    assert len(families) > 15
    assert families <= checked


def test_the_cases_have_names_of_their_own_and_every_float_type():
    entries = _catalogue.entries()
    assert len({entry.name for entry in entries}) == len(entries)
    for package in ("prim", "dnn"):
        assert {entry.dtype for entry in entries if entry.package == package} >= {float16, bfloat16, float32, float64}


def test_no_case_is_more_lenient_than_the_manual():
    for entry in _catalogue.entries():
        allowed = 1e-3 if "TF32" in entry.name else TOLERANCE.get(entry.dtype, 0)
        assert entry.case.tolerance(entry.dtype) <= allowed, entry.name


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
def test_rounding_passes_but_not_a_drift_or_one_bad_element_in_a_million(dtype, rng):
    expected, tolerance = rng.standard_normal((1000, 1000)), TOLERANCE[dtype]
    share, fault = compare(expected.astype(dtype), expected, tolerance)
    assert (share < 0.3, fault) == (True, "")
    assert "relative error" in compare((expected * (1 + 2 * tolerance)).astype(dtype), expected, tolerance)[1]
    for bad in (expected[7, 9] + 100 * tolerance, np.nan, np.inf):
        got = expected.astype(dtype)
        got[7, 9] = bad
        assert "1 of 1,000,000 elements are off, and the worst, at [7, 9]" in compare(got, expected, tolerance)[1]


def test_integers_and_shapes_must_be_exact():
    expected = np.arange(2**60, 2**60 + 5)
    assert compare(expected.copy(), expected, 1e-5) == (0, "")
    assert f"is {2**60 + 4} instead of {2**60 + 3}" in compare(expected + (expected % 4 == 3), expected, 1e-5)[1]
    assert "shape" in compare(expected[None], expected, 1e-5)[1]
