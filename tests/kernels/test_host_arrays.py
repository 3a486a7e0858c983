"""Tensors among other libraries' arrays: an update reaches its target, or is an error."""

import operator

import numpy as np
import pytest
import torch

import ruda.kernels as rk
from ruda.core import DTypeError, OptionError
from ruda.kernels import Tensor, asarray
from tests.support.arrays import assert_same

pytestmark = pytest.mark.host

OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905


@pytest.mark.parametrize("name", OPERATORS)
def test_an_array_is_updated_in_place(name):
    update, dtype = getattr(operator, f"__i{name}__"), np.float32 if name == "truediv" else int
    host, other = np.array([7, 8, 9], dtype), np.array([1, 2, 3], dtype)
    expected = update(host.copy(), other)
    assert update(host, asarray(other)) is host
    np.testing.assert_array_equal(host, expected)


def test_numpys_functions_write_to_arrays_and_refuse_tensors():
    host, tensor = np.zeros(3), asarray([1.0, 2, 3])
    assert np.add(host, tensor, out=host, where=tensor > 1) is host
    np.add.at(host, asarray([0, 0]), tensor[:2])
    assert host.tolist() == [3, 2, 3]
    for action in (lambda: np.add(host, 1, out=tensor), lambda: np.add.at(tensor, [0], 1)):
        with pytest.raises(DTypeError, match=r"numpy\.add cannot write to a tensor"):
            action()
    assert (type(np.sin(tensor)), np.sum(tensor), np.multiply(tensor, 2).tolist()) == (np.ndarray, 6, [2, 4, 6])


@pytest.mark.parametrize("left", [np.array([4, 6]), np.int64(4), np.array(4), torch.tensor([4, 6])], ids=type)
def test_an_array_on_the_left_gives_a_tensor(left):
    host, tensor = np.asarray(left), asarray([1, 2])
    for result, expected in ((left - tensor, host - [1, 2]), (left > tensor, host > [1, 2])):
        assert type(result) is Tensor
        assert_same(result, expected)


def test_another_librarys_array_is_not_replaced_by_an_update():
    peer = torch.zeros(3)
    with pytest.raises(DTypeError, match=r"\+=: a torch\.Tensor cannot be updated"):
        peer += rk.ones(3)


def test_parts_are_written_or_refuse():
    z, x = asarray([1 + 2j]), asarray([1.0])
    z.real += 1
    z.imag = 5
    assert z.item() == 2 + 5j
    for action in (lambda: x.imag.__setitem__(0, 1), lambda: operator.iadd(x.imag, 1), lambda: setattr(x, "imag", 1)):
        with pytest.raises(OptionError, match="read-only"):
            action()
