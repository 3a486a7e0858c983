import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ruda.kernels as rk
from ruda import core, prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import asarray, from_dlpack, jit
from tests.support.arrays import LAYOUTS, assert_same, is_channels_last, layouts, normal, on_device, seeds

REAL = [getattr(core, name) for name in core.__all__ if isinstance(getattr(core, name), np.dtype)]
REAL = [dtype for dtype in REAL if dtype.kind != "c"]
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_dims=4, max_side=6)


@pytest.mark.parametrize("dtype", [*REAL, core.complex64, core.complex128], ids=str)
def test_every_dtype_survives_a_strided_copy_and_a_pickle(dtype, rng):
    host = rng.integers(0, 100, (3, 37)).astype(dtype)
    view = asarray(host)[::-1, 1:]
    assert_same(view, host[::-1, 1:])
    assert_same(pickle.loads(pickle.dumps(view)), host[::-1, 1:])


def test_host_data_keeps_its_dtype_but_python_floats_are_single():
    given = [1.5, [1, 2.5], [1, 2], [True], 1j, np.ones(2, ">i2"), [], range(3)]
    expected = "float32 float32 int64 bool complex64 int16 float32 int64"
    for data, name in zip(given, expected.split(), strict=True):
        assert_same(asarray(data), np.array(data, name))


@pytest.mark.float64
def test_numpys_doubles_stay_doubles():
    for data in (np.float64(1), [np.ones(2)]):
        assert_same(asarray(data), np.array(data, np.float64))
    assert asarray([0.1], np.float64).item() == 0.1


def test_an_upload_is_a_copy_that_keeps_the_order_of_axes():
    host = np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)
    tensor, expected = asarray(host), host.copy()
    host[...] = 0
    assert tensor.strides == (1, 12, 4)
    assert_same(tensor, expected)
    assert_same(asarray(np.broadcast_to(np.arange(3), (2, 3))[:, ::-1]), [[2, 1, 0]] * 2)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int16", "bool"])
def test_dlpack_objects_are_read(name):
    peer = torch.arange(6).reshape(2, 3).to(getattr(torch, name)).T
    assert_same(asarray(peer), peer.float().numpy().astype(name))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "bool"])
def test_dlpack_takes_copies_to_the_host(name):
    host = np.arange(6).reshape(2, 3).T.astype(name)
    tensor = from_dlpack(torch.from_dlpack(asarray(host).__dlpack__(dl_device=(1, 0))))
    assert_same(tensor, host)
    assert from_dlpack(tensor, copy=False) is tensor
    if name != "bfloat16":
        np.testing.assert_array_equal(np.from_dlpack(tensor, device="cpu"), host, strict=True)


@pytest.mark.host
def test_dlpack_refuses_what_it_cannot_do():
    read_only = np.broadcast_to(np.float32(1), (2,))
    assert_same(from_dlpack(read_only), read_only)
    unread = torch.empty(2, device="meta")
    assert_same(jit(lambda x: x[: len(unread)])(asarray(read_only)), read_only)
    with pytest.raises(BufferError, match="copy is False"):
        from_dlpack(read_only, copy=False)
    with pytest.raises(AttributeError, match="a list lacks __dlpack__"):
        from_dlpack([1.0])
    with pytest.raises(DTypeError, match="resolve_neg"):
        from_dlpack(torch.tensor([1j]).conj().imag)
    with pytest.raises(BufferError, match='device="cpu"'):
        np.from_dlpack(asarray(read_only))
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(asarray(read_only), device="cpu", copy=False)


@settings(max_examples=3 * settings().max_examples)
@given(shapes, st.data())
def test_views_read_and_write_what_numpys_do(shape, data):
    host = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    tensor, key = asarray(host), data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    view, expected = tensor[key], np.asarray(host[key])
    order = data.draw(st.permutations(range(view.ndim)))
    assert_same(view.permute(*order).reshape(-1), expected.transpose(order).reshape(-1))
    host[key] = tensor[key] = -expected
    assert_same(tensor, host)


