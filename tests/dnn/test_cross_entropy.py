import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, int64, uint8
from tests.support.arrays import assert_close, exact, normal, on_device


def check(logits, target, grad, layout="contiguous", **options):
    leaf, dtype = exact(logits).requires_grad_(), logits.dtype
    labels = torch.tensor(target).long() if target.dtype.kind in "iu" else exact(target)
    losses = F.cross_entropy(leaf, labels, reduction="none", **options)
    operands = on_device(logits, layout), on_device(target, layout)
    assert_close(dnn.cross_entropy(*operands, **options), losses.detach(), dtype)
    (expected,) = torch.autograd.grad(losses, leaf, exact(grad))
    assert_close(dnn.cross_entropy_backward(*operands, grad, **options), expected, dtype)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "classes"),
    [
        ((5, 131), "offset", float32, int64),
        ((2, 5, 3, 7), "contiguous", bfloat16, uint8),
        ((37, 10), "offset", float32, int64),
    ],
)
def test_classes_of_which_one_is_ignored(shape, layout, dtype, classes, rng):
    target = rng.integers(0, shape[1], (shape[0], *shape[2:])).astype(classes)
    target.flat[1] = 2
    check(normal(rng, *shape, dtype=dtype), target, normal(rng, *target.shape, dtype=dtype), layout, ignore_index=2)


def test_probabilities_need_not_add_up_to_one(rng):
    check(normal(rng, 3, 70), rng.random((3, 70), float32), normal(rng, 3))


def test_the_classes_may_be_on_any_axis(rng):
    logits, target = normal(rng, 2, 3, 131), rng.integers(0, 131, (2, 3))
    expected = F.cross_entropy(exact(logits).mT, torch.tensor(target), reduction="none")
    assert_close(dnn.cross_entropy(logits, target, axis=-1), expected)
    assert_close(dnn.cross_entropy(logits[0, 0], target[0, 0]), expected[0, 0])


def test_the_losses_of_half_logits_and_their_grad_may_be_wider():
    logits, target = np.array([[6e4, -6e4], [0, 0]], float16), [1, 0]
    assert_close(dnn.cross_entropy(logits, target, out_dtype=float32), [12e4, np.log(2)])
    gradient = dnn.cross_entropy_backward(logits, target, np.array([1, 1e5], float32))
    assert_close(gradient, [[1, -1], [-5e4, 5e4]], float16)


def test_extremes():
    logits = np.full((4, 131), -np.inf, float32)
    logits[:, :2] = [[1e30, 1e30], [0, 1e4], [0, 0], [np.nan, 0]]
    target = [0, 0, 5, -100]
    np.testing.assert_allclose(dnn.cross_entropy(logits, target).numpy(), [np.log(2), 1e4, np.inf, 0], rtol=1e-6)
    gradient = dnn.cross_entropy_backward(logits, target, np.ones(4, float32)).numpy()
    np.testing.assert_array_equal(gradient[:, [0, 1, 5]], [[-0.5, 0.5, 0], [-1, 1, 0], [0.5, 0.5, -1], [0, 0, 0]])


@pytest.mark.parametrize("label", [131, -1, 2**32])
def test_a_class_out_of_range_is_raised_at_the_next_wait(label):
    dnn.cross_entropy(np.zeros((2, 131), float32), [0, label])
    with pytest.raises(IndexError, match=f"cross_entropy: target holds {label}, .* 131 classes"):
        rk.synchronize()


@pytest.mark.host
def test_bad_input_is_named():
    logits = np.zeros((2, 3), float32)
    with pytest.raises(
        ShapeError, match=r"cross_entropy: target must have shape \(2,\), as logits \(2, 3\) without axis 1"
    ):
        dnn.cross_entropy(logits, [0, 1, 2])
    with pytest.raises(ShapeError, match=r"a float target, of probabilities, must have shape \(2, 3\)"):
        dnn.cross_entropy(logits, [0.0, 1.0])
    with pytest.raises(DTypeError, match="target is bool"):
        dnn.cross_entropy(logits, [True, False])
    with pytest.raises(OptionError, match="ignore_index must be an integer"):
        dnn.cross_entropy(logits, [0, 1], ignore_index=0.5)
    with pytest.raises(ShapeError, match=r"cross_entropy_backward: grad must have shape \(2,\)"):
        dnn.cross_entropy_backward(logits, [0, 1], 1.0)


def test_a_class_is_checked_even_if_there_are_none():
    with pytest.raises(IndexError, match="target holds 0, which is neither ignore_index nor one of the 0 classes"):
        dnn.cross_entropy_backward(np.zeros((2, 0), np.float32), [0, -100], [1.0, 1.0]).numpy()
    with pytest.raises(IndexError, match="one of the 0 classes"):
        dnn.cross_entropy(np.zeros((2, 0), np.float32), [0, -100]).numpy()
