"""NumPy's own functions on an `Array`."""

import importlib
import inspect
import itertools
import operator

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ruda.array as xp
from ruda.kernels import Tensor, jit
from tests.support.numpy_twin import assert_agrees

pytestmark = pytest.mark.host

X = np.array([0.25, -1.5, 2, 3.5, 7])


@pytest.fixture
def no_downloads(monkeypatch):
    monkeypatch.setattr(Tensor, "numpy", lambda self: pytest.fail("it was downloaded"))
    return monkeypatch


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.multiply(X, x),
        lambda x: np.add(x, x, out=x),
        lambda x: np.add.reduce(x),
        lambda x: np.subtract.outer(x, x),
        lambda x: np.sum(a=x, axis=0),
        lambda x: np.concatenate([x, X]),
        lambda x: np.clip(x, a_min=0, a_max=3),
        lambda x: np.flip(m=x),
        lambda x: np.zeros(3, like=x),
        lambda x: np.ones(3, like=x),
        lambda x: X @ x,
        lambda x: np.vecdot(x, X),
        lambda x: np.linalg.norm(x),
        lambda x: np.fft.fftshift(x),
        lambda x: sliding_window_view(x, 2),
    ],
)
def test_numpys_functions_stay_on_the_device(function, no_downloads):
    got = function(xp.asarray(X))
    no_downloads.undo()
    assert_agrees(got, function(X.copy()))


def test_numpys_functions_are_recorded():
    def step(u, dt):
        return u * np.exp(-dt) + np.where(u > 1, np.sqrt(np.abs(u)), np.float64(2) * u)

    assert_agrees(jit(step)(xp.asarray(X), 0.1), step(X, 0.1))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: np.polydiv(x, x), "numpy.polydiv"),
        (lambda x: np.add.reduceat(x, [0]), "numpy.add.reduceat"),
        (lambda x: np.emath.sqrt(x), "sqrt"),
        (lambda x: np.frompyfunc(abs, 1, 1)(x), "abs"),
        (lambda x: operator.iadd(X.copy(), x), "add"),
        (lambda x: operator.imatmul(np.eye(5), xp.broadcast_to(x, (5, 5))), "matmul"),
        (lambda x: np.add.at(X.copy(), [0], x[0]), "add.at"),
    ],
)
def test_the_rest_raise_and_say_how_to_download(function, named, no_downloads):
    with pytest.raises(TypeError, match=rf"{named}.*np\.asarray\(x\) or x\.numpy\(\)"):
        function(xp.asarray(X))


def test_another_librarys_arrays_get_their_turn():
    class Other:
        def __array_ufunc__(self, *args, **options):
            return "theirs"

        __array_function__ = __array_ufunc__

    assert np.add(xp.asarray(X), Other()) == np.concatenate([xp.asarray(X), Other()]) == "theirs"


def test_scipys_special_functions():
    special = pytest.importorskip("scipy.special")

    def functions(x):
        return [special.erf(x), special.erfc(x), special.expit(x), special.ndtr(x)]

    assert_agrees(jit(functions)(xp.asarray(X)), functions(X))
    with pytest.raises(TypeError, match=r"gamma.*np\.asarray"):
        special.gamma(xp.asarray(X))
    with pytest.raises(TypeError, match="erf: cannot take complex128"):
        special.erf(xp.asarray([1j]))


def positional(function):
    return [x for x in inspect.signature(function).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("module", ["", ".linalg", ".fft", ".lib.stride_tricks"])
def test_parameters_are_numpys(module):
    ours, numpys = (importlib.import_module(root + module) for root in ("ruda.array", "numpy"))
    # The standard has other names for the first. The others are deprecated, or a default that NumPy 2.4 has dropped.
    exempt = {"clip": ["a_min", "a_max"], "corrcoef": ["bias", "ddof"], "reshape": ["shape"]}
    wrong = []
    for name in ours.__all__:
        function, like = getattr(ours, name), getattr(numpys, name, None)
        if not inspect.isfunction(function) or like is None or isinstance(like, type):
            continue
        if function.__code__.co_flags & inspect.CO_VARARGS and function.__module__.endswith("._files"):
            continue  # It hands its options on to NumPy's.
        try:
            expected = positional(like)
        except ValueError:
            continue
        for own, wanted in itertools.zip_longest(positional(function)[: len(expected)], expected):
            is_named = own and (own.name == wanted.name or own.POSITIONAL_ONLY in (own.kind, wanted.kind))
            is_optional = own and (wanted.default is wanted.empty or own.default is not own.empty)
            if not (is_named and is_optional) and wanted.name not in exempt.get(name, ()):
                wrong.append(f"{name}({wanted})")
    assert not wrong


def test_numpys_assertions_take_arrays():
    for check in (np.testing.assert_allclose, np.testing.assert_array_equal, np.testing.assert_array_almost_equal):
        check(xp.asarray(X), X)
        with pytest.raises(AssertionError):
            check(X + 1, xp.asarray(X))
