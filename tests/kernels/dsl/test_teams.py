"""What neighbouring items do together, through a warp, a sub-group or local memory."""

import operator

import numpy as np
import pytest

from ruda.core import KernelError
from ruda.kernels import asarray, empty, use
from ruda.kernels._render import OpenCLPrinter, sub_groups
from ruda.kernels._runtime.opencl import devices
from ruda.kernels.dsl import Value, constant, global_id, group_reduce, group_size, kernel, local_id, unrolled
from ruda.kernels.dsl.intrinsics import by_shuffles, shuffle_xor
from ruda.kernels.dsl.teams import team_scan
from tests.support.arrays import assert_same
from tests.support.runtimes import twin


def compose(f, g):
    """Of maps `v -> a * v + b`, as pairs. It does not commute."""
    return f[0] * g[0], f[1] * g[0] + g[1]


@kernel
def scan_teams(a, b, out, rounds: Value, teams):
    """For each team: `b` of the maps before an item's, and of all. Last come a sum, and the width of shuffles."""
    own, identity, at = (a[global_id()], b[global_id()]), (constant(1, a.dtype), constant(0, b.dtype)), global_id()
    results = out + at * (2 * len(teams) + 2)
    for _ in range(rounds):
        for i in unrolled(len(teams)):
            ((before, total),) = team_scan([own], compose, identity, teams[i])
            results[2 * i], results[2 * i + 1] = before[1], total[1]
        results[2 * len(teams)] = group_reduce(own[1], operator.add)
    (results[2 * len(teams) + 1],) = by_shuffles(
        group_size(), [own[1]], lambda width: [constant(width, b.dtype)], lambda: [identity[1]]
    )


def check_teams(rng, group):
    """It gives the width of the shuffles that were used, or 0."""
    teams = (2, min(16, group), group)
    a, b = rng.integers(0, 2**32, 2 * group, np.uint32) | 1, rng.integers(0, 2**32, 2 * group, np.uint32)
    out, expected = empty((2 * group, 8), np.uint32), []
    scan_teams.launch(asarray(a), asarray(b), out, 2, teams, grid=2, group=group)
    for team in teams:
        maps = [(np.ones(a.size // team, a.dtype), np.zeros(a.size // team, b.dtype))]
        for i in range(team):
            maps.append(compose(maps[-1], (a[i::team], b[i::team])))
        expected += [np.stack([each[1] for each in maps[:-1]], 1).ravel(), maps[-1][1].repeat(team)]
    assert_same(out[:, :-1], np.stack([*expected, b.reshape(2, group).sum(1, b.dtype).repeat(group)], 1))
    (width,) = set(out.numpy()[:, -1].tolist())
    return width


@pytest.mark.gpu_schedule
def test_teams_scan_in_order(rng):
    check_teams(rng, 128)


@pytest.mark.sub_groups
@pytest.mark.parametrize(
    ("extension", "expected", "size", "width"),
    [("intel", 8, 4, 0), ("intel", 32, 16, 0), ("intel", 32, 32, 32), ("khr", 8, 8, 8)],
)
def test_a_kernel_shuffles_only_if_its_own_sub_groups_are_large_enough(
    runtime, rng, monkeypatch, extension, expected, size, width
):
    signature = OpenCLPrinter.signature
    required = f"__attribute__((intel_reqd_sub_group_size({size})))"
    monkeypatch.setattr(OpenCLPrinter, "signature", lambda self: f"{required} {signature(self)}")
    if extension == "khr":
        monkeypatch.setattr(sub_groups, "PRELUDE", f"#undef cl_intel_subgroups\n{sub_groups.PRELUDE}")
        monkeypatch.setattr(devices, "shuffle_standard", lambda _: "3.0")
    with use(twin(runtime, sub_group_items=expected)):
        assert check_teams(rng, 128) == width


@pytest.mark.sub_groups
def test_items_need_not_fill_sub_groups_in_the_order_of_their_local_ids(runtime, rng, monkeypatch):
    scrambled = "#define get_local_id(axis) (get_local_id(axis) * 37 % 128)\n"
    monkeypatch.setattr(sub_groups, "PRELUDE", scrambled + sub_groups.PRELUDE)
    with use(twin(runtime)):
        assert check_teams(rng, 128) == runtime.limits.sub_group_items == 8


@pytest.mark.sub_groups
def test_shuffles_carry_every_bit_of_every_size(rng):
    @kernel
    def swap(arrays):
        values = [array[local_id()] for array in arrays]
        swapped = by_shuffles(8, values, lambda _: [shuffle_xor(value, 5) for value in values], lambda: values)
        for array, value in zip(arrays, swapped, strict=True):
            array[local_id()] = value

    arrays = [np.frombuffer(rng.bytes(32 * int(code[1])), code) for code in ("i1", "u2", "f4", "i8", "f8")]
    arrays.append(rng.random(32) < 0.5)
    tensors = tuple(map(asarray, arrays))
    swap.launch(tensors, grid=1, group=32)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tensor.numpy().tobytes() == array[np.arange(32) ^ 5].tobytes()


@pytest.mark.opencl
def test_a_shuffle_without_an_alternative_is_refused():
    @kernel
    def bare(x):
        x[local_id()] = shuffle_xor(x[local_id()], 1)

    with pytest.raises(KernelError, match="outside by_shuffles, only CUDA has shuffle_xor"):
        bare.launch(empty(32), grid=1, group=32)
