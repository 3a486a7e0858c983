import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.kernels.plan import plans
from tests.support.arrays import assert_close, assert_same, exact, is_channels_last, layouts, normal, on_device, seeds

REFERENCES = {
    "layer": lambda x, w, b, axis=-1: F.layer_norm(x, x.shape[axis:], w, b),
    "rms": lambda x, w, axis=-1: F.rms_norm(x, x.shape[axis:], w, 1e-6),
    "group": lambda x, w, b, groups: F.group_norm(x, groups, w, b),
    "batch": lambda x, w, b, training: F.batch_norm(x, None, None, w, b, training),
}


def check(kind, rng, shape, layout="contiguous", dtype=float32, of_weights=float32, needs=(True,) * 3, **options):
    count = 1 if kind == "rms" else 2
    sizes = shape[1:2] if kind in ("group", "batch") else shape[options.get("axis", -1) :]
    x, grad = normal(rng, *shape, dtype=dtype), normal(rng, *shape, dtype=dtype)
    parameters = [normal(rng, *sizes, dtype=of_weights) for _ in range(count)]
    leaves = [exact(each).requires_grad_() for each in (x, *parameters)]
    expected = REFERENCES[kind](*leaves, **options)
    x, grad = on_device(x, layout), on_device(grad, layout)
    output, *statistics = getattr(dnn, f"{kind}_norm_with_stats")(x, *parameters, **options)
    assert_close(output, expected.detach(), dtype)
    found = getattr(dnn, f"{kind}_norm_backward")(
        x, parameters[0], grad, *statistics, needs=needs[: 1 + count], **options
    )
    gradients = torch.autograd.grad(expected, leaves, exact(grad.numpy()))
    for got, wanted, need, type in zip(found, gradients, needs, (dtype, of_weights, of_weights), strict=False):
        if need:
            assert_close(got, wanted, type)
        else:
            assert got is None
    return output, found


@pytest.mark.parametrize(
    ("kind", "shape", "layout", "dtype", "of_weights", "options"),
    [
        ("layer", (5, 131), "contiguous", float32, float32, {}),
        ("layer", (2, 3, 4, 32), "contiguous", float16, float32, {"axis": 2}),
        ("rms", (19, 12), "contiguous", float64, float64, {}),
        ("group", (2, 6, 5, 7), "contiguous", float32, float32, {"groups": 2}),
        ("group", (2, 18, 3, 3), "channels_last", float32, float32, {"groups": 3}),
        ("batch", (3, 5, 19), "contiguous", bfloat16, bfloat16, {"training": True}),
        ("batch", (2, 18, 3, 3), "channels_last", float32, float32, {"training": True}),
    ],
)
def test_each_norm_and_its_gradients(kind, shape, layout, dtype, of_weights, options, rng):
    output, gradients = check(kind, rng, shape, layout, dtype, of_weights, **options)
    assert is_channels_last(output) == is_channels_last(gradients.x) == (layout == "channels_last")


