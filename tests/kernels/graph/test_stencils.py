"""Stencils are one launch, however they are written. Each runs on NumPy too, for the expected values."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from ruda import kernels, prim
from ruda.kernels import asarray, jit
from ruda.kernels.graph import Trace
from ruda.kernels.graph._cases import cases_of
from ruda.kernels.graph._nodes import Piecewise
from ruda.kernels.graph._passes import optimized
from tests.fuzz.hashes import assert_equivalent
from tests.support.jitted import launches

host = pytest.mark.host
OURS = SimpleNamespace(
    **{name: getattr(prim, name) for name in ("roll", "pad", "concatenate", "stack", "exp", "tanh", "where")},
    **{name: getattr(kernels, name) for name in ("zeros_like", "empty_like", "arange")},
)


def inner(u, axis=None, shift=0):
    return u[tuple(slice(1 + shift * (a == axis), n - 1 + shift * (a == axis)) for a, n in enumerate(u.shape))]


def sliced(xp, u):
    return sum(inner(u, axis, shift) for axis in range(u.ndim) for shift in (1, -1)) - 2 * u.ndim * inner(u)


def rolled(xp, u):
    return sum(xp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1)) - 2 * u.ndim * u


def periodic(xp, u):
    return u + 0.1 * rolled(xp, u)


def life(xp, u):
    shifts = itertools.product((-1, 0, 1), repeat=2)
    alive = u > 0.5
    count = sum(xp.roll(xp.roll(alive * 1, i, 0), j, -1) for i, j in shifts if i or j)
    return (count == 3) | (alive & (count == 2))


def gray_scott(xp, u, v):
    uvv = u * v * v
    return u + 0.16 * rolled(xp, u) - uvv + 0.06 * (1 - u), v + 0.08 * rolled(xp, v) + uvv - 0.12 * v


def gray_scott_in_slices(xp, u, v):
    new_u, new_v, uvv = u.copy(), v.copy(), inner(u) * inner(v) * inner(v)
    inner(new_u)[...] += 0.16 * sliced(xp, u) - uvv
    inner(new_v)[...] += 0.08 * sliced(xp, v) + uvv
    return new_u, new_v


def leapfrog(xp, u, v):
    v += 0.1 * rolled(xp, u)
    return u + 0.1 * v


def copied(xp, u):
    new = u.copy()
    inner(new)[...] = inner(u) + 0.1 * sliced(xp, u)
    return new


def zeroed(xp, u):
    new = xp.zeros_like(u)
    inner(new)[...] = sliced(xp, u)
    return new


def with_walls(xp, u):
    new = copied(xp, u)
    new[0] = 0
    new[..., -1] = new[..., -2]
    return new


def set_walls(new):
    for axis in range(new.ndim):
        side = new.swapaxes(0, axis)
        side[0], side[-1] = side[1], side[-2]


def insulated(xp, u):
    new = xp.empty_like(u)
    inner(new)[...] = sliced(xp, u)
    set_walls(new)
    return new


def walls_first(xp, u):
    new = xp.empty_like(u)
    for axis in range(u.ndim):
        new.swapaxes(0, axis)[0], new.swapaxes(0, axis)[-1] = 1, 2
    inner(new)[...] = sliced(xp, u)
    return new


def into_interior(xp, u, out):
    inner(out)[...] = sliced(xp, u)


def into_argument(xp, u, out):
    into_interior(xp, u, out)
    out[0] = 0


def padded(mode, width=1):
    return lambda xp, u: sliced(xp, xp.pad(u, width, mode))


def gradient(xp, u, axis):
    u = u.swapaxes(0, axis)
    return xp.concatenate([u[1:2] - u[:1], (u[2:] - u[:-2]) / 2, u[-1:] - u[-2:-1]]).swapaxes(0, axis)


def slope(xp, u):
    return sum(gradient(xp, u, axis) ** 2 for axis in range(u.ndim))


def flux(xp, u):
    faces = (u[1:] - u[:-1]) * (u[1:] + u[:-1])
    return faces[1:] - faces[:-1]


def joined(xp, u, v):
    return xp.concatenate([u * v, xp.tanh(v), u], -1) + 1


def stacked(xp, u, v):
    return xp.stack([u + v, u - v, -u], -1)


def ramp(xp, u):
    return xp.roll(u + xp.arange(u.size).reshape(u.shape) % 4, 3, -1)


def in_place(xp, u):
    inner(u)[...] += 0.1 * sliced(xp, u)


def periodic_in_place(xp, u):
    u += 0.1 * rolled(xp, u)


def of_expression(step):
    return lambda xp, u: step(xp, 0.5 * u * u)


def repeated(step, times=10):
    def steps(xp, u):
        for _ in range(times):
            u = step(xp, u)
        return u

    return steps


PADS = {mode: padded(mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")}
PLAIN = {step.__name__: step for step in (periodic, sliced, copied, zeroed, with_walls, insulated)} | PADS
STEPS = PLAIN | {f"{name} of an expression": of_expression(step) for name, step in PLAIN.items()}
STEPS |= {
    step.__name__: step
    for step in (
        *(life, gray_scott, gray_scott_in_slices, leapfrog, walls_first, into_interior, into_argument),
        *(slope, flux, joined, stacked, ramp),
    )
}


def operands(step):
    return step.__code__.co_argcount - 1


def traced(step, shape, dtype="float32"):
    """The graph, before and after the passes. Its arguments are never read, so they may be large."""
    trace = Trace()
    arguments = [trace.argument(kernels.empty(shape, dtype)) for _ in range(operands(step))]
    results = trace.run(lambda: step(OURS, *arguments))
    graph = trace.finish(results if isinstance(results, tuple) else [results] * (results is not None))
    return graph, optimized(graph)


def check(step, shape, dtype, rng, count=1):
    hosts = [rng.uniform(size=shape).astype(dtype) for _ in range(operands(step))]
    tensors, function = [*map(asarray, hosts)], jit(lambda *arrays: step(OURS, *arrays))
    got, expected = function(*tensors), step(np, *hosts)
    got, expected = (x if isinstance(x, tuple) else (x,) * (x is not None) for x in (got, expected))
    for x, wanted in zip((*got, *tensors), (*expected, *hosts), strict=True):
        np.testing.assert_allclose(x.numpy(), wanted, rtol=0, atol=64 * np.finfo(dtype).eps)
    assert launches(function, *tensors) == count


@host
@pytest.mark.parametrize("name", STEPS)
def test_each_way_to_write_a_stencil_is_one_node(name):
    for shape in (2**20,), (1024, 1024), (16, 16, 16), (96, 96, 96):
        assert len(traced(STEPS[name], shape)[1].nodes) == 1, shape
    graph, fused = traced(STEPS[name], (5, 6), "float64")
    assert len(fused.nodes) == 1
    assert_equivalent(graph, fused)


@host
@pytest.mark.parametrize("step", [in_place, periodic_in_place])
def test_an_update_in_place_is_two_nodes(step):
    for shape in (40,), (5, 6), (4, 5, 6):
        graph, fused = traced(step, shape)
        assert len(fused.nodes) == 2
        assert_equivalent(graph, fused)


@host
def test_a_costly_input_is_computed_once():
    _, fused = traced(lambda xp, u: periodic(xp, xp.exp(xp.tanh(u))), (1024, 1024))
    assert [node.names[0] for node in fused.nodes] == ["tanh", "roll"]


def by_rows(xp, u):
    out = kernels.empty(u.shape)
    for row in range(len(u)):
        out[row] = xp.exp(u[row])
    return out


@host
def test_one_formula_at_several_alignments_is_compiled_once():
    (node,) = traced(by_rows, (12, 65))[1].nodes
    assert len(cases_of(node).cases) == 1


@host
@pytest.mark.parametrize("step", [periodic, copied, PADS["edge"]])
def test_ten_steps_are_at_most_ten_small_nodes(step):
    for shape in (12, 12), (512, 512):
        _, fused = traced(repeated(step), shape)
        assert len(fused.nodes) <= 10
        assert max(len(node.pieces) for node in fused.nodes if isinstance(node, Piecewise)) <= 25
    assert_equivalent(*traced(repeated(step), (7, 8)))


@pytest.mark.parametrize(
    ("step", "dtype", "shapes"),
    [
        (periodic, "float32", [(5, 37), (9, 7), (3, 3), (2, 80)]),
        (STEPS["constant of an expression"], "float64", [(3, 4, 21), (5, 3, 3)]),
        (gray_scott_in_slices, "float32", [(6, 23)]),
        (leapfrog, "float32", [(41,), (150,)]),
        (insulated, "float16", [(6, 20)]),
        (padded("reflect", 3), "complex64", [(5, 19)]),
        (joined, "float32", [(3, 16), (3, 5)]),
        (into_argument, "float32", [(5, 19)]),
        (ramp, "float32", [(3, 19)]),
    ],
)
def test_a_stencil_is_one_launch(step, dtype, shapes, rng):
    for shape in shapes:
        check(step, shape, dtype, rng)


@host
def test_a_periodic_update_in_place_reads_the_old_values(rng):
    check(periodic_in_place, (5, 37), "float32", rng, count=2)


@host
def test_other_sizes_and_shifts_compile_nothing(runtime, rng):
    check(periodic, (5, 37), "float32", rng)
    kernels_before = len(runtime._handles)
    # The largest is written past the caches.
    for shape in (64, 64), (33, 300), (1800, 1801):
        check(periodic, shape, "float32", rng)
    check(lambda xp, u: u + 0.1 * (sum(xp.roll(u, n, a) for a in (0, 1) for n in (2, -5)) - 4 * u), (20, 30), "f4", rng)
    assert len(runtime._handles) == kernels_before
