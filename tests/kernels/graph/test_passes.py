"""What each pass saves, by what `explain` shows, and that the values stay."""

import numpy as np
import pytest
import torch

from ruda import dnn, prim
from ruda.kernels import arange, asarray, jit
from tests.support.arrays import assert_close, assert_same, exact, normal
from tests.support.jitted import fused, launches


@pytest.fixture
def x(rng):
    return normal(rng, 6, 8)


def test_dead_work_is_dropped(x):
    function = jit(lambda x: (prim.sort(x), x * 2.0 + 1.0)[1])
    assert fused(function, x) == [["multiply", "add"]]
    assert_close(function(x), x * 2.0 + 1)


def test_common_work_is_done_once_unless_its_operand_was_written(x):
    @jit
    def function(x, writes):
        first = prim.cumsum(x, 1)
        if writes:
            x += 1.0
        return first + prim.cumsum(x, 1)

    for writes in (False, True):
        assert sum("cumsum" in names for names in fused(function, asarray(x), writes)) == 1 + writes
        assert_close(function(asarray(x), writes), x.cumsum(1, float) + (x + writes).cumsum(1, float))


def test_maps_are_fused_through_views_and_positions(x):
    function = jit(lambda x: prim.tanh((x * 2.0)[::-1].reshape(6, 2, 4).permute(1, 0, 2)) + arange(4))
    assert launches(function, x) == 1
    assert_close(function(x), np.tanh((x * 2.0)[::-1].reshape(6, 2, 4).transpose(1, 0, 2)) + np.arange(4))


def test_fusing_keeps_the_rounding_of_a_cast(x):
    function = jit(lambda x: x.astype("float16").astype("float32") - x)
    assert launches(function, x) == 1
    assert_same(function(x), x.astype("float16").astype("float32") - x)


def test_several_updates_are_one_launch(x):
    @jit
    def step(weight, momentum, grad, rate):
        momentum *= 0.5
        momentum += grad
        weight -= rate * momentum

    weight, momentum = asarray(x), asarray(x)
    assert launches(step, weight, momentum, asarray(x), 0.25) == 1
    assert_close(momentum, x * 1.75)
    assert_close(weight, x * (1 - 0.25 * 1.5 - 0.25 * 1.75))


def test_a_stencil_that_is_assigned_to_its_input_reads_the_old_values(x):
    def step(u):
        u[1:-1] = u[2:] + u[:-2]

    tensor = asarray(x)
    jit(step)(tensor)
    step(x)
    assert_same(tensor, x)


def test_a_copy_that_is_only_read_is_not_made(x):
    function = jit(lambda x: prim.cumsum(x.copy(), 1).copy())
    assert {name for names in fused(function, x) for name in names} == {"cumsum"}
    assert_close(function(x), x.cumsum(1, float))


def test_a_copy_that_is_updated_and_assigned_back_is_not_made(x):
    @jit
    def update(cache, row):
        new = cache.copy()
        new[2] = row
        cache[...] = new

    cache = asarray(x)
    assert launches(update, cache, asarray(x[0])) == 1
    assert_same(cache, x[[0, 1, 0, 3, 4, 5]])


def test_a_map_is_fused_into_the_reduction_that_reads_it(x):
    function = jit(lambda x: prim.sum(x * x, 1))
    assert fused(function, x) == [["multiply", "sum"]]
    assert_close(function(x), np.square(x, dtype=float).sum(1))


def test_what_follows_from_captured_tensors_is_computed_when_they_are_written(x):
    table = asarray(x)
    function = jit(lambda x: x + prim.cumsum(table, 1))
    for sign in (1, -1):
        assert launches(function, x) == 1
        assert_close(function(x), x + sign * x.cumsum(1, float))
        table *= -1.0


@pytest.mark.large
def test_convolutions_take_in_padding_norm_activation_and_residual_and_keep_the_callers_layout(rng):
    x, weight, mean, variance = normal(rng, 2, 16, 6, 6), normal(rng, 16, 16, 3, 3), normal(rng, 16), np.ones(16, "f4")
    captured = [asarray(each) for each in (weight, mean, variance)]

    @jit
    def block(x):
        y = dnn.conv2d(prim.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), captured[0])
        y = prim.relu(dnn.batch_norm(y, running_mean=captured[1], running_var=captured[2]))
        return dnn.conv2d(y, captured[0], padding=1) + y

    layers = torch.nn.functional
    y = layers.batch_norm(layers.conv2d(exact(x), exact(weight), padding=1), exact(mean), exact(variance)).relu()
    assert_close(got := block(x), layers.conv2d(y, exact(weight), padding=1) + y)
    assert got.strides == (576, 36, 6, 1)
    assert ["conv2d", "batch_norm", "relu"] in (launched := fused(block, x))
    assert all("conv2d" in names or "layout change" in names for names in launched)
    assert sum("layout change" in names for names in launched) == 2


def test_a_norm_that_trains_takes_in_the_residual_and_the_activation(rng):
    x, running = normal(rng, 2, 5, 3, 16), [np.zeros(16, "f4"), np.ones(16, "f4")]
    mean, variance = map(asarray, running)

    @jit
    def block(x, momentum):
        x = x.permute(0, 3, 1, 2)
        return prim.relu(
            dnn.batch_norm(x, running_mean=mean, running_var=variance, training=True, momentum=momentum) + x
        )

    expected = [exact(each) for each in running]
    for momentum in (0.1, 0.3):
        x += 1
        image = exact(x).permute(0, 3, 1, 2)
        y = torch.nn.functional.batch_norm(image, *expected, training=True, momentum=momentum)
        assert_close(block(x, momentum), (y + image).relu())
        assert_close(mean, expected[0])
        assert_close(variance, expected[1])
    assert ["batch_norm", "add", "relu"] in fused(block, x, 0.1)


def test_an_operator_with_a_prologue_keeps_all_its_results(x):
    function = jit(lambda x: dnn.layer_norm_with_stats(x + x * x))
    assert fused(function, x) == [["multiply", "add", "layer_norm_with_stats"]]
    wanted = torch.native_layer_norm(exact(x) + exact(x) ** 2, (8,), None, None, 1e-5)
    for got, expected in zip(function(x), wanted, strict=True):
        assert_close(got, expected.reshape(got.shape))


@pytest.mark.parametrize("cuts", [(np.s_[:, :4], np.s_[:, 4:]), (np.s_[::2], np.s_[1::2])])
def test_interleaved_halves_are_updated_from_each_other_in_one_launch(x, cuts):
    def step(u):
        position, velocity = (u[cut] for cut in cuts)
        position += 0.5 * velocity
        velocity -= position

    tensor = asarray(x)
    assert launches(jit(step), tensor) == 1
    step(x)
    step(x)
    assert_close(tensor, x)


@pytest.mark.large
@pytest.mark.parametrize(("count", "centres"), [(7, 3), (2000, 20)])
def test_a_map_of_broadcasts_is_fused_into_its_reduction(rng, count, centres):
    x, c = normal(rng, count, 5), normal(rng, centres, 5)
    function = jit(lambda x, c: prim.sum(prim.square(x[:, None] - c), -1))
    assert all(names == ["subtract", "square", "sum"] for names in fused(function, x, c))
    assert_close(function(x, c), ((x[:, None] - c.astype(float)) ** 2).sum(-1))


def test_rows_are_not_given_a_map_of_broadcasts(x):
    function = jit(lambda x: dnn.softmax(x[:, :1] * x[0], -1))
    assert_close(function(x), torch.softmax(exact(x[:, :1] * x[0]), -1))
