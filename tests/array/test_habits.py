"""What programs for NumPy count on beside its arithmetic: files, scalars and their types, and functions in Python."""

import dataclasses
import io
import pickle

import numpy as np
import pytest

import ruda.array as xp
from ruda.core import RudaError
from ruda.kernels import get_runtime, jit
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = [pytest.mark.host, pytest.mark.float64]

VECTOR, COUNTS = np.array([5.0, 6.0, 7.0, 8.0]), np.array([2, 0, 1, 2])


def test_files_are_numpys(tmp_path):
    x, table = xp.asarray(VECTOR), np.c_[VECTOR, VECTOR / 3]
    for save in (xp.save, np.save):
        save(tmp_path / "a", x[::-1])
        assert_agrees(xp.load(tmp_path / "a.npy"), VECTOR[::-1])
    for savez in (xp.savez, xp.savez_compressed):
        savez(tmp_path / "b", x, first=x[0], names=["u", "v"])
        with xp.load(tmp_path / "b.npz") as archive:
            assert sorted(archive) == sorted(archive.files) == ["arr_0", "first", "names"]
            assert_agrees([archive["arr_0"], archive["first"]], [VECTOR, VECTOR[0]])
            assert archive["names"].tolist() == ["u", "v"]
    xp.savetxt(tmp_path / "c", xp.asarray(table), delimiter=",", header="x,y")
    assert_agrees(xp.loadtxt(tmp_path / "c", delimiter=",", unpack=True), table.T)
    assert_agrees(xp.genfromtxt(io.StringIO("1,\n3,4"), delimiter=","), np.array([[1, np.nan], [3, 4]]))
    x.tofile(tmp_path / "d")
    assert_agrees([xp.fromfile(tmp_path / "d"), xp.fromstring("5 6 7 8", sep=" ")], [VECTOR, VECTOR])
    assert xp.array2string(x, separator=";") == "[5.;6.;7.;8.]"
    with pytest.raises(ValueError, match="would not reach the file"):
        xp.load(tmp_path / "a.npy", "r+")


def test_types_convert_on_the_device():
    def program(m, a):
        return m.float32(a), m.float32(a[0]), m.int64([a[0], 2]), m.float32([[1, 2]]), m.float32(VECTOR)

    assert_like_numpy(program, VECTOR)
    assert_agrees(jit(lambda a, to: to(a) * to(2))(xp.asarray(VECTOR), xp.float32), np.float32(VECTOR) * 2)
    assert type(xp.float32(0.1)) is np.float32


def test_types_pass_for_numpys():
    def answers(m):
        a, types = m.asarray(COUNTS), (m.bool, m.int64, m.float32, m.integer, m.floating, m.generic)
        found = [[isinstance(x, t) for x in (a, a[0], m.asarray(1), np.int64(1), 1)] for t in types]
        found += [[np.issubdtype(x, t) for x in (*types, np.int64, a.dtype)] for t in types]
        return types, set(types), found, [np.dtype(t) for t in types[:3]], a.dtype == m.int64, m.int64 != m.int32

    assert answers(xp) == answers(np)
    assert pickle.loads(pickle.dumps(xp.float32)) is xp.float32


def test_an_array_made_of_a_scalar_does_not_write_to_it():
    def program(m, a):
        s = a[0]
        for made in (m.atleast_1d(s), m.ravel(s), s.reshape(1), s[None], s[...]):
            made += 1
        return s

    assert_like_numpy(program, VECTOR)


def test_a_scalar_serves_as_an_option():
    def program(m, a, counts):
        one, two = counts[2], counts[0]
        spectra = m.fft.fft(a, counts.sum() - 1), m.fft.fftn(a, [two + two], [0])
        return a.reshape(2, 2).sum(axis=one), m.bincount(counts, minlength=two + 3), m.round(a, one), spectra

    assert_like_numpy(program, VECTOR, COUNTS)
    assert sorted(xp.random.default_rng(0).permutation(xp.asarray(COUNTS)[0]).tolist()) == [0, 1]


@pytest.mark.parametrize(
    "program",
    [
        lambda m, a: m.vectorize(lambda x, y: m.sqrt(x) if x > y else 0.0)(a, y=6),
        lambda m, a: m.vectorize(otypes=[int])(lambda x: x // 2)(a),
        lambda m, a: m.piecewise(a, [a < 6, a > 7], [-1, lambda x: x * x, lambda x: x - x[0]]),
        lambda m, a: m.piecewise(a, a < 7, [lambda x: -x]),
        lambda m, a: (m.poly1d(a)(a), m.polyder(m.poly1d(a))(a), m.polyder(a, 2)),
        lambda m, a: (m.real_if_close(a + 1e-15j), m.real_if_close(a + 1e-13j)),
        lambda m, a: [x + j for (_, j), x in m.ndenumerate(a.reshape(2, 2)[m.s_[:, ::-1]])],
    ],
)
def test_functions_of_functions(program):
    assert_like_numpy(program, VECTOR)


def test_vectorize_cannot_be_recorded():
    with pytest.raises(RudaError, match="vectorize, which loops on the host"):
        jit(lambda a: xp.vectorize(abs)(a))(xp.asarray(VECTOR))


def test_pythons_float_and_files_follow_the_device(monkeypatch):
    runtime = get_runtime()
    monkeypatch.setattr(runtime, "limits", dataclasses.replace(runtime.limits, float64=False))
    a = xp.loadtxt(["1 2"])
    made = [f(a, dtype=float) for f in (xp.sum, xp.mean, xp.cumsum, xp.negative, xp.maximum.reduce)]
    made += [a, xp.concatenate([a, a], dtype=float), xp.einsum("i->i", a, dtype=float)]
    assert {x.dtype for x in made} == {np.dtype(np.float32)}


def test_a_missing_name_says_where_numpys_is():
    for module, name in ((xp, "datetime64"), (xp.random, "zipf"), (xp.lib.stride_tricks, "as_strided")):
        with pytest.raises(AttributeError, match=rf"numpy[.\w]*\.{name} works on the host"):
            getattr(module, name)
    with pytest.raises(AttributeError, match=r"has no attribute 'zeroes'$"):
        xp.zeroes  # noqa: B018