@settings(max_examples=settings().max_examples // 3)
@given(
    st.sampled_from(list(REFERENCES)),
    st.tuples(st.integers(2, 3), st.sampled_from([2, 6]), st.integers(3, 21)),
    layouts,
    st.tuples(*[st.booleans()] * 3),
    seeds,
)
def test_any_shape_layout_and_needs(kind, shape, layout, needs, rng):
    options = {"group": {"groups": 2}, "batch": {"training": True}}.get(kind, {"axis": int(rng.integers(3))})
    check(kind, rng, shape, layout, needs=needs, **options)


@pytest.mark.large
def test_parameter_gradients_over_many_rows(rng):
    check("layer", rng, (20_001, 131))


def test_the_statistics_have_their_shapes_and_values(rng):
    x = normal(rng, 2, 6, 5, 7)
    weight = np.ones(6, float32)
    _, mean, rstd = dnn.group_norm_with_stats(x, weight, weight, groups=2, eps=0.5)
    assert_close(mean, x.reshape(2, 2, -1).mean(2, np.float64))
    assert_close(rstd, (x.reshape(2, 2, -1).var(2, np.float64) + 0.5) ** -0.5)


def test_without_a_weight_only_the_bias_has_a_gradient(rng):
    x, grad = normal(rng, 5, 131), normal(rng, 5, 131)
    output, mean, rstd = dnn.layer_norm_with_stats(x)
    assert_close(output, F.layer_norm(exact(x), (131,)))
    gradients = dnn.layer_norm_backward(x, None, grad, mean, rstd, needs=(False, True, True))
    assert gradients[:2] == (None, None)
    assert_close(gradients.bias, grad.sum(0, np.float64))


def test_a_large_mean_costs_no_digits(rng):
    expected = np.array([-1.341639, -0.447213, 0.447213, 1.341639])
    assert_close(dnn.layer_norm(np.array([50000, 50002, 50004, 50006], float32)), expected)
    x, weight = normal(rng, 2, 18, 3, 3) + float32.type(1e6), np.ones(18, float32)
    for (kind, options), layout in itertools.product(
        [("group", {"groups": 3}), ("batch", {"training": True})], ["contiguous", "channels_last"]
    ):
        expected = REFERENCES[kind](exact(x) - 1e6, exact(weight), exact(weight), **options)
        found = getattr(dnn, f"{kind}_norm_with_stats")(on_device(x, layout), weight, weight, **options)
        assert_close(found.output, expected)


FORMS = [
    ("layer", (5, 131), "contiguous", {}),
    ("rms", (5, 131), "contiguous", {}),
    ("group", (2, 6, 5, 7), "contiguous", {"groups": 2}),
    ("group", (2, 18, 3, 3), "channels_last", {"groups": 3}),
    ("batch", (2, 18, 3, 3), "contiguous", {"training": True}),
    ("batch", (2, 18, 3, 3), "channels_last", {"training": True}),
]


def check_moved(kind, x, layout, rng, *, shift=0.0, factor=1.0, **options):
    """Without `eps`, a norm of `x * factor + shift` is that of `x`."""
    moved = (x * factor + shift).astype(x.dtype)
    sizes = x.shape[1:2] if kind in ("group", "batch") else x.shape[-1:]
    parameters = [normal(rng, *sizes, dtype=x.dtype) for _ in range(1 if kind == "rms" else 2)]
    leaves = [each.requires_grad_() for each in ((exact(moved) - shift) / factor, *map(exact, parameters))]
    # The reference has an eps of its own, which beside so large a spread is nothing.
    expected, grad = REFERENCES[kind](leaves[0] * 1e6, *leaves[1:], **options), normal(rng, *x.shape, dtype=x.dtype)
    moved = on_device(moved, layout)
    output, *statistics = getattr(dnn, f"{kind}_norm_with_stats")(moved, *parameters, eps=0, **options)
    assert_close(output, expected.detach(), x.dtype)
    found = getattr(dnn, f"{kind}_norm_backward")(moved, parameters[0], on_device(grad, layout), *statistics, **options)
    of_x, *others = torch.autograd.grad(expected, leaves, exact(grad))
    for got, wanted in zip((found.x * factor, *found[1:]), (of_x, *others), strict=True):
        assert_close(got, wanted, x.dtype)


@pytest.mark.parametrize(("kind", "shape", "layout", "options"), [form for form in FORMS if form[0] != "rms"])
def test_a_large_mean_costs_the_gradients_no_digits(kind, shape, layout, options, rng):
    check_moved(kind, normal(rng, *shape), layout, rng, shift=1e6, **options)


@pytest.mark.parametrize("factor", [3e30, 1e-25])
@pytest.mark.parametrize(("kind", "shape", "layout", "options"), FORMS)
def test_the_squares_may_be_out_of_range(kind, shape, layout, options, factor, rng):
    check_moved(kind, normal(rng, *shape), layout, rng, factor=factor, **options)


@pytest.mark.parametrize("factor", [1e200, 1e-200])
@pytest.mark.float64
def test_the_squares_of_doubles_may_be_out_of_range(factor, rng):
    check_moved("rms", normal(rng, 19, 12, dtype=float64), "contiguous", rng, factor=factor)


def test_rows_of_any_size_and_nans_do_not_disturb_each_other(rng):
    x = normal(rng, 5, 131) * float32.type([[1], [5e37], [1e-40], [np.nan], [0]])
    x[4] = 1e30
    found, expected = dnn.layer_norm(x).numpy(), F.layer_norm(exact(x) - exact(x)[:, :1], (131,)).numpy()
    for got, row in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, row, atol=1e-5 * np.nan_to_num(abs(row).max()))


