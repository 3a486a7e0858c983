"""Each faulty kernel marks the line that its error must name, and says there what the error must say."""

import inspect
import math

import numpy as np
import pytest

import ruda.array as xp
from ruda.core import KernelError
from ruda.kernels import dsl, empty
from ruda.kernels.dsl import RegisterTile, barrier, device, kernel, local_array, local_id, unrolled

pytestmark = pytest.mark.host
WEIGHTS = np.ones((4, 4))


def a_value_as_a_python_bool(x):
    x[0] = max(x[1], x[2])  # ! no truth value at compile time; use where(), minimum() or maximum()


def a_branch_in_an_unmarked_function(x):
    positive = lambda v: bool(v > 0)  # noqa: E731  # ! a function marked @device
    x[0] = positive(x[1])


def a_value_as_a_python_number(x):
    x[0] = sum([x[i] for i in range(local_id())])  # ! where Python needs a compile-time number


def a_function_of_math(x):
    x[0] = 1 + math.exp(-x[1]) if x[1] > 0 else 0  # ! use `ruda.kernels.dsl.exp`


def a_function_of_numpy(x):
    x[0] = np.sqrt(x[1])  # ! use `ruda.kernels.dsl.sqrt`


def a_function_that_only_prim_has(x):
    x[0] = math.atan2(x[1], 2)  # ! use its counterpart in `ruda.prim`


def a_conversion_to_int(x):
    x[int(x[0])] = 1  # ! use `v.astype(np.int32)`


def a_conversion_to_float(x):
    x[0] = float(local_id())  # ! use `v.astype(np.float32)`


def a_conversion_by_numpy(x):
    x[0] = np.float32(local_id())  # ! use `v.astype(np.float32)`


def a_list_subscripted_by_a_value(x):
    weights = [1, 2, 1]
    for j in range(3):
        x[0] += weights[j]  # ! pass it as a tensor argument, made by asarray, or loop with `for j in unrolled(n)`


def an_array_subscripted_by_a_value(x):
    x[0] = WEIGHTS[local_id(), 0]  # ! `WEIGHTS` is Python's ndarray, which a device value cannot subscript


def a_numpy_array_of_values(x):
    own = np.zeros(3)
    own[0] = x[0]  # ! use a `RegisterTile` or a `local_array`


def too_many_indices(x):
    x[0, 1] = 1  # ! `x` is 1-D and takes an index for each axis, not 2


def a_negative_flat_index(x):
    local_array(np.float32, (2, 2))[-1] = 1  # ! is 2-D and takes an index for each axis, not 1


def arithmetic_on_a_whole_array(x):
    x *= 2  # ! a kernel works on elements


def numbas_order_for_local_memory(x):
    local_array((2, 2), np.float32)  # ! the dtype first


def a_row_of_an_array(x):
    tile = local_array(np.float32, (2, 2))
    x[0] = tile[1][0]  # ! write `x[i, j]` in place of `x[i][j]`


def a_slice(x):
    x[:] = 0  # ! loop over the axis, or slice before the launch


def a_whole_array_as_a_value(x):
    x[0] = x[1] * x  # ! subscript them for an element


def the_shape_of_a_moved_pointer(x):
    x[0] = len(x + 1)  # ! has no shape


def an_atomic_on_an_element(x):
    dsl.atomic_add(x[0], 0, 1)  # ! an index and a value


def a_barrier_that_depends_on_an_atomic(x):
    if dsl.atomic_add(x, 0, 1) == 0:
        barrier()  # ! only some items


def numbas_grid(x):
    x[cuda.grid(1)] = 0  # noqa: F821  # ! has global_id(axis)


def an_exception_on_the_device(x):
    if x[0] < 0:
        raise ValueError("negative")  # ! raised while the kernel was traced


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


@pytest.mark.parametrize("make", [empty, xp.empty])
def test_a_captured_tensor_is_refused_at_its_line(make):
    weights = make(4)

    @kernel
    def weigh(x):
        x[0] = weights[local_id()]

    with pytest.raises(KernelError, match=r"test_errors.py:\d+, in weigh: `weights` .* pass it as an argument"):
        weigh.launch(empty(1), grid=1, group=4)


def test_numbas_launch_is_refused():
    with pytest.raises(KernelError, match=r"a_slice.launch\(..., grid=blocks, group=threads\)"):
        kernel(a_slice)[1, 4](empty(4))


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
