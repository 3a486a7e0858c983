"""A formula or a kernel is not traced again in a warm call, and yet it is never stale."""

import copy
import dataclasses
import decimal
import enum
import functools
import operator
import os
import sys
import types

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.kernels.dsl import _trace, device, kernel, where
from ruda.kernels.plan import plans

pytestmark = pytest.mark.host


@kernel
def applied(function, x, out):
    out[0] = function(x[0])


def launched(formula):
    applied.launch(formula, rk.ones(1), out := rk.empty(1), grid=1, group=1)
    return out


def joined(a, b, formula):
    """Zero is its identity."""
    return where((a == 0) | (b == 0), a + b, formula(a * b))


# Each gives `formula(1)`.
USES = {
    "activation": lambda formula: dnn.linear(rk.ones((1, 1)), rk.ones((1, 1)), activation=formula),
    "elementwise": lambda formula: prim.elementwise(formula)(rk.ones(1)),
    "reduce": lambda formula: prim.reduce(rk.ones(2), lambda a, b: joined(a, b, formula), 0),
    "scan": lambda formula: prim.scan(rk.ones(2), lambda a, b: joined(a, b, formula), 0)[1],
    "kernel": launched,
}


def module(name, source="", **names):
    made = types.ModuleType(name)
    vars(made).update(names)
    exec(source, vars(made))
    return made


# Each of these gives a formula that multiplies by a slope, and a way to set the slope.


def closure():
    slope = None

    def change(new):
        nonlocal slope
        slope = new

    return lambda v: v * slope, change


def attribute_of(holder):
    return lambda v: v * holder.slope, functools.partial(setattr, holder, "slope")


def whole(holder):
    return functools.partial(lambda held, v: v * held.slope, holder), functools.partial(setattr, holder, "slope")


def installed_global():
    library = module("library", "def scaled(v): return v * slope", __file__="/lib/site-packages/library.py")
    return library.scaled, functools.partial(setattr, library, "slope")


def inherited_by_a_callable():
    class Base:
        @property
        def factor(self):
            return self.slope

    class Scaled(Base):
        def __call__(self, v):
            return v * self.factor

    return Scaled(), functools.partial(setattr, Base, "slope")


def class_of_a_struct():
    @dataclasses.dataclass(frozen=True)
    class Struct:
        unused: int = 0

        def scaled(self, v):
            return v * self.slope

    return Struct().scaled, functools.partial(setattr, Struct, "slope")


@dataclasses.dataclass(frozen=True)
class Fieldless:
    given: dataclasses.InitVar[float]

    def __post_init__(self, given):
        object.__setattr__(self, "slope", given)

    def __call__(self, v):
        return v * self.slope


def beside_a_structs_fields():
    structs = [None]
    return lambda v: v * structs[0].slope, lambda new: operator.setitem(structs, 0, Fieldless(new))


def method_of_an_enum():
    scale, change = closure()

    class Mode(enum.Enum):
        SCALED = 1

        def apply(self, v):
            return scale(v)

    return functools.partial(lambda mode, v: mode.apply(v), Mode.SCALED), change


class Slots:
    __slots__ = ("__private", "slope")


def item_of(holder):
    return lambda v: v * float(holder[0]), functools.partial(operator.setitem, holder, 0)


def default():
    def scaled(v, slope=None):
        return v * slope

    return scaled, lambda new: setattr(scaled, "__defaults__", (new,))


def device_function():
    slopes = {}

    @device
    def scaled(v):
        return where(v > 0, v * slopes.get("slope"), v)

    return scaled, functools.partial(operator.setitem, slopes, "slope")


def constant_in_c():
    texts = [None]

    class Settings:
        slope = property(lambda _: decimal.Decimal(texts[0]))

    settings = Settings()
    return lambda v: v * float(settings.slope), functools.partial(operator.setitem, texts, 0)


def iterator():
    slopes = [None]
    cursor = iter(slopes)
    return lambda v: v * next(copy.copy(cursor)), functools.partial(operator.setitem, slopes, 0)


