import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.dnn._deformable import backward, plan
from ruda.kernels.plan import plans
from tests.support import nvrtc, references
from tests.support.arrays import assert_close, assert_same, exact, is_channels_last, layouts, normal, on_device, seeds
from tests.support.references import NO_PADDING
from tests.support.runtimes import Planner, twin

FIRST, LAST = "contiguous", "channels_last"
NAMES = ("x", "offset", "weight", "mask", "bias")


def problem(rng, x_shape, weight_shape, offset_groups=1, dtype=float32, **options):
    """The five operands, then a gradient."""
    each = {"stride": (1, 1), "padding": NO_PADDING, "dilation": (1, 1)} | options
    axes = zip(x_shape[2:], weight_shape[2:], *each.values(), strict=True)
    size = [(n + sum(p) - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    pairs = offset_groups * math.prod(weight_shape[2:])
    offset, mask, grad = (normal(rng, x_shape[0], n, *size, dtype=dtype) for n in (2 * pairs, pairs, weight_shape[0]))
    x, weight = normal(rng, *x_shape, dtype=dtype), normal(rng, *weight_shape, dtype=dtype)
    return [x, offset, weight, mask, normal(rng, weight_shape[0], dtype=float64 if dtype == float64 else float32), grad]


def expected(hosts, **options):
    *operands, grad = map(exact, hosts)
    leaves = [operand if operand is None else operand.requires_grad_() for operand in operands]
    result = references.deform_conv2d(*leaves, **options)
    result.backward(grad)
    return [result.detach(), *(leaf if leaf is None else leaf.grad for leaf in leaves)]


def compute(hosts, layouts=(LAST,) * 6, **options):
    """The result, then the five gradients."""
    operands = [host if host is None else on_device(host, layout) for host, layout in zip(hosts, layouts, strict=True)]
    return [dnn.deform_conv2d(*operands[:5], **options), *dnn.deform_conv2d_backward(*operands, **options)]


def check(hosts, layouts=(LAST,) * 6, **options):
    results = compute(hosts, layouts, **options)
    for result, answer, like in zip(results, expected(hosts, **options), (hosts[0], *hosts[:5]), strict=True):
        if like is None:
            assert result is None
        else:
            assert_close(result, answer, like.dtype)
    return results


def small(rng, **options):
    """Tests that share this problem share its kernels."""
    return problem(rng, (2, 8, 4, 5), (8, 8, 2, 2), **options)


@st.composite
def problems(draw):
    """Geometry, and the layouts of offsets and masks, compile nothing. Only a long run pays to vary the rest."""

    def each(low, high):
        return draw(st.integers(low, high)), draw(st.integers(low, high))

    inputs, outputs, groups, offset_groups, least_outputs, has_mask = 8, 8, 1, 1, 3, True
    formats = [LAST, draw(layouts), LAST, draw(layouts), LAST, LAST]
    if settings().max_examples > 20:
        groups, offset_groups, least_outputs, has_mask = *each(1, 3), 1, draw(st.booleans())
        inputs = math.lcm(groups, offset_groups) * draw(st.sampled_from([1, 3, 4, 17]))
        outputs, formats = groups * draw(st.sampled_from([1, 4, 19])), [draw(layouts) for _ in formats]
    kernel, stride, dilation, padding = each(1, 3), each(1, 3), each(1, 2), (each(0, 2), each(0, 2))
    axes = zip(kernel, stride, dilation, padding, each(0, 3), strict=True)
    size = [max(d * (k - 1) + 1 + s * (least_outputs - 1) - sum(p), 1) + extra for k, s, d, p, extra in axes]
    shapes = (draw(st.integers(1, 2)), inputs, *size), (outputs, inputs // groups, *kernel), offset_groups
    return shapes, has_mask, formats, {"stride": stride, "padding": padding, "dilation": dilation}


@given(problems(), seeds)
def test_any_geometry(drawn, rng):
    shapes, has_mask, formats, options = drawn
    hosts = problem(rng, *shapes, **options)
    hosts[3] = hosts[3] if has_mask else None
    check(hosts, formats, **options)


@pytest.mark.host
def test_the_reference_is_a_convolution_where_offsets_are_zero(rng):
    options = {"stride": (2, 1), "dilation": (1, 2)}
    x, offset, weight, _, bias, _ = map(exact, problem(rng, (2, 6, 7, 8), (4, 3, 2, 3), 3, **options))
    plain = F.conv2d(x, weight, bias, groups=2, **options)
    torch.testing.assert_close(references.deform_conv2d(x, 0 * offset, weight, None, bias, **options), plain)


@pytest.mark.float64
def test_float64_without_a_mask_in_groups_that_do_not_nest(rng):
    hosts = problem(rng, (1, 18, 3, 4), (6, 6, 2, 2), offset_groups=2, dtype=float64)
    hosts[3:5] = None, None
    check(hosts)


@pytest.mark.parametrize(("dtype", "layout"), [(float16, LAST), (bfloat16, FIRST)])
def test_halves_are_rounded_once(rng, dtype, layout):
    hosts = small(rng, dtype=dtype)
    for result, answer in zip(check(hosts, (layout,) * 6), expected(hosts), strict=True):
        # Rounding twice would change about a quarter of the elements.
        assert np.mean(result.numpy() != answer.numpy().astype(result.dtype)) < 0.02


def test_the_weight_gradient_takes_another_type(rng):
    hosts = small(rng, dtype=float16)
    needs = False, False, True, False, False
    gradients = dnn.deform_conv2d_backward(*(on_device(host, LAST) for host in hosts), needs=needs, out_dtype=float32)
    assert_close(gradients.weight, expected(hosts)[3], float32)


@pytest.mark.parametrize("formats", [(LAST, "flipped", LAST), ("sliced", "offset", "sliced")])
def test_any_view_works_and_results_follow_the_format_of_x(rng, formats):
    image, weight, grad = formats
    results = check(small(rng), (image, LAST, weight, FIRST, FIRST, grad))
    assert [is_channels_last(results[at]) for at in (0, 1, 2, 4)] == [image == LAST] * 4


def test_a_broadcast_gradient_and_offsets(rng):
    hosts = small(rng)
    operands = [on_device(host, LAST) for host in hosts]
    for at, key in ((1, np.s_[:1, :, :1, :1]), (5, np.s_[:1, :1, :1, :1])):
        operands[at] = operands[at][key].expand(*hosts[at].shape)
        hosts[at] = np.broadcast_to(hosts[at][key], hosts[at].shape)
    gradients = dnn.deform_conv2d_backward(*operands, needs=(True, True, True, True, False))
    for result, answer in zip(gradients[:4], expected(hosts)[1:5], strict=True):
        assert_close(result, answer)


def test_a_batch_that_is_not_a_multiple_of_a_chunk():
    scale = np.arange(1, 34, dtype=float32).reshape(33, 1, 1, 1)
    offset = rk.asarray([0, 0.5]).reshape(2, 1, 1).expand(33, 2, 1, 2)
    operands = scale * np.float32([2, 4]), offset, [[[[1.0]]]]
    assert_same(dnn.deform_conv2d(*operands), scale * np.float32([3, 2]))
    needs = False, False, True, True, True
    gradients = dnn.deform_conv2d_backward(*operands, None, None, np.ones((33, 1, 1, 2), float32), needs=needs)
    assert (gradients.weight.item(), gradients.mask, gradients.bias) == (2805, None, None)


def test_samples_on_pixels_and_edges_take_the_slope_that_follows(rng):
    options = {"padding": ((1, 1), (1, 1))}
    hosts = small(rng, **options)
    hosts[1] = hosts[1].round()
    check(hosts, **options)


@pytest.mark.parametrize("far", [np.inf, -np.inf, 3e38, -(2.0**31), 2.0**30, 2.0**32, -1e9])
def test_far_offsets_sample_zeros(rng, far):
    hosts = small(rng)
    chosen = rng.random(hosts[1].shape) < 0.3
    answers = expected([hosts[0], np.where(chosen, 100, hosts[1]), *hosts[2:]])
    hosts[1][chosen] = far
    for result, answer in zip(compute(hosts), answers, strict=True):
        assert_close(result, answer)


def test_a_nan_offset_spoils_only_its_position(rng):
    hosts = small(rng)
    hosts[1][1, 3, 2, 1] = 100
    answer, x_answer, *_ = expected(hosts)
    hosts[1][1, 3, 2, 1] = answer[1, :, 2, 1] = np.nan
    result, x_grad, *_ = compute(hosts)
    np.testing.assert_array_equal(np.isnan(result.numpy()), answer.isnan())
    assert_close(x_grad, x_answer)


def test_a_nan_mask_reaches_only_the_pixels_of_its_sample(rng):
    hosts = small(rng)
    hosts[1][1, 2:4, 1, 1], hosts[3][1, 1, 1, 1] = 0.5, np.nan
    spoiled = np.zeros(hosts[0].shape, bool)
    spoiled[1, :, 1:3, 2:4] = True
    np.testing.assert_array_equal(np.isnan(compute(hosts)[1].numpy()), spoiled)


def test_an_infinite_pixel_does_not_reach_samples_outside_the_image(rng):
    x, offset, weight, mask, bias, grad = small(rng)
    result, *gradients, _ = compute([x + np.inf, offset - 20, weight, mask, bias, grad])
    assert_same(result, np.broadcast_to(bias[:, None, None], grad.shape))
    assert not any(gradient.numpy().any() for gradient in gradients)


def test_coordinates_beyond_32_bits(rng):
    options = {"stride": (2**32, 1), "padding": ((2**32, 2**32), (0, 0))}
    check(small(rng, **options), **options)


@pytest.mark.large
def test_samples_that_crowd_on_a_few_pixels_give_the_same_bits_each_time(rng):
    hosts = problem(rng, (1, 8, 40, 41), (8, 8, 2, 2))
    hosts[1] -= np.tile(np.mgrid[:39, :40], (4, 1, 1)).astype(float32) - 3
    operands, needs = [on_device(host, LAST) for host in hosts], (True, False, False, False, False)
    first, second = (dnn.deform_conv2d_backward(*operands, needs=needs).x for _ in range(2))
    assert_close(first, expected(hosts)[1])
    assert_same(first, second.numpy())


@pytest.mark.opencl
@pytest.mark.parametrize("cores", [1, 3, 64])
def test_the_cpu_schedule_shares_rows_among_any_number_of_cores(rng, runtime, cores):
    with rk.use(twin(runtime, "cpu", compute_units=cores)):
        check(small(rng))


@pytest.fixture
def no_memory_to_spare(monkeypatch):
    """Small problems are cut up as huge ones are."""
    monkeypatch.setattr(plan, "BLOCK_BYTES", 1500)
    for module, name in ((plan, "IMAGE_BYTES"), (backward, "IMAGE_BYTES"), (backward, "WEIGHT_BYTES")):
        monkeypatch.setattr(module, name, 600)
    plans.clear()
    yield
    plans.clear()


@pytest.mark.usefixtures("no_memory_to_spare")
@pytest.mark.parametrize(
    ("x_shape", "stride", "dtype", "layout"),
    [
        pytest.param((5, 8, 4, 5), 1, bfloat16, FIRST, id="images"),
        pytest.param((2, 8, 8, 7), 1, float32, LAST, id="rows"),
        pytest.param((1, 8, 3, 30), 1, float16, LAST, id="parts of rows"),
        pytest.param((1, 8, 11, 12), 3, float16, LAST, id="windows on x"),
    ],
)
def test_a_problem_that_takes_many_blocks(rng, x_shape, stride, dtype, layout):
    options = {"stride": (stride, stride)}
    check(problem(rng, x_shape, (8, 8, 2, 2), dtype=dtype, **options), (layout,) * 6, **options)


@pytest.mark.host
@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("batch", "channels", "side", "stride", "dtype"),
    [(20, 64, 56, 1, float32), (1, 64, 1024, 1, float32), (1, 64, 2048, 8, float16), (2, 2048, 32, 1, float16)],
)
def test_extra_memory_is_bounded(schedule, batch, channels, side, stride, dtype):
    def nbytes(tensors):
        return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)

    with rk.use(Planner(schedule)) as planner:
        offset, mask, grad = (rk.empty((batch, n, side // stride, side // stride), dtype) for n in (18, 9, channels))
        x, weight = rk.empty((batch, channels, side, side), dtype), rk.empty((channels, channels, 3, 3), dtype)
        operands, options = (x, offset, weight, mask, rk.empty(channels)), {"stride": stride, "padding": 1}
        for call in (
            lambda: [dnn.deform_conv2d(*operands, **options)],
            lambda: dnn.deform_conv2d_backward(*operands, grad, **options),
        ):
            planner.reset_peak()
            results = call()
            assert planner.stats().peak_bytes - planner.stats().bytes_in_use < nbytes(operands) + 2**26
            del results


@pytest.mark.parametrize("name", NAMES)
def test_only_what_is_needed_is_computed(rng, runtime, name):
    hosts = small(rng)
    operands = [on_device(host, LAST) for host in hosts]
    counts = [runtime.stats().launches]
    for needs in ((True,) * 5, tuple(each == name for each in NAMES)):
        gradients = dnn.deform_conv2d_backward(*operands, needs=needs)
        counts.append(runtime.stats().launches)
    assert [each is not None for each in gradients] == list(needs)
    assert counts[2] - counts[1] < counts[1] - counts[0]
    assert_close(getattr(gradients, name), expected(hosts)[1 + NAMES.index(name)])


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_operands(rng, batch, inputs, outputs):
    hosts = problem(rng, (batch, inputs, 4, 5), (outputs, inputs, 2, 2))
    result, *gradients, bias_grad = compute(hosts)
    assert_same(result, np.broadcast_to(hosts[4][:, None, None], hosts[5].shape))
    for gradient, host in zip(gradients, hosts, strict=False):
        assert_same(gradient, np.zeros_like(host))
    assert_close(bias_grad, hosts[5].sum((0, 2, 3), np.float64))


@pytest.mark.nvrtc
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_gpu_kernels_keep_everything_in_registers(dtype):
    with rk.use(Planner("gpu")) as planner:
        x, offset, mask = (rk.empty((32, n, 56, 56), dtype) for n in (64, 18, 9))
        operands = x, offset, rk.empty((64, 64, 3, 3), dtype), mask, None
        dnn.deform_conv2d_backward(*operands, dnn.deform_conv2d(*operands, padding=1), padding=1)
    for function in (each for each in planner.functions if each.name.startswith(("deform", "scatter"))):
        assert " 0 bytes stack frame, 0 bytes spill stores" in nvrtc.compile_for(function, "sm_90a").log


def test_denormals_are_sampled_and_scattered(rng):
    x, offset, weight, mask, bias, grad = small(rng)
    hosts = [x * np.float32(1e-39), offset, weight, mask, 0 * bias, grad * np.float32(1e-39)]
    for result, answer in zip(compute(hosts)[:2], expected(hosts)[:2], strict=True):
        assert_close(result, answer)


@pytest.mark.large
def test_many_samples_on_one_pixel_add_up():
    shape = (1, 1, 512, 512)
    offset, answer = -np.indices(shape[2:], float32)[None], np.zeros(shape)
    answer[..., 0, 0] = 0.1 * 2**18
    operands = rk.empty(shape), offset, rk.ones((1, 1, 1, 1)), None, None, rk.full(shape, 0.1)
    found = dnn.deform_conv2d_backward(*operands, needs=(True, False, False, False, False)).x
    np.testing.assert_allclose(found.numpy(), answer, rtol=5e-5)


@pytest.mark.host
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": (8, 4, 5)}, ShapeError, "x must have 4 axes"),
        ({"x": (2, 12, 4, 5)}, ShapeError, "weight expects 8 input channels .* x has 12"),
        ({"x": (2, 24, 4, 5)}, ShapeError, "groups=3 must divide the 8 output channels"),
        ({"weight": (8, 8, 2)}, ShapeError, "weight must have 4 axes"),
        ({"weight": (8, 8, 5, 2)}, ShapeError, "is larger than x"),
        ({"offset": (2, 8, 4, 5)}, ShapeError, r"offset must have shape \(2, offset_groups \* 8, 3, 4\)"),
        ({"offset": (2, 12, 3, 4)}, ShapeError, "offset must have shape"),
        ({"offset": (2, 24, 3, 4)}, ShapeError, "offset has 3 groups .* the 8 channels"),
        ({"mask": (2, 8, 3, 4)}, ShapeError, r"mask must have shape \(2, 4, 3, 4\)"),
        ({"bias": (5,)}, ShapeError, r"bias must have shape \(8,\)"),
        ({"grad": (2, 8, 3, 3)}, ShapeError, "grad must have the result's shape"),
        ({"offset": float16}, DTypeError, "offset is float16 but x is float32"),
        ({"grad": float16}, DTypeError, "grad is float16 but x is float32"),
        ({"out_dtype": "int32"}, DTypeError, "out_dtype must be one of"),
        ({"stride": 0}, OptionError, "stride must be"),
        ({"precision": "fast"}, OptionError, "precision must be"),
        ({"needs": [True]}, OptionError, "needs must be 5 bools"),
    ],
)
def test_bad_input_raises_before_any_launch(rng, runtime, change, error, message):
    arguments = dict(zip((*NAMES, "grad"), small(rng), strict=True))
    for name, new in change.items():
        if name in arguments:
            new = np.zeros(new, float32) if isinstance(new, tuple) else arguments[name].astype(new)
        arguments[name] = new
    launches = runtime.stats().launches
    with pytest.raises(error, match=f"^deform_conv2d_backward: .*{message}"):
        dnn.deform_conv2d_backward(**arguments)
    if not change.keys() & {"grad", "needs", "out_dtype"}:
        del arguments["grad"]
        with pytest.raises(error, match=f"^deform_conv2d: .*{message}"):
            dnn.deform_conv2d(**arguments)
    assert runtime.stats().launches == launches