def test_denormal_gradients_are_kept(rng):
    x, weight, grad = normal(rng, 5, 131), normal(rng, 131), normal(rng, 5, 131) * float32.type(1e-39)
    leaf = exact(x).requires_grad_()
    F.layer_norm(leaf, (131,), exact(weight)).backward(exact(grad))
    found = dnn.layer_norm_backward(x, weight, grad, *dnn.layer_norm_with_stats(x, weight, weight)[1:])
    np.testing.assert_allclose(found.x.numpy(), leaf.grad, atol=1e-43)


@pytest.mark.host
def test_a_norm_of_one_element_has_no_gradient(rng):
    x, weight, grad = normal(rng, 9, 1), normal(rng, 1), normal(rng, 9, 1)
    assert not dnn.layer_norm_backward(x, weight, grad, *dnn.layer_norm_with_stats(x, weight)[1:]).x.numpy().any()


@pytest.mark.host
def test_the_bias_gradient_may_be_wider_than_the_weight():
    x = np.full((3, 2), 6e4, float16)
    saved = x, None, x, *dnn.layer_norm_with_stats(x)[1:]
    assert_close(dnn.layer_norm_backward(*saved, needs=(False, False, True), bias_dtype=float32).bias, [18e4] * 2)
    with pytest.raises(DTypeError, match="layer_norm_backward: bias_dtype is float64 but x is float16"):
        dnn.layer_norm_backward(*saved, bias_dtype=float64)


def test_statistics_from_training_are_refused_unless_training_is_given(rng):
    x, weight = on_device(normal(rng, 2, 18, 3, 3)), normal(rng, 18)
    _, *statistics = dnn.batch_norm_with_stats(x, weight, weight, training=True)
    with pytest.raises(OptionError, match="batch_norm_backward: the forward pass was given training; pass the same"):
        dnn.batch_norm_backward(x, weight, x, *statistics)


@pytest.mark.parametrize(("layout", "training"), [("channels_last", True), ("contiguous", False)])
def test_running_statistics_are_updated_in_training_and_else_used(layout, training, rng):
    x, grad, (weight, bias, mean, spread) = normal(rng, 2, 18, 4, 5), normal(rng, 2, 18, 4, 5), normal(rng, 4, 18)
    leaves, theirs = [exact(each).requires_grad_() for each in (x, weight, bias)], [exact(mean), exact(spread**2)]
    expected = F.batch_norm(leaves[0], *theirs, *leaves[1:], training, 0.25)
    x, ours = on_device(x, layout), {"running_mean": on_device(mean), "running_var": on_device(spread**2, "sliced")}
    output, *statistics = dnn.batch_norm_with_stats(x, weight, bias, **ours, training=training, momentum=0.25)
    found = (
        output,
        *ours.values(),
        *dnn.batch_norm_backward(x, weight, on_device(grad, layout), *statistics, training=training),
    )
    wanted = expected.detach(), *theirs, *torch.autograd.grad(expected, leaves, exact(grad))
    for got, each in zip(found, wanted, strict=True):
        assert_close(got, each)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "absent"),
    [
        ((2, 5, 7, 7), "contiguous", float32, ()),
        ((1, 2, 33, 32), "contiguous", float16, ("bias",)),
        ((3, 32, 3, 5), "channels_last", bfloat16, ()),
        ((2, 19, 3, 3), "channels_last", float64, ("weight", "bias")),
        ((2, 3, 2, 2), "sliced", float32, ("weight",)),
    ],
)
def test_inference_is_one_launch_and_a_large_mean_costs_it_no_digits(shape, layout, dtype, absent, rng, runtime):
    own, far = float64 if dtype == float64 else float32, 1e6 if dtype.itemsize > 2 else 10
    x, (weight, bias, mean, spread) = (normal(rng, *shape) + far).astype(dtype), normal(rng, 4, shape[1], dtype=own)
    given = {"running_mean": mean + own.type(far), "running_var": spread**2, "weight": weight, "bias": bias}
    given = {name: each for name, each in given.items() if name not in absent}
    doubles = {name: exact(each) for name, each in given.items()}
    expected = F.batch_norm(exact(x) - far, **doubles | {"running_mean": doubles["running_mean"] - far})
    x, given = on_device(x, layout), {name: on_device(each) for name, each in given.items()}
    before = runtime.stats().launches
    output = dnn.batch_norm(x, **given)
    assert runtime.stats().launches == before + 1
    assert_close(output, expected.contiguous(), dtype)