def tensor():
    slope = rk.empty(1)
    return lambda v: v * slope.item(), functools.partial(operator.setitem, slope, 0)


def environment():
    return lambda v: v * float(os.getenv("RUDA_TEST_SLOPE")), lambda new: os.environ.update(RUDA_TEST_SLOPE=str(new))


def imported_inside():
    def scaled(v):
        import ruda_test_settings

        return v * ruda_test_settings.slope

    return scaled, lambda new: sys.modules.update(ruda_test_settings=module("ruda_test_settings", slope=new))


SEEN = {
    "a closure": closure,
    "a module's attribute": lambda: attribute_of(module("settings")),
    "a class's attribute": lambda: attribute_of(type("Settings", (), {})),
    "a class": lambda: whole(type("Settings", (), {})),
    "a namespace": lambda: whole(types.SimpleNamespace()),
    "a slot": lambda: attribute_of(Slots()),
    "an object with slots": lambda: whole(Slots()),
    "a global in site-packages": installed_global,
    "an inherited attribute": inherited_by_a_callable,
    "a struct's class": class_of_a_struct,
    "an attribute beside a struct's fields": beside_a_structs_fields,
    "an enum's method": method_of_an_enum,
    "a list": lambda: item_of([None]),
    "an array": lambda: item_of(np.zeros(1)),
    "a default": default,
    "a constant that is written in C": constant_in_c,
    "a device function": device_function,
}
UNSEEN = {
    "an iterator": iterator,
    "a tensor": tensor,
    "a module": lambda: whole(module("settings")),
    "a large array": lambda: item_of(np.zeros(2**18)),
    "an import": imported_inside,
}
CASES = SEEN | UNSEEN | {"the environment": environment}


@pytest.fixture
def traces(monkeypatch):
    begun, begin = [], _trace.Trace.__init__
    monkeypatch.setattr(_trace.Trace, "__init__", lambda *args: begun.append(begin(*args)))
    monkeypatch.setenv("RUDA_TEST_SLOPE", "")
    monkeypatch.setitem(sys.modules, "ruda_test_settings", None)
    return begun


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", CASES)
def test_a_change_is_noticed_and_no_change_costs_no_trace(case, use, traces, runtime):
    formula, change = CASES[case]()
    for slope in (2.0, 3.0, 2.0):
        change(slope)
        assert USES[use](formula).item() == slope
    before = len(traces), len(plans), len(runtime._programs)
    assert USES[use](formula).item() == 2
    assert (len(plans), len(runtime._programs)) == before[1:]
    if case in SEEN or case in UNSEEN:
        assert (len(traces) == before[0]) == (case in SEEN)


@pytest.mark.parametrize("use", USES)
def test_a_lambda_that_is_written_in_the_call_is_traced_once(use, traces):
    counts = []
    for slope in (2.0, 2.0):
        assert USES[use](lambda v: prim.maximum(v * slope, np.sqrt(np.finfo(np.float32).eps))).item() == 2  # noqa: B023
        counts.append(len(traces))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("use", USES)
def test_structs_with_equal_fields_may_differ(use):
    assert [USES[use](Fieldless(slope)).item() for slope in (2.0, 3.0)] == [2, 3]


def test_a_formula_may_read_pytorchs_dtypes(traces):
    torch = pytest.importorskip("torch")
    counts = []
    for dtype in (torch.int16, torch.int32, torch.int16):
        assert launched(lambda v, dtype=dtype: v * dtype.itemsize).item() == dtype.itemsize
        counts.append(len(traces))
    assert counts[1] == counts[2]


def test_a_formula_with_branches_is_known_by_its_trace_where_it_must_be():
    limit = rk.empty(1)

    @device
    def clipped(v):
        for _ in range(2):
            if v < limit.item():
                break
            v -= 1
        return v

    # A scalar operand has one lane, so it can be branched on.
    fused = prim.elementwise(lambda x, v: x * clipped(v))
    for value, expected in ((9, [1, 5]), (5, [1, 4]), (0, [-1, 3])):
        limit[0] = value
        assert [launched(clipped).item(), fused([1.0], 5.0).item()] == expected
