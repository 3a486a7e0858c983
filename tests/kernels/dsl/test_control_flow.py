"""Each function here is run twice, by the device and by plain Python, on the same numbers."""

from dataclasses import dataclass

import numpy as np
import pytest

from ruda.kernels import asarray, empty
from ruda.kernels.dsl import Value, device, global_id, kernel, unrolled


@dataclass(frozen=True)
class Interval:
    low: Value
    high: Value


def branches(n, table):
    if n < -3:
        result = 100
    elif n < 4 and n != 1:
        result = n * 2
    else:
        result = -n
    return result


def a_name_carried_by_a_loop(n, table):
    pos = 0
    for _ in range(n):
        pos = pos + 2
    return pos


def a_swap(n, table):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


def an_int_that_becomes_a_float(n, table):
    total = 0
    for i in range(n):
        total += i / 2
    return total * 2


def break_and_continue(n, table):
    total = 0
    for i in range(20):
        if i % 3 == 0:
            total += 100
            continue
        if i > n:
            total -= 1
            break
        total += i
    return total


def a_while_loop(n, table):
    steps, n = 0, abs(n) + 1
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def early_returns(n, table):
    if n < 0:
        return -1
    for i in range(8):
        for j in range(i):
            if table[i] + table[j] == n:
                return 10 * i + j
    return n


def return_from_an_endless_loop(n, table):
    while True:
        n += 5
        if n % 7 == 0:
            return n


def steps_of_either_sign(n, table):
    total = 0
    for i in range(n, -4, -2):
        total += i
    for i in range(3, n, 2 if n > 3 else -3):
        total += 7 * i
    return total


def short_circuits(n, table):
    # The reads would be far out of bounds if they were not skipped.
    found = 0 <= n < 2 and table[n * 1000000 % 999997] > 0
    return (n or 50) + (n and 9) + (1000 if found or not n else 0) + (table[n] if 0 <= n < 8 else -1)


def structs_and_lists(n, table):
    box, sums = Interval(n, n), [0, 1]
    for i in range(8):
        if table[i] < box.low:
            box = Interval(table[i], box.high)
        elif table[i] > box.high:
            box = Interval(box.low, table[i])
        sums = [total + table[i] * (k + 1) for k, total in enumerate(sums)]
    return box.high * 100 + box.low + sums[0] * sums[1]


def compile_time_loops_inside_run_time_ones(n, table):
    total = 0
    for i in range(n):
        for k in unrolled(6):
            if k == 1:
                continue
            if k == 4:
                break
            total += (2, 3, 5, 7)[k] * i
    return total


def a_nested_function(n, table):
    def clipped(value):
        if value > 5:
            return 5
        return value

    return clipped(n) + clipped(n * n)


def a_name_reused_with_another_type(n, table):
    item, total = "unused", 0
    for i in range(n):
        item = table[i % 8]
        total += item
    return total


def names_that_c_reserves(n, table):
    double, __local, float4, 变量, NAN, _ = n, n + 1, n + 2, n + 3, n + 4, n + 5
    class_, if_, for_ = n * 3, n * 5, n * 7
    _ += class_ * class_ + if_ * if_ + for_ * for_
    return double * double + __local * __local + float4 * float4 + 变量 * 变量 + NAN * NAN + _ * _


@kernel
def each(function, numbers, table, out):
    out[global_id()] = function(numbers[global_id()], table)


@pytest.mark.parametrize(
    "function",
    [
        branches,
        a_name_carried_by_a_loop,
        a_swap,
        an_int_that_becomes_a_float,
        break_and_continue,
        a_while_loop,
        early_returns,
        return_from_an_endless_loop,
        steps_of_either_sign,
        short_circuits,
        structs_and_lists,
        compile_time_loops_inside_run_time_ones,
        a_nested_function,
        a_name_reused_with_another_type,
        names_that_c_reserves,
    ],
)
@pytest.mark.parametrize("group", [1, 8])
def test_the_device_agrees_with_python(function, group):
    numbers, table = list(range(-8, 16)), [3, -1, 4, 1, -5, 9, 2, 6]
    out = empty(len(numbers), np.int32)
    operands = asarray(numbers, np.int32), asarray(table, np.int32)
    each.launch(device(function), *operands, out, grid=len(numbers) // group, group=group)
    assert out.numpy().tolist() == [function(n, table) for n in numbers]


def test_a_kernel_can_return_early():
    @kernel
    def first_few(out, count: Value):
        if global_id() >= count:
            return
        out[global_id()] = 1

    out = asarray(np.zeros(8, np.int32))
    first_few.launch(out, 3, grid=2, group=4)
    assert out.numpy().tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
