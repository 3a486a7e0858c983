"""The multi-tensor skeleton, beside NumPy."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pytest

from ruda.core.dtypes import float32
from ruda.kernels import asarray, operator
from ruda.kernels.plan import Builder, InOut, Ref, Scalar
from ruda.kernels.skeletons import emit_multi_map
from ruda.kernels.skeletons.multi import Totals

SUM = Totals(1, lambda a, b: a + b, lambda total: -total, float32, float32)


def formula(x, y, weight, factor, shift):
    return x + y * weight * factor + shift, x


@operator
def update(
    plan: Builder, x: Sequence[InOut], y: Sequence[Ref], weights: Sequence[Ref], factors: Sequence[Scalar], shift: Ref
) -> Ref:
    return emit_multi_map(plan, formula, [x], [x, y, weights, [n.to(float32, plan.name) for n in factors], shift], SUM)


@pytest.mark.parametrize("sizes", [[5, 0, 2**14 + 3, 1, 64, 0], list(range(1, 41))])
def test_each_row_is_updated_and_summed(sizes, rng, runtime, monkeypatch):
    """With the least room for arguments that OpenCL allows, and rows that start at any offset."""
    monkeypatch.setattr(runtime, "limits", dataclasses.replace(runtime.limits, argument_bytes=1024))
    x, y = ([rng.integers(-9, 9, n + 4).astype(float32) for n in sizes] for _ in range(2))
    weights, factors = rng.integers(1, 5, len(sizes)).astype(float32), [0.5 * i for i in range(len(sizes))]
    parts = [slice(n % 3, n % 3 + n) for n in sizes]
    whole = [*map(asarray, x)]
    targets, others = ([asarray(a)[part] for a, part in zip(each, parts, strict=True)] for each in (whole, y))
    before = runtime.stats().launches
    totals = update(targets, others, [*map(asarray, weights)], factors, asarray(float32.type(3)))
    assert runtime.stats().launches - before <= 5
    assert totals.numpy().tolist() == [-a[part].sum() for a, part in zip(x, parts, strict=True)]
    for i, part in enumerate(parts):
        x[i][part] += y[i][part] * weights[i] * factors[i] + 3
        np.testing.assert_array_equal(whole[i].numpy(), x[i])
