"""A recording joins the plans that a function runs into one."""

import numpy as np
import pytest

from ruda.kernels import asarray, empty_like, get_runtime
from ruda.kernels.plan import Executor, Recording
from ruda.kernels.storage import storage_of, tensor_over


def recorded(function, x, *variables):
    recording = Recording(get_runtime(), [x], variables)
    return recording.finish([recording.run(lambda: function(x, *variables))])


def test_the_plan_runs_on_other_memory_at_another_offset_with_other_numbers():
    def function(x, factor):
        out = empty_like(x)
        out[:20], out[20:] = x[20:] * factor, x[:20] + 3.0
        return out[1:]

    executor = Executor(recorded(function, asarray(np.zeros(100, np.float32))[19:59], 0.5))
    values = np.arange(100, dtype=np.float32)
    storages = executor.run([storage_of(asarray(values))], [48], executor.convert([2.0]))
    (result,) = executor.results
    expected = np.concatenate([values[71:91] * 2, values[51:71] + 3])[1:]
    np.testing.assert_array_equal(tensor_over(get_runtime(), storages[result.slot], result.view).numpy(), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, factor: x * factor + x[0].item(),
        lambda x, factor: x * factor + np.ones(3, np.float32),
        lambda x, factor: x * -factor,
        lambda x, factor: Recording.abandon() or x * factor,
    ],
    ids=["a read", "an upload", "a number made from a variable", "abandoned"],
)
def test_there_is_no_plan_for_what_a_plan_cannot_repeat(function):
    assert recorded(function, asarray([1.0, 2.0, 3.0]), 0.5) is None
    assert Recording.current() is None


def test_there_is_no_plan_for_a_tensor_that_is_not_an_input():
    other = asarray([1.0])
    assert recorded(lambda x: x + other, asarray([2.0])) is None
