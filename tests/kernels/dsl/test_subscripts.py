"""Several indices, shapes, and the checks of bounds."""

import inspect
import re

import numpy as np
import pytest

import ruda.array as xp
import ruda.kernels as rk
from ruda.core import OptionError, ShapeError
from ruda.core.metadata import dense
from ruda.kernels import asarray
from ruda.kernels.dsl import Value, atomic_add, barrier, device, global_id, kernel, local_array, local_id, where
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Ref
from tests.support.arrays import assert_same

VIEWS = {
    "whole": lambda x, _: x,
    "sliced": lambda x, _: x[1::2, 2:5],
    "transposed": lambda x, _: x.T,
    "flipped": lambda x, _: x[::-1, ::-2],
    "broadcast": lambda x, library: library.broadcast_to(x[2], (3, 7)),
    "empty": lambda x, _: x[:0],
}


@device
def above(u, i, j):
    return u[i - 1, j] + len(u)


@kernel
def stencil(u, out):
    i, j = global_id(1), global_id(0)
    if i < u.shape[0] and j < u.shape[1]:
        out[i, j] = above(u, i, j) + u[i, -1]
        out[i, j] += u.size * u.ndim


def run_stencil(u, out):
    stencil.launch(u, out, grid=(2, 4), group=(4, 2))
    return out


def stencil_of(u):
    return np.roll(u, 1, 0) + len(u) + u[:, -1:] + 2 * u.size


def test_every_view_is_read_and_written_by_one_kernel(rng, runtime):
    host, programs = rng.integers(0, 99, (6, 7)).astype(np.float32), set()
    for view in VIEWS.values():
        u = view(host, np)
        whole, expected = rk.zeros((16, 8)), np.zeros((16, 8), np.float32)
        rows, columns = slice(2 * u.shape[1], 0, -2), slice(len(u))
        given = view(xp.asarray(host), xp), whole[rows, columns].T
        run_stencil(*given)
        expected[rows, columns] = stencil_of(u).T
        assert_same(whole, expected)
        programs.add(stencil.source(*given, target="cuda", group=(4, 2)))
    assert len(programs) == 1


@pytest.mark.host
def test_views_work_under_jit_and_in_an_operator(rng):
    @rk.operator
    def in_plan(plan: Builder, u: Ref) -> Ref:
        out = plan.empty_like(u)
        plan.launch(stencil, (2, 4), (4, 2), u.size, u=pointer(u), out=pointer(out))
        return out

    jitted = rk.jit(lambda u: run_stencil(u, rk.empty(u.shape)))
    for function in (jitted, jitted, in_plan, rk.jit(lambda u: in_plan(u))):
        host = rng.integers(0, 99, (6, 7)).astype(np.float32)
        assert_same(function(asarray(host)[::-1].T), stencil_of(host[::-1].T))


@kernel
def differences(x, out):
    for i in range(len(x)):
        out[i] = x[i] - x[i - 1]


def test_one_index_follows_the_stride_in_a_kernel_that_uses_shapes():
    host, out = np.arange(12, dtype=np.float32) ** 2, rk.zeros((4, 2))
    differences.launch(asarray(host)[::-3], out[:, 1], grid=1, group=1)
    assert_same(out[:, 1], host[::-3] - np.roll(host[::-3], 1))
    with pytest.raises(ShapeError, match=r"x is not contiguous.*test_subscripts.py:\d+ gives it a flat index"):
        differences.launch(out.T, rk.zeros(2), grid=1, group=1)


@pytest.mark.host
def test_an_operator_must_say_who_applies_the_stride_of_one_index():
    @rk.operator
    def in_plan(plan: Builder, x: Ref) -> Ref:
        out = plan.empty_like(x)
        plan.launch(differences, 1, 1, x.size, x=pointer(x), out=pointer(out))
        return out

    with pytest.raises(ShapeError, match=r"as in x\[i,\]"):
        in_plan(rk.zeros(4)[::2])


@kernel
def corner(x, out):
    out[0], out[1] = x.size, x[-1, x.shape[1] - 1]


@pytest.mark.host
def test_sizes_and_offsets_pass_32_bits():
    out = rk.empty(2, np.int64)
    corner.launch(asarray(np.uint8([3, 7]))[:, None].expand(2, 2**32), out, grid=1, group=1)
    assert_same(out, [2**33, 7])


@pytest.mark.slow
def test_an_element_past_32_bits_is_reached():
    x, out = rk.empty((3, 2**30), np.uint8), rk.empty(2, np.int64)
    x[2, -1] = 7
    corner.launch(x, out, grid=1, group=1)
    assert_same(out, [3 * 2**30, 7])


@pytest.mark.host
def test_read_only_memory_is_not_written():
    with pytest.raises(OptionError, match="read-only"):
        run_stencil(rk.ones((2, 2)), rk.ones((2, 2)).imag)


