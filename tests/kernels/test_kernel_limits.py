"""A driver may give a kernel that it has built a lower limit than the device's."""

import dataclasses

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn, fft, prim
from ruda.core import KernelError, complex64, float32, float64, int32
from ruda.kernels._runtime.compiler import KernelLimits
from ruda.kernels.dsl import barrier, kernel, local_array, local_id
from ruda.kernels.tune import LocalTuner, Tunable
from tests.support.arrays import assert_close, assert_same, normal
from tests.support.runtimes import H100, Planner, twin
from tests.support.tuning import among, scale


@pytest.fixture
def strict(runtime):
    """It says that no kernel runs in groups of over 32, and launches none that does."""
    other = twin(runtime, "gpu")
    other._sure_group_items, enqueue = 1, other._enqueue

    def checked(program, *arguments):
        assert program.function.group[0] <= 32
        enqueue(program, *arguments)

    other._kernel_limits = lambda handle: KernelLimits(32, 0)
    other._enqueue = other._enqueue_soon = checked
    with rk.use(other):
        yield other


@kernel
def mirror(out, length):
    shared = local_array(int32, length)
    shared[local_id()] = local_id()
    barrier()
    out[local_id()] = shared[3 - local_id()]


def test_the_driver_is_asked(runtime):
    other, answers = twin(runtime), []
    other._kernel_limits = lambda handle: answers.append(type(other)._kernel_limits(other, handle))
    mirror.launch(rk.empty(4, int32, runtime=other), 1024, grid=1, group=4)
    ((items, local_bytes),) = answers
    assert items >= 4
    assert local_bytes <= runtime.limits.local_bytes


@pytest.mark.parametrize("wrap", [lambda function: function, rk.jit], ids=["eager", "jit"])
def test_an_operator_is_planned_again_with_smaller_groups(strict, wrap, rng):
    limits, layer = strict.limits, wrap(lambda a, b: prim.sum(dnn.matmul(a, b), 1))
    for _ in range(2):
        a, b = normal(rng, 40, 24), normal(rng, 24, 50)
        assert_close(layer(rk.asarray(a), rk.asarray(b)), (a.astype(float64) @ b).sum(1))
    assert strict.limits is limits


@pytest.mark.large
def test_an_operator_is_planned_again_with_less_local_memory(runtime, rng):
    other, taken = twin(runtime, "gpu", local_bytes=33_500), []
    build = other._build

    def noting(printer, *arguments):
        taken.append(sum(printer.local_sizes()))
        return build(printer, *arguments)

    other._sure_group_items, other._build = 1, noting
    other._kernel_limits = lambda handle: KernelLimits(1024, taken[-1] + 1000)
    x = normal(rng, 3, 4096)
    assert_same(prim.argsort(rk.asarray(x, runtime=other)), np.argsort(x, kind="stable"))
    assert taken[0] > 32_500 >= max(taken[1:])


@pytest.mark.parametrize("sure_group_items", [1, 1024], ids=["awaited", "in the background"])
def test_a_users_launch_is_refused_and_the_tuner_passes_over_it(strict, sure_group_items, tmp_path, monkeypatch):
    def in_groups_of(group):
        def run(x):
            scale.launch(x, out := rk.empty_like(x), 2.0, x.size, grid=1, group=group)
            return out

        return Tunable(str(group), run)

    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    strict._sure_group_items, x = sure_group_items, rk.asarray([1.0, 2.0])
    assert LocalTuner("groups").select(strict, among(in_groups_of(64), in_groups_of(32)), x, tune=True).name == "32"
    with pytest.raises(KernelError, match=r"scale: as it was built, .* in groups of 32, not 64"):
        in_groups_of(64).run(x)


@pytest.mark.host
@pytest.mark.parametrize("local_bytes", [2**15, 3 * 2**14, 2**16])
def test_no_kernel_takes_the_last_byte_of_local_memory(local_bytes):
    planner = Planner("gpu", 0, dataclasses.replace(H100, local_bytes=local_bytes))
    with rk.use(planner):
        for length in (2048, 4096, 8192):
            prim.argsort(rk.empty((64, length), float32))
            fft.fft(rk.empty((64, length), complex64))
        rk.empty((512, 512), complex64).permute(1, 0).copy()
        dnn.matmul(rk.empty((2048, 2048)), rk.empty((2048, 2048)))
        dnn.attention(*[rk.empty((8, 512, 128))] * 3)
    taken = [sum(planner._printer(function).local_sizes()) for function in list(planner.functions)]
    assert local_bytes / 4 <= max(taken) < local_bytes
