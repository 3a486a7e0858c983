"""Pairs of bfloat16s mean the same on every device."""

from ruda.core import bfloat16, float32
from ruda.kernels import asarray
from ruda.kernels.dsl import kernel
from ruda.kernels.dsl.intrinsics import dot_pairs, load_pairs
from tests.support.arrays import assert_same


@kernel
def add_dots(totals, x):
    totals.store(0, dot_pairs(totals.load(0, 16), load_pairs(x, 1, 16), load_pairs(x, 33)))


def test_pairs_are_loaded_from_any_element_and_multiplied(rng):
    x, before = rng.integers(-99, 100, 35).astype(float32), rng.integers(-99, 100, 16).astype(float32)
    totals = asarray(before)
    add_dots.launch(totals, asarray(x.astype(bfloat16)), grid=1, group=1)
    assert_same(totals, before + x[1:33].reshape(16, 2) @ x[33:])