def faulty(x, y, case: Value, k: Value):
    tile = local_array(np.float32, (2, 3))
    row = x + 4
    for _ in range(2):
        row = row + 1
    if case == 0:
        y[0] = x[0, k]  # axis 1 of x
    elif case == 1:
        x[k, 0] = 1  # axis 0 of x
    elif case == 2:
        y[0] = row[k]  # {flat}
    elif case == 3:
        x.store(k, y.load(0, 4))  # vector
    elif case == 4:
        atomic_add(x, (1, k), 1)  # atomic
    elif case == 5:
        tile[1, k] = 1  # local
    elif case == 6:
        where(k > 0, y, x)[k] = 1  # chosen
    elif case == 7:
        while y[k] == 0:  # endless
            k += 1


def faulty_before_a_barrier(x, y, case: Value, k: Value):
    if local_id() == 0:
        device(faulty)(x, y, case, k)
    barrier()


KERNELS = {1: kernel(faulty), 2: kernel(faulty_before_a_barrier)}
FAULTS = [
    (0, 4, "axis 1 of x", "index 4 is out of bounds for axis 1 of x, which has size 4"),
    (0, -5, "axis 1 of x", "index -5 is out of bounds for axis 1 of x, which has size 4"),
    (1, 2**29, "axis 0 of x", "index 536870912 is out of bounds for axis 0 of x, which has size 3"),
    (2, 6, "{flat}", "index 12 is out of bounds for x, which has size 12"),
    (2, -7, "{flat}", "index -1 is out of bounds for x, which has size 12"),
    (3, 9, "vector", "index 12 is out of bounds for x, which has size 12"),
    (4, 4, "atomic", "index 4 is out of bounds for axis 1 of x, which has size 4"),
    (5, 3, "local", "index 3 is out of bounds for axis 1 of tile, which has size 3"),
    (6, 5, "chosen", "index 5 is out of bounds for x or y, which has size 5"),
    (7, 0, "endless", "index 5 is out of bounds for axis 0 of y, which has size 5"),
]


@pytest.mark.parametrize("group", KERNELS)
def test_an_access_out_of_bounds_is_an_error_at_its_line(group, runtime):
    lines, first = inspect.getsourcelines(faulty)
    for case, k, mark, message in FAULTS:
        whole = rk.zeros(32)
        KERNELS[group].launch(whole[4:16].reshape(3, 4), whole[20:25], case, k, grid=1, group=group)
        ((number, line),) = ((first + i, line) for i, line in enumerate(lines) if line.endswith(f"# {mark}\n"))
        expected = f"{message}, at {__file__}:{number}, in faulty\n    {line.strip()}"
        with pytest.raises(IndexError, match=rf"^faulty\w*: {re.escape(expected)}$"):
            whole.numpy()
        runtime.clear_errors()
        assert not whole.numpy().any()
    x, y = rk.arange(12.0).reshape(3, 4), rk.zeros(5)
    for case, k in ((2, 5), (3, 8), (4, -4)):
        KERNELS[group].launch(x, y, case, k, grid=1, group=group)
    assert_same(x, np.float32([[0, 1, 2, 3], [5, 5, 6, 7], [11, 0, 0, 0]]))


def shift(x, out):
    out[global_id()] = x[global_id() + 1]


@pytest.mark.host
@pytest.mark.parametrize(
    ("setting", "asked", "flat", "shaped"),
    [("", None, 0, 1), ("", True, 1, 1), ("", False, 0, 0), ("1", False, 1, 1), ("0", None, 0, 0), ("0", True, 1, 1)],
)
def test_which_kernels_are_checked(monkeypatch, setting, asked, flat, shaped):
    monkeypatch.setenv("RUDA_CHECK_BOUNDS", setting)
    for function, expected in ((shift, flat), (differences._function, shaped)):
        source = kernel(checked=asked)(function).source(rk.empty(4), rk.empty(4), target="opencl", group=1)
        assert ("fault" in source) == expected


@pytest.mark.host
@pytest.mark.parametrize("in_operator", [False, True])
def test_a_check_is_replayed_by_jit_and_spoils_what_follows(in_operator):
    checked = kernel(checked=True)(shift)

    def launched(x):
        checked.launch(x, out := rk.empty(4), grid=4, group=1)
        return out

    @rk.operator
    def planned(plan: Builder, x: Ref) -> Ref:
        out = plan.empty(dense((4,), x.dtype))
        plan.launch(checked, 4, 1, 4, x=pointer(x), out=pointer(out))
        return out

    shifted = rk.jit(lambda x: (planned if in_operator else launched)(x) + 1)
    assert_same(shifted(rk.arange(5.0)), np.float32([2, 3, 4, 5]))
    for _ in range(2):
        result = shifted(rk.arange(4.0))
        for _ in range(2):
            with pytest.raises(IndexError, match="shift: index 4 is out of bounds for x, which has size 4"):
                result.numpy()
