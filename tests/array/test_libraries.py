"""Other libraries take `Array`s, and give NumPy's answers as `Array`s."""

import json

import einops
import numpy as np
import pytest
from einops import array_api

import ruda.array as xp
from tests.support.numpy_twin import assert_like_numpy
from tests.support.processes import python, script

pytestmark = [pytest.mark.host, pytest.mark.float64]

MATRIX = np.random.default_rng(0).normal(size=(16, 4))


def test_scipy_and_scikit_learn_work_on_the_device():
    """SciPy reads its switch when it is imported, so they share one new process."""
    run = python("-m", "tests.support.array_libraries", SCIPY_ARRAY_API=1)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    assert not {name: error for name, error in outcomes.items() if isinstance(error, str)}
    # These call LAPACK, or SciPy's own compiled code.
    downloading = {"PCA", "Ridge", "LDA", "ndimage", "complex erf"}
    assert {name for name, downloads in outcomes.items() if downloads} == downloading


@pytest.mark.parametrize("library", [einops, array_api], ids=["plain", "array_api"])
def test_einops(library):
    def program(_, x):
        packed, shapes = library.pack([x, x[:, 0]], "rows *")
        return [
            library.rearrange(x, "(a b) c -> b (c a)", a=2),
            library.rearrange([x, x], "n r c -> (n r) c"),
            library.reduce(x, "r c -> c", "mean"),
            library.repeat(x, "r c -> (n r) c", n=2),
            library.unpack(packed, shapes, "rows *"),
        ]

    assert_like_numpy(program, MATRIX)


def test_einops_einsum_and_asnumpy():
    assert_like_numpy(lambda _, x: einops.einsum(x, x[0], "row column, column -> row"), MATRIX)
    np.testing.assert_array_equal(einops.asnumpy(xp.asarray(MATRIX)), MATRIX)


def test_einops_is_not_imported_unasked_and_may_come_later():
    code = """
        import sys, ruda.array as xp
        x = xp.empty((2, 3))
        assert "einops" not in sys.modules
        from einops import rearrange
        print(rearrange(x, "a b -> b a").shape)
    """
    assert script(code) == "(3, 2)"
