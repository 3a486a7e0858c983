"""Making arrays, and asking about them and their types."""

import dataclasses

import numpy as np
import pytest

import ruda.array as xp
from ruda import kernels
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import get_runtime, jit
from tests.support.arrays import assert_same
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host

MATRIX = np.arange(6.0).reshape(2, 3) - 1.5


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: (xp.asarray(1), xp.asarray([1, 2.5]), xp.asarray([[True]]), xp.asarray(1j), xp.asarray([])),
        lambda xp: (xp.array(range(3), ndmin=2), xp.array([np.float32(1)]), xp.asarray([2**63]), xp.array([2.7], int)),
        lambda xp: (xp.zeros((2, 3)), xp.ones(2, int), xp.full(2, 7), xp.full((2, 2), [1.0, 2]), xp.full((), True)),
        lambda xp: (xp.full(2, np.float32(1)), xp.full(2, 2.5, int), xp.zeros_like([1, 2]), xp.empty((0, 2))),
        lambda xp: (xp.ones_like(xp.zeros(2), shape=(1, 3)), xp.full_like(xp.ones(2, int), 2.5)),
        lambda xp: (xp.eye(3), xp.eye(2, 4, 1), xp.eye(4, 2, -1), xp.eye(2, k=9), xp.identity(0), xp.tri(2, 3, 1)),
        lambda xp: (xp.arange(4), xp.arange(5, -4, -3), xp.arange(3, 1), xp.arange(stop=2), xp.arange(-3, 3, 0.5, int)),
        lambda xp: (
            xp.linspace(0, 1, 0),
            xp.linspace(2, 3, 1),
            xp.linspace(-2, 7, 5, dtype=int),
            xp.linspace(0, 1j, 4),
        ),
        lambda xp: xp.linspace(xp.asarray([0.0, 1]), 5, 4, retstep=True, axis=-1),
        lambda xp: (xp.logspace(0, 2, 5, base=2), xp.geomspace(1, 1000, 4), xp.geomspace(xp.asarray(-1.0), -8, 4)),
        lambda xp: (xp.indices((2, 3)), xp.indices((2, 3), sparse=True), xp.fromfunction(lambda i, j: i - j, (2, 3))),
        lambda xp: (xp.mgrid[0:2, 1:4], xp.mgrid[-1 : xp.asarray(1.0) : 5j], xp.ogrid[0:1:3j, 0:2]),
        lambda xp: (xp.fromiter(range(3), float), xp.frombuffer(b"ab", np.uint8), xp.from_dlpack(MATRIX)),
    ],
)
def test_arrays_are_made_as_numpy_makes_them(make):
    assert_agrees(make(xp), make(np))


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.arange(1e3, 1e4, 0.1),
        lambda xp: xp.arange(0.1, 900, 0.7, dtype=np.float32),
        lambda xp: xp.linspace(-1e3, 1e5, 10_001),
        lambda xp: xp.linspace(0.3, 2 * np.pi, 1000, endpoint=False),
        lambda xp: xp.linspace(np.float32(0.3), 70, 1000),
    ],
)
def test_ranges_have_numpys_very_bits(make):
    assert_same(make(xp), make(np))


@pytest.mark.parametrize("order", "CFAK")
def test_copies_have_numpys_order(order):
    for host in (MATRIX, MATRIX.T):
        a = xp.asarray(host)
        for make in (
            lambda xp, x: xp.array(x, order=order),
            lambda xp, x: xp.asarray(x, order=order),
            lambda xp, x: xp.zeros_like(x, order=order),
            lambda xp, x: x.copy(order),
            lambda xp, x: xp.zeros(x.shape, order="F"),
            lambda xp, x: xp.ascontiguousarray(x),
            lambda xp, x: xp.asfortranarray(x),
        ):
            got, expected = make(xp, a), make(np, host)
            assert_agrees(got, expected)
            assert tuple(8 * stride for stride in got.strides) == expected.strides
            assert xp.shares_memory(got, a) == np.shares_memory(expected, host)


def test_a_copy_is_made_only_when_needed():
    tensor = kernels.asarray(MATRIX)
    a = xp.asarray(tensor, copy=False)
    assert xp.shares_memory(a, tensor)
    assert xp.asarray(a, float) is xp.astype(a, xp.float64, copy=False) is xp.from_dlpack(a) is a
    assert not any(xp.may_share_memory(a, x) for x in (xp.asarray(a, copy=True), xp.copy(a), a.astype(float), MATRIX))
    assert xp.may_share_memory(a[:, 0], a[:, 1])
    assert not xp.shares_memory(a[:, 0], a[::-1, 1])
    for refused in (lambda: xp.asarray(a, xp.float32, copy=False), lambda: xp.asarray(MATRIX, copy=False)):
        with pytest.raises(ValueError, match="copy is False"):
            refused()


