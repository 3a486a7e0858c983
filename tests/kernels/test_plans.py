"""Plans, their cache, and `@operator`."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import DeviceError, DTypeError, OptionError, ShapeError
from ruda.core.dtypes import float32, int32
from ruda.core.metadata import dense, narrow, subscript
from ruda.kernels import operator
from ruda.kernels.dsl import Value, global_id, kernel
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Executor, InOut, Out, Ref, Scalar, _cache, plans
from ruda.kernels.skeletons import emit_copy, emit_map, report
from tests.support.processes import ROOT, python
from tests.support.runtimes import twin


def ramp(size=8):
    return rk.asarray(np.arange(size, dtype=np.float32))


def values(x):
    return x.numpy().tolist()


def add(a, b):
    return a + b


def python_calls(function):
    """The names of the Python functions that a warm call enters."""
    function()
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@operator
def doubled(plan: Builder, x: Ref, times: int = 1) -> Ref:
    for _ in range(times):
        emit_map(plan, add, out := plan.empty_like(x), [x, x])
        x = out
    return x


@operator
def add_into(plan: Builder, out: Out, a: Ref, b: Ref | Scalar) -> Ref:
    emit_map(plan, add, out, [a, b if isinstance(b, Ref) else b.to(float32, plan.name)])
    return out


def test_a_plan_is_data_and_planning_runs_nothing(runtime):
    before = runtime.stats()
    builder, x = Builder(runtime, "doubled"), Ref.new(dense((8,), float32))
    out = doubled.emit(builder, x, times=2)
    plan = builder.finish([x], [out])
    assert runtime.stats() == before
    given, result, scratch = plan.arrays()
    assert (plan.inputs, plan.results, given, result) == ((x.array,), (out,), x.array, out.array)
    assert [[ref.array for ref in call.writes] for call in plan.calls] == [[scratch], [result]]
    assert [{ref.array for ref in call.refs} for call in plan.calls] == [{given, scratch}, {scratch, result}]
    storages = Executor(plan).run([ramp()._storage], None, ())
    assert values(rk.Tensor._over(runtime, storages[1], out.layout)) == list(range(0, 32, 4))


def test_scratch_lives_only_from_its_first_launch_to_its_last(runtime):
    x = ramp(1024)
    runtime.reset_peak()
    before = runtime.stats().bytes_in_use
    out = doubled(x, 12)
    assert runtime.stats().peak_bytes - before <= 3 * 4096
    assert runtime.stats().bytes_in_use - before <= 4096
    assert values(out) == values(x * 4096)


@pytest.mark.parametrize(("width", "bodies"), [(8, 2), (4, 3), (3, 9)])
def test_slices_are_planned_once_for_each_alignment_and_for_the_rest(width, bodies):
    planned = []

    @operator
    def numbered(plan: Builder, x: Ref) -> Ref:
        out = plan.empty(dense(x.shape, x.dtype))
        for rows, number in plan.slices(x.shape[0], 2, {x: x.strides[0], out: width}):
            planned.append(rows)
            source, target = (narrow(each, [0], [rows]) for each in (x, out))
            emit_copy(plan, scratch := plan.empty_like(target), source)
            emit_map(plan, add, target, [scratch, number.map(lambda n: 1000.0 * n, float32)])
        assert len({ref.array for call in plan.calls for ref in call.refs}) == 2 + 21
        return out

    host = np.arange(41 * width, dtype=np.float32).reshape(41, width)
    assert values(numbered(rk.asarray(host)[::-1])) == (host[::-1] + np.arange(41)[:, None] // 2 * 1000).tolist()
    assert len(planned) == bodies


def test_one_plan_serves_every_offset_of_an_alignment_and_every_number():
    x, out = ramp(64), rk.empty(64)
    add_into(out[:8], x[1:9], 0.5)
    count = len(plans)
    for start in (16, 32, 48):
        assert values(add_into(out[start : start + 8], x[start + 1 : start + 9], start / 2))[0] == 1.5 * start + 1
    assert len(plans) == count


def test_a_view_that_is_returned_follows_its_operands_offset():
    @operator
    def reversed_tail(plan: Builder, x: Ref) -> Ref:
        return subscript(x, slice(None, 0, -1))

    x = ramp(64)
    for start in (2, 18, 50):
        assert values(reversed_tail(x[start : start + 3])) == [start + 2, start + 1]


def test_the_cache_is_bounded_in_number(monkeypatch):
    monkeypatch.setattr(_cache, "MOST_PLANS", 4)
    plans.clear()
    for size in (*range(1, 9), 1):
        assert values(doubled(ramp(size))) == list(range(0, 2 * size, 2))
        assert len(plans) <= 4


def table(size, value):
    return np.full(size, value, np.float32)


@operator
def constant(plan: Builder, size: int, value: float) -> Ref:
    return plan.constant(table, size, value)


def test_the_cache_is_bounded_in_bytes(runtime, monkeypatch):
    monkeypatch.setattr(_cache, "MOST_CONSTANT_BYTES", 3 * 4096)
    plans.clear()
    doubled(x := ramp())
    for value in range(8):
        assert values(constant(1024, value)) == 1024 * [value]
    assert (plans.constant_bytes(), len(plans)) == (3 * 4096, 4)
    assert "_plan" not in python_calls(lambda: doubled(x))


def test_a_table_is_not_handed_out_and_equal_numbers_do_not_share_one():
    constant(2, 0.0)[...] = 7
    assert [str(values(constant(2, zero))) for zero in (0.0, -0.0)] == ["[0.0, 0.0]", "[-0.0, -0.0]"]


class Parts(NamedTuple):
    total: Ref
    absent: Ref | None
    count: int


def test_each_kind_of_annotation():
    @operator
    def mix(plan: Builder, state: InOut, terms: Sequence[Ref | Scalar], bias: Ref | None = None, *, sign: int = 1):
        inputs = [x if isinstance(x, Ref) else x.to(float32, plan.name) for x in (*terms, bias) if x is not None]
        emit_map(plan, lambda first, *rest: sum(rest, first) * sign, total := plan.empty_like(state), [state, *inputs])
        emit_copy(plan, state, total)
        return Parts(total, None, len(inputs))

    state = rk.zeros(2)
    total, absent, count = parts = mix(state, [[1.0, 2.0], 10, np.float32(100)])
    assert (type(parts), values(total), values(state), absent, count) == (Parts, [111, 112], [111, 112], None, 3)
    assert values(mix(terms=(), sign=-1, bias=np.ones(2, np.float32), state=state).total) == [-112, -113]


@dataclasses.dataclass(frozen=True)
class Ours:
    value: object


Ours.__module__ = "ruda.example"


@pytest.mark.host
def test_options_that_compare_equal_or_were_changed_get_their_own_plans():
    @operator
    def shown(plan: Builder, option: object) -> list:
        return [repr(option)]

    alike = [1, True, 1.0, 0.0, -0.0, "1", None, (1,), (True,), slice(1), slice(True), int32, np.int32, {"a": 1}]
    for option in 2 * [*alike, *map(Ours, alike)]:
        assert shown(option) == [repr(option)]
    changing = [1, [2]]
    assert shown(changing) == ["(1, (2,))"]
    changing[1].append(np.int8(3))
    assert shown(changing) == ["(1, (2, 3))"]
    assert (shown(np.array([1, 2])), shown(np.longdouble(2))) == (["(1, 2)"], ["2.0"])


@pytest.mark.host
def test_a_function_of_rudas_own_is_known_by_its_code_and_its_defaults():
    @operator
    def called(plan: Builder, function: object) -> list:
        return [function()]

    make = eval("lambda n: lambda n=n: n", {"__name__": "ruda.example"})
    called(make(1))
    count = len(plans)
    assert (called(make(1)), len(plans), called(make(2))) == ([1], count, [2])


@pytest.mark.host
def test_an_option_that_cannot_be_seen_into_is_planned_each_time_and_not_kept():
    @operator
    def taken(plan: Builder, numbers: object) -> list:
        return [next(numbers)]

    numbers, count = iter([1, 2]), len(plans)
    assert (taken(numbers), taken(numbers), len(plans)) == ([1], [2], count)


@pytest.mark.parametrize(("target", "source"), [(np.s_[1:], np.s_[:-1]), (np.s_[:], np.s_[::-1]), (np.s_[:], np.s_[:])])
def test_an_input_that_overlaps_the_output_is_read_as_it_was(target, source):
    def in_place(out, a, b):
        out += a

    for run in (add_into, in_place):
        for is_apart in (True, False, True):
            x, expected = ramp(40), np.arange(40.0)
            expected[target] += expected[source].copy()
            run(x[target], (ramp(40) if is_apart else x)[source], x[target])
            assert values(x) == expected.tolist()


def test_a_bad_call_with_overlapping_operands_launches_nothing(runtime):
    @operator
    def refusing(plan: Builder, x: Ref, out: Out) -> None:
        raise OptionError("refused")

    x, before = ramp(), runtime.stats().launches
    with pytest.raises(OptionError, match="refused"):
        refusing(x[1:], x[:-1])
    assert runtime.stats().launches == before


def test_outputs_may_interleave_but_not_overlap():
    @operator
    def both(plan: Builder, x: Ref, first: Out, second: Out) -> None:
        emit_map(plan, lambda v: (v, -v), [first, second], [x])

    out = rk.empty(8)
    assert both(ramp(4), out[::2], out[1::2]) is None
    assert values(out) == [0, 0, 1, -1, 2, -2, 3, -3]
    with pytest.raises(ShapeError, match="both: first and second overlap"):
        both(ramp(4), out[:4], out[3:7])
    repeated = out[:1].expand(4)
    for _ in range(2):
        with pytest.raises(ShapeError, match="both: cannot write to a view that overlaps itself"):
            both(ramp(4), out[4:], repeated)
        with pytest.raises(ShapeError, match="add: cannot write to a view that overlaps itself"):
            repeated += 1


@kernel
def copy_unless_negative(x, out, record):
    if x[0] < 0:
        report(record, x[0], 0)
    out[0] = x[0]


def test_a_plan_may_have_any_number_of_checks(runtime):
    @operator
    def checked(plan: Builder, x: Ref) -> list[Ref]:
        outs = [plan.empty_like(x) for _ in range(x.size)]
        for at, out in enumerate(outs):
            record = plan.check(f"element {at} is {{value}}")
            plan.launch(
                copy_unless_negative, 1, 1, 1, x=pointer(x.shifted(at)), out=pointer(out), record=pointer(record)
            )
        return outs

    with rk.use(twin(runtime)):
        for bad in (0, 70, 149):
            outs = checked(np.where(np.arange(150) == bad, -3, 5))
            with pytest.raises(IndexError, match=f"^element {bad} is -3$"):
                outs.pop(bad)[0].item()
            assert {out[0].item() for out in outs} == {5}


def test_a_report_spoils_what_is_computed_from_it_through_scratch():
    @operator
    def checked(plan: Builder, x: Ref) -> Ref:
        out, record = plan.empty_like(x), plan.check("checked: {value} is negative")
        plan.launch(copy_unless_negative, 1, 1, 1, x=pointer(x), out=pointer(out), record=pointer(record))
        return doubled.emit(plan, out, 2)

    good, bad = checked([3]), checked([-3])
    bad += 1
    for _ in range(2):
        with pytest.raises(IndexError, match="checked: -3 is negative"):
            bad.item()
    assert good.item() == 12
    bad[...] = 5
    assert bad.item() == 5


def test_a_number_must_fit_even_if_there_are_no_elements():
    with pytest.raises(OverflowError, match="1000 does not fit int8"):
        rk.empty(0, "int8") + 1000


@pytest.mark.host
@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "doubled: missing a required argument: 'x'", doubled),
        (TypeError, "doubled: got an unexpected keyword argument 'often'", lambda: doubled(ramp(), often=2)),
        (DTypeError, "doubled: x must be an array, a tensor or numbers", lambda: doubled(None)),
        (DTypeError, "twice: x must be an array, a tensor or numbers", lambda: doubled.named("twice")("text")),
        (DTypeError, "add_into: out must be a tensor or a device array, not list", lambda: add_into([0.0], [1.0], 1)),
        (OverflowError, "add_into: 1e.300 does not fit float32", lambda: add_into(ramp(), ramp(), 1e300)),
        (ShapeError, r"add_into: shape \(3,\) does not broadcast", lambda: add_into(ramp(), ramp(3), 1)),
        (DeviceError, "on different queues", lambda: add_into(ramp(), ramp().to(twin(rk.get_runtime())), 1)),
        (DeviceError, "on different queues", lambda: ramp() + ramp().to(twin(rk.get_runtime()))),
    ],
)
def test_a_bad_call_is_named_and_launches_nothing(error, message, call, runtime):
    before = runtime.stats().launches
    with pytest.raises(error, match=message):
        call()
    assert runtime.stats().launches == before


@pytest.mark.host
def test_bad_operators_and_kinds_of_operand_are_named():
    def unnamed(plan: Builder, *xs: Ref): ...
    def defaulted(plan: Builder, x: Scalar = 1): ...
    def joined(plan: Builder, xs: Sequence[Ref] | None): ...
    def several(plan: Builder, xs: Sequence[Ref]): ...
    def number(plan: Builder, n: Scalar): ...

    for emit, error, message in [
        (unnamed, OptionError, "unnamed: each parameter of an operator needs a name"),
        (defaulted, OptionError, "defaulted: x is an operand, so its default can only be None"),
        (joined, OptionError, "xs: a sequence of operands cannot be joined"),
        (several, DTypeError, "several: xs must be a list or a tuple, got Tensor"),
        (number, DTypeError, "number: n must be a number"),
    ]:
        with pytest.raises(error, match=message):
            operator(emit)(ramp())


@pytest.mark.host
def test_planning_that_is_interrupted_leaves_nothing_behind():
    errors = [KeyboardInterrupt]

    @operator
    def stopped(plan: Builder, x: Ref) -> Ref:
        out = doubled.emit(plan, x)
        if errors:
            raise errors.pop()
        return out

    with pytest.raises(KeyboardInterrupt):
        stopped(ramp(2))
    assert values(stopped(ramp(2))) == [0, 2]


@pytest.mark.threads
def test_threads_share_plans_while_they_are_being_dropped(monkeypatch):
    monkeypatch.setattr(_cache, "MOST_PLANS", 3)

    def is_right(number):
        size = number % 6 + 1
        return values(add_into(rk.empty(size), doubled(ramp(size), 2), number)) == [4 * i + number for i in range(size)]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(60)))


@kernel
def shift(x, by: Value, factor, count: Value = 8, *, sign=1):
    if global_id() < count:
        x[global_id()] = sign * (x[global_id()] * factor + by)


def test_a_kernels_numbers_and_offsets_do_not_fill_the_cache():
    x = rk.ones(64)
    shift.launch(x[:8], 0.0, np.float32(1), 0, grid=8, group=1)
    count = len(plans)
    shift.launch(x[16:24], 0.5, np.float32(2), grid=8, group=1)
    shift.launch(count=1, factor=np.float32(3), by=0.25, x=x[32:40], grid=8, group=1)
    assert len(plans) == count
    shift.launch(x[48:56], 1, 4, sign=-1, grid=(2,), group=[1])
    assert [values(x)[at] for at in (0, 16, 23, 32, 33, 49, 50)] == [1, 2.5, 2.5, 3.25, 1, -5, 1]
    with pytest.raises(OverflowError, match=r"shift: by: 1e.300 does not fit float32"):
        shift.launch(x[:8], 1e300, np.float32(1), grid=8, group=1)
    with pytest.raises(OverflowError, match=r"shift: count: .* does not fit int64"):
        shift.launch(x[:8], 0.0, np.float32(1), 2**63, grid=8, group=1)


@pytest.mark.host
def test_a_warm_call_is_a_few_python_calls(runtime, monkeypatch):
    x, y = ramp(), ramp()
    monkeypatch.setattr(runtime, "_launch", lambda *_: None)
    monkeypatch.setattr(runtime, "_new_storage", lambda nbytes: y._storage)
    assert len(python_calls(lambda: x + y)) <= 7
    assert len(python_calls(lambda: doubled(x))) <= 6
    assert len(python_calls(lambda: shift.launch(x, 0.5, 2, grid=8, group=1))) <= 36


PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np, ruda.kernels as rk
from my_operators import roll, unit_length

host = np.random.default_rng(0).normal(size=(5, 37)).astype(np.float32)
x = rk.asarray(host)
for axis in (0, -1):
    expected = host[::-1] / np.linalg.norm(host[::-1], axis=axis, keepdims=True)
    np.testing.assert_allclose(unit_length(x[::-1], axis=axis).numpy(), expected, rtol=1e-5)
for by in (0, 3, -200):
    np.testing.assert_array_equal(roll(x.permute(1, 0), by).numpy(), np.roll(host.T, by))
assert roll(x[:0], 1).shape == (0, 37)
try:
    unit_length([1, 2])
except TypeError as error:
    print(error)
"""


def test_the_manuals_operators_work_as_a_package_outside_the_repository(tmp_path):
    section = (ROOT / "docs/contributors/operators.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    assert not re.search(r"\._\w|import .*\b_\w", source)
    (tmp_path / "my_operators").mkdir()
    (tmp_path / "my_operators/__init__.py").write_text(source)
    run = python("-c", PROGRAM, tmp_path)
    assert run.returncode == 0, run.stderr
    assert "unit_length: x must be a float array, got int64" in run.stdout


def test_the_stride_of_a_batch_of_one_needs_no_plan_of_its_own():
    planned = []

    @operator
    def copy(plan: Builder, x: Ref) -> Ref:
        planned.append(x.shape)
        out = plan.empty_like(x)
        emit_copy(plan, out, x)
        return out

    for length in range(2, 6):
        tokens = np.arange(length, dtype=np.float32)[None]
        assert copy(rk.asarray(tokens)[:, :2]).numpy().tolist() == [[0, 1]]
    assert planned == [(1, 2)]
