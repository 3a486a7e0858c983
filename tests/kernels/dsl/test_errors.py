"""Each faulty kernel marks the line that its error must name, and says there what the error must say."""

import inspect
import math

import numpy as np
import pytest

from ruda.core import KernelError
from ruda.kernels import dsl, empty
from ruda.kernels.dsl import RegisterTile, barrier, device, kernel, local_array, local_id, unrolled

pytestmark = pytest.mark.host


def a_value_as_a_python_bool(x):
    x[0] = max(x[1], x[2])  # ! no truth value at compile time


def a_branch_in_an_unmarked_function(x):
    positive = lambda v: bool(v > 0)  # noqa: E731  # ! a function marked @device
    x[0] = positive(x[1])


def a_value_as_a_python_number(x):
    x[0] = math.exp(x[1])  # ! where Python needs a compile-time number


def a_name_set_in_one_branch(x):
    if x[0] > 0:
        y = x[1]
    x[2] = y + 1  # ! `y` is set only inside a run-time branch or loop


def a_name_set_in_a_loop(x):
    for i in range(4):
        last = x[i]
    x[0] = last  # ! `last` is set only inside


def a_list_changed_in_a_loop(x):
    seen = []
    for i in range(4):  # ! the Python object `seen` is changed inside this run-time block
        seen.append(x[i])


def a_dict_changed_in_a_branch(x):
    state = {"count": 0}
    if x[0] > 0:  # ! the Python object `state` is changed
        state["count"] += 1


def a_value_smuggled_out_of_its_block(x):
    for i in range(4):
        inner = x[i]
        math.smuggled = inner
    x[0] = vars(math).pop("smuggled")  # ! `inner` is used outside the block that computed it


def a_string_carried_by_a_loop(x):
    mode = "a"
    for _ in range(4):  # ! `mode` changes from 'a' to 'ab' in a run-time loop
        mode = mode + "b"


def a_run_time_break_of_an_unrolled_loop(x):
    for i in unrolled(4):
        if x[i] > 0:
            break  # ! an unrolled loop cannot break on a run-time condition


def an_unrolled_loop_of_run_time_length(x):
    for i in unrolled(local_id()):  # ! use range() for a run-time loop
        x[i] = 0


def a_return_before_a_barrier(x):
    if local_id() > 2:
        return
    barrier()  # ! only some items of the work-group may reach this barrier


def a_barrier_under_a_varying_condition(x):
    if x[local_id()] > 0:
        x[0] = dsl.group_reduce(x[1], dsl.maximum)  # ! only some items


def a_barrier_in_a_loop_that_items_leave(x):
    for i in range(4):
        barrier()  # ! only some items
        if i == local_id():
            break


def a_vector_condition(x):
    if x.load(0, 4) > 0:  # ! a condition must be a scalar, not bool x 4
        x[0] = 1


def mixed_lane_counts(x):
    x.store(0, x.load(0, 4) + x.load(0, 2))  # ! vectors of 2 and 4 lanes cannot be mixed


def three_lanes(x):
    x.load(0, 3)  # ! a lane count is one of (1, 2, 4, 8, 16), not 3


def a_float_index(x):
    x[x[0]] = 1  # ! an index must be a scalar integer, not float32


def bits_of_a_float(x):
    x[0] = x[1] & 1  # ! & needs integers or bools, not float32


def a_constant_that_does_not_fit(x):
    x[0] = local_id() + 2**40  # ! 1099511627776 does not fit int32


def a_tile_indexed_at_run_time(x):
    tile = RegisterTile(2, 2)
    for i in range(2):
        tile[i, 0] = x[i]  # ! takes two Python ints


def local_memory_of_run_time_size(x):
    local_array(np.float32, local_id())  # ! a positive Python int


def a_returned_value(x):
    return x[0]  # ! a kernel cannot return a value


def a_misspelt_name(x):
    x[0] = dsl.expp(x[1])  # ! AttributeError: module 'ruda.kernels.dsl' has no attribute 'expp'


def a_walrus(x):
    x[0] = (y := x[1]) * y  # ! `:=` cannot be used in device code


def a_fault_in_a_device_function(x):
    @device
    def helper(v):
        return v + "one"  # ! expected a device value or a number, got 'one'

    x[0] = helper(x[1])


FAULTY = [f for f in list(globals().values()) if inspect.isfunction(f) and f.__module__ == __name__]


@pytest.mark.parametrize("function", FAULTY)
def test_a_mistake_is_reported_at_its_line(function):
    lines, first = inspect.getsourcelines(function)
    ((number, line),) = ((first + i, line) for i, line in enumerate(lines) if "# ! " in line)
    with pytest.raises(KernelError) as caught:
        kernel(function).launch(empty(8), grid=1, group=4)
    headline, shown = str(caught.value).splitlines()
    assert headline.startswith(f"{__file__}:{number}, in ")
    assert line.partition("# ! ")[2].strip() in headline
    assert shown.strip() == line.strip()


def test_too_much_local_memory_is_refused(runtime):
    @kernel
    def greedy(x, length):
        local_array(np.uint8, length)[0] = x[0]

    with pytest.raises(KernelError, match=f"bytes of local memory; the device has {runtime.limits.local_bytes}"):
        greedy.launch(empty(1), runtime.limits.local_bytes + 1, grid=1, group=1)


def test_a_function_without_source_is_refused():
    scope = {}
    exec("def hidden(x): pass", scope)
    with pytest.raises(KernelError, match=r"the source of hidden\(\) cannot be read"):
        kernel(scope["hidden"])
    with pytest.raises(KernelError, match="written with def"):
        kernel(lambda x: None)


def test_device_code_outside_a_kernel_is_refused():
    with pytest.raises(KernelError, match="only run inside a kernel"):
        local_id()
