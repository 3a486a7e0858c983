import numpy as np
import pytest
import torch
from torch.nn import functional

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.dnn._bags.plan import emit_reduce, entries_of
from ruda.kernels.plan import Builder, Ref
from tests.support.arrays import assert_close, exact, normal

TABLE = np.random.default_rng(0).integers(-3, 3, (5, 19)).astype(np.float32)
ROWS, STARTS = np.array([4, 1, 2, 0, 4, 3, 1]), np.array([0, 3, 3, 6])


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_skip_padding_and_are_zero_when_empty(mode):
    out, bags, sizes, _ = dnn.embedding_bag_with_stats(ROWS, TABLE, STARTS, mode=mode, padding_idx=1)
    expected = functional.embedding_bag(*map(torch.from_numpy, (ROWS, TABLE, STARTS)), mode=mode, padding_idx=1)
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-6)
    assert sizes.numpy().tolist() == [2, 0, 3, 0]
    assert bags.numpy().tolist() == [0, 0, 0, 2, 2, 2, 3]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_gradient_of_the_table(mode, rng):
    table, grad, factors = normal(rng, 5, 19), normal(rng, 4, 19), normal(rng, 7) if mode == "sum" else None
    leaf, options = exact(table).requires_grad_(), {"mode": mode, "padding_idx": -4}
    theirs = None if factors is None else exact(factors)
    output = functional.embedding_bag(
        torch.tensor(ROWS), leaf, torch.tensor(STARTS), per_sample_weights=theirs, **options
    )
    output.backward(exact(grad))
    _, *saved = dnn.embedding_bag_with_stats(ROWS, table, STARTS, factors, **options)
    assert_close(dnn.embedding_bag_weight_backward(ROWS, factors, grad, *saved, num_embeddings=5, **options), leaf.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("height", "count"), [(0, 2), (5, 0), (5, 2)])
def test_without_indices_the_bags_and_the_gradient_are_zero(mode, height, count):
    output, *saved = dnn.embedding_bag_with_stats(ROWS[:0], TABLE[:height], 0 * STARTS[:count], mode=mode)
    grad = dnn.embedding_bag_weight_backward(ROWS[:0], None, TABLE[:count], *saved, num_embeddings=height, mode=mode)
    assert output.numpy().tolist() == [[0] * 19] * count
    assert grad.numpy().tolist() == [[0] * 19] * height


@pytest.mark.host
def test_the_gradient_of_a_maximum_needs_its_argmax():
    with pytest.raises(OptionError, match='embedding_bag_weight_backward: the mode "max" needs the argmax'):
        dnn.embedding_bag_weight_backward([0], None, TABLE[:1], [0], [1], num_embeddings=5, mode="max")


@rk.operator
def unchecked_sums(plan: Builder, table: Ref, starts: Ref, rows: Ref, weights: Ref, order: Ref) -> Ref:
    return emit_reduce(plan, table, entries_of(plan, starts, rows, weights=weights, order=order), starts.size, "sum")[0]


def test_bad_rows_and_starts_read_nothing_outside():
    sums = unchecked_sums(TABLE, [-4, 50], [9, 2, -1], np.float32([1, 3, 1]), [2, 0, 1])
    assert sums.numpy().tolist() == [list(3 * TABLE[2]), [0] * 19]


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([0, 5], [0], "indices must be at least 0 and less than 5"),
        ([-1, 0], [0], "indices must be at least 0"),
        ([0, 1], [1], "offsets must start at 0"),
        ([0, 1], [0, 2, 1], "offsets .* never decrease"),
        ([0, 1], [0, 3], "offsets .* not exceed the number of indices, 2"),
    ],
)
def test_a_bad_index_or_offset_is_raised_at_every_read(indices, offsets, message):
    for result in (
        *dnn.embedding_bag_with_stats(indices, TABLE, offsets)[:3],
        dnn.embedding_bag(indices, TABLE, offsets),
    ):
        with pytest.raises(RuntimeError, match=f"embedding_bag(_with_stats)?: {message}"):
            result.numpy()


def test_dots_of_gathered_rows():
    dots = dnn.embedding_bag_sample_weights_backward([3, 4, 0, 2], TABLE, TABLE, [0, 4, 5, 2], padding_idx=2)
    assert dots.numpy().tolist() == [TABLE[0] @ TABLE[3], TABLE[4] @ TABLE[4], 0, 0]


@pytest.mark.large
def test_a_long_bag_does_not_stall():
    mean = dnn.embedding_bag(rk.zeros(2**21, np.int64), rk.full((1, 1), 0.1), [0])
    assert mean.item() == pytest.approx(0.1, rel=2e-6)


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": TABLE[0]}, ShapeError, "weight must be a matrix"),
        ({"indices": [0.5]}, DTypeError, "indices must be int32 or int64"),
        ({"mode": "min"}, OptionError, "mode must be"),
        ({"per_sample_weights": np.ones(7, np.float32)}, OptionError, 'mode .* "sum" with per_sample_weights'),
        ({"padding_idx": 5}, OptionError, "padding_idx must be None or one of the 5 rows"),
        ({"offsets": STARTS[:0], "include_last_offset": True}, ShapeError, "with include_last_offset"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=f"embedding_bag: {message}"):
        dnn.embedding_bag(**{"indices": ROWS, "weight": TABLE, "offsets": STARTS, **changes})