@pytest.mark.large
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_copy_changes_the_memory_format(layout, rng):
    host = normal(rng, 3, 37, 29, 41)
    tensor = on_device(host, layout)
    first, last = tensor.contiguous(), tensor.contiguous("channels_last")
    assert first.strides == (37 * 29 * 41, 29 * 41, 41, 1)
    assert is_channels_last(last)
    assert last.contiguous(memory_format="channels_last") is last
    for result in (first, last):
        assert_same(result, host)


@pytest.mark.parametrize(
    ("source", "target"), list(zip(REAL * 2, REAL[1:] + REAL[:1] + REAL[5:] + REAL[:5], strict=True)), ids=str
)
def test_casts_are_numpys(source, target, rng):
    host = np.append(rng.uniform(0, 120, 36), 0).astype(source)
    assert_same(asarray(host).astype(target), host.astype(np.float64).astype(target))


def test_casts_truncate_wrap_and_keep_the_order_of_axes():
    assert asarray([-1.9, 2.9, 300.0]).astype(np.uint8).numpy().tolist() == [255, 2, 44]
    assert asarray([0.5, -0.0, np.nan]).astype(bool).numpy().tolist() == [True, False, True]
    assert is_channels_last(on_device(np.ones((2, 3, 4, 5), int), "channels_last").astype(np.float32))


def test_complex_parts_are_views():
    tensor = asarray([1 + 2j, 3 - 4j])
    tensor.imag[...] = tensor.real[::-1]
    assert_same(tensor, np.array([1 + 3j, 3 + 1j], np.complex64))
    assert_same(asarray([2.0]).imag, np.zeros(1, np.float32))
    assert_same(asarray([2.0]).astype(np.complex64), np.array([2], np.complex64))


@given(layouts, seeds, st.integers(1, 40))
def test_an_overlapping_assignment_reads_before_it_writes(layout, rng, shift):
    host = normal(rng, 90)
    tensor = on_device(host, layout)
    tensor[shift:] = tensor[:-shift]
    host[shift:] = host[:-shift].copy()
    assert_same(tensor, host)


def test_views_share_memory_and_copies_do_not():
    tensor = rk.zeros((2, 3))
    copies = tensor.copy(), tensor.astype(tensor.dtype), copy.deepcopy(tensor), tensor.swapaxes(0, 1).reshape(6)
    tensor.reshape(3, 2)[1] = 5
    tensor.as_strided((2,), (5,))[...] = [1, 2]
    assert tensor.numpy().tolist() == [[1, 0, 5], [5, 0, 2]]
    assert not any(each.numpy().any() for each in copies)
    assert tensor[1].as_strided((2,), (-1,), -1).expand(2, -1).numpy().tolist() == [[5, 0], [5, 0]]


def test_constructors():
    like = on_device(np.ones((2, 3, 4), np.float16), "channels_last")
    assert_same(rk.zeros((2, 0)), np.zeros((2, 0), np.float32))
    assert_same(rk.ones(3, bool), np.ones(3, bool))
    assert_same(rk.full((2,), 2**63 + 1, np.uint64), np.full(2, 2**63 + 1, np.uint64))
    assert_same(rk.full((), 1.5), np.float32(1.5))
    assert_same(rk.full(2, 7), [7, 7])
    for made, value in ((rk.zeros_like(like), 0), (rk.ones_like(like), 1), (rk.full_like(like, 0.1), 0.1)):
        assert_same(made, np.full((2, 3, 4), value, np.float16))
        assert made.strides == like.strides == rk.empty_like(like, int).strides


@pytest.mark.parametrize("bounds", [(40,), (3, 3), (5, -70, -3), (2**53, 2**53 + 3), (0.5, 9), (1, 0, -0.1)])
def test_arange_is_numpys(bounds):
    expected = np.arange(*bounds)
    assert_same(rk.arange(*bounds), expected.astype(np.float32) if expected.dtype.kind == "f" else expected)


