import numpy as np
import pytest
import torch

import ruda.kernels as rk
from ruda import prim
from ruda.core import DTypeError, KernelError, OptionError, ShapeError, bfloat16, float32, float64
from ruda.kernels import asarray
from ruda.kernels.dsl import sqrt, where
from tests.support.arrays import assert_close, assert_same, exact, normal


@prim.elementwise
def adam(p, m, v, grad, rate, correction):
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
    return p - rate * m / (sqrt(v / correction) + 1e-8), m, v


def test_an_adam_step_is_one_launch_in_place(runtime, rng):
    start = normal(rng, 7, 45)
    expected = exact(start).requires_grad_()
    optimiser = torch.optim.Adam([expected], lr=0.1)
    state = asarray(start), rk.zeros(start.shape), rk.zeros(start.shape)
    for step in (1, 2, 3):
        grad = asarray(normal(rng, *start.shape))
        expected.grad = exact(grad.numpy())
        optimiser.step()
        runtime.reset_peak()
        before = runtime.stats()
        returned = adam(*state, grad, 0.1 / (1 - 0.9**step), 1 - 0.999**step, out=state)
        after = runtime.stats()
        assert all(a is b for a, b in zip(returned, state, strict=True))
        assert (after.launches, after.peak_bytes) == (before.launches + 1, before.bytes_in_use)
        assert step == 1 or after.compiles == before.compiles
    assert_close(state[0], expected.detach())


def test_outputs_may_swap_interleave_and_overlap_inputs():
    swap, host = prim.elementwise(lambda a, b: (b, a)), np.arange(80, dtype=float32)
    x = asarray(host)
    swap(x[::2], x[1::2], out=(x[::2], x[1::2]))
    assert_same(x, host.reshape(-1, 2)[:, ::-1].ravel())
    x = asarray(host)
    _, fresh = swap(x[:-2:2], x[:-2:2], out=(x[2::2], None))
    assert_same(x[2::2], host[:-2:2])
    assert_same(fresh, host[:-2:2])


@pytest.mark.host
@pytest.mark.float64
def test_operands_keep_their_own_types_and_scalars_are_weak():
    formula = prim.elementwise(lambda x, i, scale, shift: (where(i & 1, x * scale, 0), i >> shift, x > 1))
    scaled, shifted, large = formula(asarray([1, 2], bfloat16), np.array([[5], [6]], np.int8), asarray(0.5, float64), 1)
    assert_same(scaled, np.array([[0.5, 1], [0, 0]], bfloat16))
    assert_same(shifted, np.array([[2, 2], [3, 3]], np.int8))
    assert_same(large, [[False, True]] * 2)
    assert_same(prim.elementwise(lambda x, n: x + 1 / n)(np.zeros(1), 3), [1 / 3])
    assert_same(prim.elementwise(lambda x, z: (2j * x + z.conj()) ** 2)([1.0], 1 + 1j), np.array([2j], np.complex64))


@pytest.mark.host
def test_a_formula_follows_what_it_captures(runtime):
    settings = {"scale": 2.0}
    scale = prim.elementwise(lambda x: x * settings["scale"])
    assert scale([1.0]).item() == 2
    settings["scale"] = 3.0
    assert scale([1.0]).item() == 3
    before = len(runtime._handles)
    assert prim.elementwise(eval("lambda x: x * 3.0"))([2.0]).item() == 6
    assert len(runtime._handles) == before


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: prim.elementwise("x + 1"), OptionError, "elementwise: formula must be a function"),
        (lambda x: prim.elementwise(lambda a: a if a > 0 else 0)(x), KernelError, r"no truth value.*use where\(\)"),
        (lambda x: prim.elementwise(lambda a, b: a)(x), KernelError, "missing 1 required positional argument"),
        (lambda x: prim.elementwise(lambda a: None)(x), KernelError, "expected a device value or a number, got None"),
        (lambda x: prim.elementwise(lambda a: prim.add(a, x))(x), KernelError, "pass tensors to the formula"),
        (lambda x: prim.elementwise(lambda a: (a, a))(x, out=x), OptionError, "an entry for each of the 2 results"),
        (lambda x: prim.elementwise(lambda a: (a, a))(1.0, out=(x[1:], x[:-1])), ShapeError, "outputs overlap"),
        (lambda x: prim.elementwise(lambda a: (a, a))(1.0, out=(x[:1], x[1:])), ShapeError, "must have one shape"),
        (lambda x: prim.elementwise(lambda a: a / 2)([1], out=x.astype(int)), DTypeError, "cannot be stored in int64"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros(4))