def test_copyto_obeys_its_mask_and_its_rule():
    assert_like_numpy(lambda xp, a: xp.copyto(a, [1, 2, 3], where=a > 0) or a, MATRIX)
    with pytest.raises(DTypeError, match="same_kind"):
        xp.copyto(xp.zeros(2, int), 0.5)
    with pytest.raises(DTypeError, match="'safe'"):
        xp.zeros(2).astype(xp.float32, casting="safe")


def test_making_arrays_is_recorded():
    def program(xp, a):
        with xp.errstate(divide="ignore"):
            out = xp.zeros_like(a) + xp.eye(2, 3) * xp.finfo(a.dtype).eps + xp.mgrid[0:2, 0:3][1] + xp.arange(3.0)
        out.flat[1] = a.view(xp.float64)[0, 0]
        return out

    jitted = jit(lambda a: program(xp, a))
    assert "not replayed" not in jitted.explain(xp.asarray(MATRIX))
    assert_agrees(jitted(xp.asarray(MATRIX)), program(np, MATRIX))


def test_numbers_under_jit_need_no_new_recording():
    traces = []

    def program(xp, a, t):
        traces.append(t)
        return xp.array([a[0, 0], t]), xp.asarray(t), xp.full(2, t), xp.linspace(0, t, 3)

    jitted, a = jit(lambda a, t: program(xp, a, t)), xp.asarray(MATRIX)
    results = [jitted(a, t) for t in (0.1, 0.2, 0.3, 0.4)]
    assert len(traces) < 3
    assert_agrees(results[-1], program(np, MATRIX, 0.4))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ShapeError, lambda: xp.asarray([[1], [2, 3]])),
        (ShapeError, lambda: xp.asarray([xp.zeros(1), xp.zeros(2)])),
        (DTypeError, lambda: xp.asarray(["a"])),
        (OverflowError, lambda: xp.asarray([300], xp.uint8)),
        (ShapeError, lambda: xp.zeros(-1)),
        (OptionError, lambda: xp.zeros(1, order="K")),
        (OptionError, lambda: xp.arange(0, 1, 0)),
        (OptionError, lambda: xp.linspace(0, 1, -1)),
        (OptionError, lambda: xp.errstate(divide="raise")),
        (OptionError, lambda: xp.finfo(int)),
        (OptionError, lambda: xp.isdtype(xp.int8, "whole")),
    ],
)
def test_bad_input_is_refused(error, call):
    with pytest.raises(error):
        call()


def test_questions_about_types_have_numpys_answers():
    def answers(xp):
        a, info = xp.asarray([[1, 2]], xp.float32), xp.finfo(xp.complex64)
        return [
            *(a.dtype == xp.float32, xp.float32(0.1), info.dtype, info.eps, info.tiny, xp.iinfo(xp.int8).min),
            *(xp.result_type(a, 1j), xp.result_type(a, xp.int32), xp.promote_types(xp.uint64, xp.int8)),
            *(xp.can_cast(a, float), xp.can_cast(xp.int64, xp.float32), xp.issubdtype(a.dtype, xp.floating)),
            *(xp.isdtype(a.dtype, ("bool", "integral")), xp.isdtype(a.dtype, "numeric"), xp.iscomplexobj([a, a])),
            *(xp.shape([a, a]), xp.ndim(1), xp.size(a, 1), xp.isscalar(a[0, 0]), xp.isscalar(a), xp.isrealobj(1j)),
        ]

    assert answers(xp) == answers(np)
    assert type(xp.finfo(xp.float32).eps) is float


def test_the_defaults_follow_the_device(monkeypatch):
    info, runtime = xp.__array_namespace_info__(), get_runtime()
    assert info.default_device() is xp.zeros(0).device is runtime
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    monkeypatch.setattr(runtime, "limits", dataclasses.replace(runtime.limits, float64=False))
    assert info.default_dtypes()["real floating"] == xp.float32
    assert list(info.dtypes(kind="complex floating")) == ["complex64"]
    made = xp.zeros(2), xp.ones(2, float), xp.asarray([0.5]), xp.full(2, 0.5), xp.linspace(0, 1, 3), xp.arange(3.0)
    assert {x.dtype for x in (*made, xp.eye(2), xp.mgrid[0:1:3j], xp.geomspace(1, 4, 3))} == {np.dtype(np.float32)}
    with pytest.raises(DTypeError, match="float64"):
        xp.zeros(2, xp.float64)