def test_python_conversions():
    tensor = asarray([[1.5, 2], [3, 0]])
    assert (len(tensor), tensor.ndim, tensor.size) == (2, 2, 4)
    assert (float(tensor[0, 0]), int(tensor[0, 0]), bool(tensor[1, 1]), f"{tensor[1, 0]:.1f}") == (1.5, 1, False, "3.0")
    assert [row.numpy().tolist() for row in tensor] == np.asarray(tensor).tolist()
    assert repr(tensor[0]).startswith("Tensor([1.5, 2. ], dtype=float32")


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda t: t[2], IndexError, "2 is out of range for axis 0, which has size 2"),
        (lambda t: t[0, 0, 0], IndexError, "3 indices are too many"),
        (lambda t: t[0.5], IndexError, "not float"),
        (lambda t: t[[0, 1]], IndexError, "call ruda.prim.index or"),
        (lambda t: t.__setitem__((0, t), 0), IndexError, "ruda.prim.index_put"),
        (lambda t: t @ t.T, TypeError, "call ruda.dnn.matmul"),
        (lambda t: t[0].mT, ShapeError, "two or more axes"),
        (lambda t: range(t[0, 0]), TypeError, "only a 0-d integer tensor"),
        (lambda t: prim.sum(t, asarray(0)), OptionError, "sum: axis cannot be a tensor"),
        (lambda t: prim.flip(t, [asarray(0)]), OptionError, "flip: axis cannot be a tensor"),
        (lambda t: t[::0], IndexError, "step cannot be zero"),
        (lambda t: t.reshape(4, -1), ShapeError, r"6 elements, which do not fill \(4, -1\)"),
        (lambda t: t.permute(0, 0), ShapeError, "each of the 2 axes once"),
        (lambda t: t.swapaxes(0, 2), ShapeError, "swapaxes: axis 2 is out of range"),
        (lambda t: t.expand(4, 3), ShapeError, "does not broadcast"),
        (lambda t: t.as_strided((2, 3), (3, 1), 1), ShapeError, "elements 1 to 6 of an array of 6"),
        (lambda t: t.as_strided((2,), (-1,)), ShapeError, "elements -1 to 0"),
        (lambda t: t.contiguous("fortran"), OptionError, "memory_format"),
        (lambda t: t.contiguous("channels_last"), ShapeError, "channels_last needs"),
        (lambda t: t.astype("U2"), DTypeError, "astype: dtype <U2 is not supported"),
        (lambda t: t.item(), ShapeError, "exactly one element"),
        (bool, ValueError, "ambiguous"),
        (lambda t: len(t[0, 0]), TypeError, "0-d"),
        (lambda t: t.__setitem__(0, [1.0, 2]), ShapeError, r"assignment: shape \(2,\) does not broadcast to \(3,\)"),
        (lambda t: t[0].expand(2, 3).__setitem__(..., 1), ShapeError, "overlaps itself"),
        (lambda t: asarray([[1], [2, 3]]), ShapeError, "not rectangular"),
        (lambda t: asarray("text"), DTypeError, "asarray: data must be"),
        (lambda t: asarray(torch.ones(1, requires_grad=True)), DTypeError, "detach"),
        (lambda t: rk.zeros((2, -1)), ShapeError, "zeros: shape .* negative"),
        (lambda t: rk.zeros(2.5), ShapeError, "must be made of integers"),
        (lambda t: rk.full(2, 300, np.uint8), DTypeError, "300 does not fit uint8"),
        (lambda t: rk.arange(0, 1, 0), OptionError, "step other than 0"),
        (lambda t: rk.empty((2**40, 2**40)), MemoryError, "cannot allocate"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((2, 3)))


@pytest.mark.host
def test_numpys_attributes_and_index():
    host = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    t = asarray(host)
    assert (t.T.tolist(), t.mT.tolist(), t[1].nbytes) == (host.T.tolist(), host.mT.tolist(), host[1].nbytes)
    assert (t[0, 0, 2].tolist(), "abc"[t[0, 0, 2]], t.reshape(t[1, 0, 0], -1).shape) == (2, "c", (12, 2))
    # NumPy tries `__index__` first, which must not take an axis away.
    assert host[t[0, 0, 1:2]].shape == (1, 3, 4)
    with pytest.raises(core.RudaError, match="read a tensor's values"):
        jit(lambda x: x[: x[0, 0, 1]])(t)