@pytest.mark.host
def test_a_cumulative_average_and_a_changing_eps_take_one_plan(rng):
    batches, running = normal(rng, 5, 4, 3), {"running_mean": rk.zeros(3), "running_var": rk.ones(3)}
    counts = set()
    for seen, batch in enumerate(batches, 1):
        output = dnn.batch_norm(batch, **running, training=True, momentum=1 / seen, eps=seen)
        counts.add(len(plans))
    assert len(counts) == 1
    assert_close(output, F.batch_norm(exact(batch), None, None, training=True, eps=seen))
    assert_close(running["running_mean"], batches.mean((0, 1), np.float64))
    assert_close(running["running_var"], batches.var(1, np.float64, ddof=1).mean(0))


@pytest.mark.host
def test_an_empty_batch_has_zero_gradients_and_leaves_the_running_statistics():
    x, ones = np.zeros((0, 3, 4), float32), np.ones(3, float32)
    running = {"running_mean": rk.asarray(ones), "running_var": rk.asarray(ones)}
    output, *statistics = dnn.batch_norm_with_stats(x, ones, **running, training=True)
    assert output.shape == x.shape
    for each in running.values():
        assert_same(each, ones)
    for gradient in dnn.batch_norm_backward(x, ones, x, *statistics, training=True)[1:]:
        assert_same(gradient, 0 * ones)
    assert_same(dnn.layer_norm_backward(x, None, x, *dnn.layer_norm_with_stats(x)[1:]).bias, np.zeros(4, float32))


@pytest.mark.host
def test_eps_and_sizes_compile_nothing(runtime):
    dnn.layer_norm(rk.ones((3, 100)))
    before = runtime.stats().compiles
    for length in range(101, 120):
        dnn.layer_norm(rk.ones((length, length)), eps=1 / length)
    assert runtime.stats().compiles == before


X, THREE = np.zeros((2, 3, 4), float32), np.ones(3, float32)


def one_array_for_both():
    both = rk.asarray(THREE)
    dnn.batch_norm(X, running_mean=both, running_var=both, training=True)


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dnn.layer_norm(X, THREE), ShapeError, r"layer_norm: weight must have shape \(4,\), as the normalised"),
        (lambda: dnn.layer_norm(X, axis=3), ShapeError, "layer_norm: axis 3 is out of range"),
        (lambda: dnn.rms_norm(X, eps=-1), OptionError, "rms_norm: eps must be a finite number that is not negative"),
        (lambda: dnn.group_norm(X, groups=2), ShapeError, "group_norm: the 3 channels .* do not make 2 equal groups"),
        (lambda: dnn.group_norm(X, groups=0), OptionError, "group_norm: groups"),
        (lambda: dnn.group_norm(X, THREE.astype(float16), groups=1), DTypeError, "weight is float16 but x is float32"),
        (lambda: dnn.batch_norm(THREE, training=True), ShapeError, "batch_norm: x must have at least 2 axes"),
        (lambda: dnn.batch_norm(X), OptionError, "batch_norm: give both running_mean and running_var"),
        (lambda: dnn.batch_norm(X[:1, :, :1], training=True), ShapeError, "more than one value for each channel"),
        (lambda: dnn.batch_norm(X, training=True, momentum=None), OptionError, "momentum must be a number from 0 to 1"),
        (lambda: dnn.batch_norm(X, running_mean=THREE, running_var=THREE, training=True), DTypeError, "in place"),
        (one_array_for_both, ShapeError, "batch_norm: running_mean and running_var overlap"),
        (lambda: dnn.rms_norm_backward(X, None, X, THREE), ShapeError, r"rstd must have shape \(2, 3\)"),
        (lambda: dnn.rms_norm_backward(X, None, X[0], X[..., 0]), ShapeError, r"grad must have shape \(2, 3, 4\)"),
        (lambda: dnn.rms_norm_backward(X, None, X, X[..., 0], needs=(True,)), OptionError, "needs must be 2 bools"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
