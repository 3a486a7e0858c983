"""The kernels behind the PyTorch device's `embedding_bag`."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import ruda.kernels as rk
from ruda.dnn import _bags

TABLE = np.random.default_rng(0).integers(-3, 3, (5, 19)).astype(np.float32)
ROWS, STARTS = np.array([4, 1, 2, 0, 4, 3, 1]), np.array([0, 3, 3, 6])


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_skip_padding_and_are_zero_when_empty(mode):
    bags = _bags.Bags(4, rk.asarray(STARTS), rk.asarray(ROWS), padding=1)
    out, sizes, _ = _bags.reduce(rk.asarray(TABLE), bags, mode)
    expected = functional.embedding_bag(*map(torch.from_numpy, (ROWS, TABLE, STARTS)), mode=mode, padding_idx=1)
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-6)
    assert sizes.numpy().tolist() == [2, 0, 3, 0]


def test_bad_rows_and_starts_read_nothing_outside():
    rows, weights, order = map(rk.asarray, (np.array([9, 2, -1]), np.float32([1, 3, 1]), np.array([2, 0, 1])))
    bags = _bags.Bags(2, rk.asarray(np.array([-4, 50])), rows, weights, order)
    assert _bags.reduce(rk.asarray(TABLE), bags, "sum")[0].numpy().tolist() == [list(3 * TABLE[2]), [0] * 19]


def test_dots_of_gathered_rows():
    table = rk.asarray(TABLE)
    dots = _bags.dots(table, table, rk.asarray(np.array([0, 4, 5])), rk.asarray(np.array([3, 4, 0])))
    assert dots.numpy().tolist() == [TABLE[0] @ TABLE[3], TABLE[4] @ TABLE[4], 0]


@pytest.mark.large
def test_a_long_bag_does_not_stall():
    bags = _bags.Bags(1, rk.zeros(1, np.int64), rk.zeros(2**21, np.int64))
    assert _bags.reduce(rk.full((1, 1), 0.1), bags, "mean")[0].item() == pytest.approx(0.1, rel=2e-6)
