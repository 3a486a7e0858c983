"""A jitted function follows all that the plain one reads, and leaves behind all that the plain one does."""

import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import pathlib
import random
import sys
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

from ruda import dnn, prim
from ruda.kernels import asarray, empty_like, jit
from ruda.kernels.dsl import global_id, kernel
from tests.support.arrays import assert_close, assert_same, normal
from tests.support.jitted import launches

pytestmark = pytest.mark.host
HOST = np.arange(1, 9, dtype=np.float32)
GAIN, CALLS = 2.0, 0
CHANGES = []


@pytest.fixture
def x():
    return asarray(HOST)


def way_to_change(case):
    """`case()` gives a function that reads a 2, and one that stores another number where it does."""
    CHANGES.append(case)
    return case


def setter(owner, name):
    return functools.partial(setattr, owner, name)


@way_to_change
def closure():
    gain = 2.0

    def store(value):
        nonlocal gain
        gain = value

    return lambda: gain, store


@way_to_change
def global_of_a_function_that_is_called():
    def inner():
        return [GAIN for _ in range(1)]

    return lambda: inner()[0], setter(sys.modules[__name__], "GAIN")


@way_to_change
def attribute_of_a_module():
    config = types.ModuleType("config")
    config.gain = 2.0
    return lambda: config.gain, setter(config, "gain")


@way_to_change
def module_that_is_passed_on():
    config = types.ModuleType("config")
    config.gain = 2.0
    return lambda: (lambda module: module.gain)(config), setter(config, "gain")


@way_to_change
def nested_containers():
    tree = {"layers": [(collections.deque([types.SimpleNamespace(gain=2.0)]),)]}
    return lambda: tree["layers"][0][0][0].gain, setter(tree["layers"][0][0][0], "gain")


@way_to_change
def length_of_a_list():
    items = [0, 0]
    return lambda: float(len(items)), lambda value: items.__setitem__(slice(None), [0] * int(value))


@way_to_change
def order_of_a_dict():
    table = collections.OrderedDict.fromkeys([3.0, 4.0, 2.0])
    return lambda: list(table)[-1], table.move_to_end


@way_to_change
def host_array():
    array = np.full(3, 2.0)
    return lambda: float(array[1:].mean()), array.fill


@way_to_change
def class_attribute_behind_a_property():
    class Base:
        gain = 2.0

    class Layer(Base):
        @property
        def factor(self):
            return self.gain

    layer = Layer()
    return lambda: layer.factor, setter(Base, "gain")


@way_to_change
def attribute_that_comes_to_hide_the_classs():
    class Layer:
        gain = 2.0

    layer = Layer()
    return lambda: layer.gain, setter(layer, "gain")


@way_to_change
def method_that_is_replaced():
    class Layer:
        def __call__(self):
            return 2.0

    layer = Layer()
    return layer, lambda value: setattr(Layer, "__call__", lambda _: value)


@way_to_change
def slot_by_a_computed_name():
    @dataclasses.dataclass(slots=True)
    class Config:
        gain0: float

    config = Config(2.0)
    return lambda: getattr(config, f"gain{0}"), setter(config, "gain0")


@way_to_change
def attribute_that_may_be_absent():
    config = types.SimpleNamespace()
    return lambda: getattr(config, "gain", 2.0), setter(config, "gain")


@way_to_change
def fields_that_no_code_names():
    config = dataclasses.make_dataclass("Config", ["gain"])(2.0)
    return lambda: dataclasses.astuple(config)[0], setter(config, "gain")


@way_to_change
def comparison_of_objects():
    config, *others = map(dataclasses.make_dataclass("Config", ["gain"]), (2.0, 2.0, 3.0, 4.0))
    return lambda: 2.0 + [config == other for other in others].index(True), setter(config, "gain")


@way_to_change
def dict_with_attributes():
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(gain=2.0)
    return lambda: config.gain, functools.partial(config.__setitem__, "gain")


@way_to_change
def constructor():
    source = [2.0]

    class Made:
        def __init__(self):
            self.gain = source[0]

    return lambda: Made().gain, functools.partial(source.__setitem__, 0)


@way_to_change
def default_in_a_partial_in_a_context_manager():
    source = {"gain": 2.0}

    @contextlib.contextmanager
    def entered(name, table=source):
        yield table[name]

    def read(manager):
        with manager("gain") as gain:
            return gain

    return functools.partial(read, entered), functools.partial(source.__setitem__, "gain")


@way_to_change
def method_of_an_enum():
    source = [2.0]

    class Mode(enum.Enum):
        ONLY = 1

        def gain(self):
            return source[0]

    modes = [Mode.ONLY]
    return lambda: modes[0].gain(), functools.partial(source.__setitem__, 0)


@way_to_change
def another_jitted_function():
    read, store = closure()
    return jit(read), store


@way_to_change
def jitted_special_method():
    class Layer:
        gain = 2.0

        @jit
        def __call__(self):
            return self.gain

    return Layer(), setter(Layer, "gain")


@way_to_change
def weak_reference():
    config = dataclasses.make_dataclass("Config", ["gain"], frozen=True)(2.0)
    reference = weakref.ref(config)
    return lambda: reference().gain, functools.partial(object.__setattr__, config, "gain")


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen_and_nothing_else_causes_a_recording(case, x, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 2.0)
    (read, store), calls = case(), []

    @jit
    def function(x):
        calls.append(1)
        return x * read() + 1.0

    for gain, following in [(2.0, 3.0), (3.0, 4.0), (4.0, 2.0)]:
        for _ in range(2):
            assert_same(function(x), HOST * gain + 1)
        store(following)
    assert len(calls) == 3


def test_what_a_kernel_and_a_formula_capture(x):
    gain = 2.0

    @kernel
    def scale(x, out):
        out[global_id(0)] = x[global_id(0)] * gain

    shift, calls = prim.elementwise(lambda v: v + gain), []

    @jit
    def function(x):
        calls.append(1)
        scale.launch(x, out := empty_like(x), grid=8, group=1)
        return shift(out)

    for gain in (2.0, 2.0, 3.0, 2.0):
        assert_same(function(x), HOST * gain + gain)
    assert len(calls) == 2


class Linear:
    def __init__(self, rng):
        self.weight, self.rng, self.steps, self.calls = asarray(normal(rng, 8, 8)), rng, 0, 0

    def reset(self):
        self.weight[...] = self.rng.normal(size=(8, 8))

    @jit
    def forward(self, x):
        self.calls += 1
        assert isinstance(self, Linear), f"{type(self).__name__} is wrong"
        return dnn.linear(x, self.weight)


def test_a_weight_that_is_written_or_rebound(rng):
    layer, x = Linear(rng), normal(rng, 40, 8)
    for change, calls in [
        (layer.reset, 1),
        (lambda: setattr(layer, "weight", layer.weight * 2.0), 1),
        (layer.reset, 2),
    ]:
        layer.steps += 1
        assert_close(layer.forward(x), x.astype(float) @ layer.weight.numpy().T)
        assert layer.calls == calls
        change()


def test_a_recording_keeps_neither_an_old_weight_nor_its_model_alive(rng, runtime):
    Linear(rng).forward(x := asarray(normal(rng, 40, 8)))
    gc.collect()
    before, layer = runtime.stats().bytes_in_use, Linear(rng)
    layer.itself, weight = layer, runtime.stats().bytes_in_use - before
    layer.forward(x)
    layer.weight = layer.weight.copy()
    assert runtime.stats().bytes_in_use == before + weight
    layer.forward(x)
    del layer
    gc.collect()
    assert runtime.stats().bytes_in_use == before


def test_equal_objects_share_a_recording(x):
    config, calls = types.SimpleNamespace, []
    function = jit(lambda x, config: calls.append(1) or config.act(x * config.gain))
    for gain in (2.0, 3.0, 2.0, 3.0):
        assert_same(function(x, config(gain=gain, act=lambda y: y + 1.0)), HOST * gain + 1)
    assert len(calls) == 2


def test_counting_and_logging_calls_does_not_defeat_the_cache(x, capsys):
    n, count, counts, log, before = 0, [0], collections.Counter(), [], CALLS

    @jit
    def function(x, a):
        global CALLS
        nonlocal n
        import math

        n += 1
        CALLS = CALLS + 1
        count[0] += 1
        counts["calls"] = counts["calls"] + 1
        log.append([float, math.pi])
        log.append(a)
        print("recording", x, file=sys.stderr)
        logging.getLogger("test").debug("recording")
        warnings.warn("recording", stacklevel=1)
        return x * a + 1.0

    with pytest.warns(UserWarning, match="recording"):
        assert launches(function, x, 2.0) == 1
    assert_same(function(x, 3.0), HOST * 3 + 1)
    assert (n, CALLS - before, count, counts, log) == (1, 1, [1], {"calls": 1}, [[float, math.pi], 2.0])
    assert type(log[1]) is float
    assert capsys.readouterr().err.count("recording") == 1


def test_a_counter_that_becomes_a_tensor_is_written(x):
    state = types.SimpleNamespace(n=0)

    @jit
    def count():
        state.n += 1

    count()
    state.n = x
    assert launches(count) == 1
    assert_same(x, HOST + 2)


class Stateful:
    def __init__(self):
        self.h, self.t, self.n, self.kept, self.host = asarray(HOST), 0.0, 0, [], np.zeros(2)

    def recur(self, x, dt):
        self.h = self.h * dt + x
        return self.h

    def advance_time(self, x, dt):
        self.t += dt

    def remember_the_step(self, x, dt):
        self.t = dt

    def count_and_read(self, x, dt):
        self.n += 1
        return x * float(self.n) + 1.0

    def keep_results(self, x, dt):
        self.kept.append(x * dt + 1.0)

    def keep_the_argument(self, x, dt):
        self.h = x

    def write_a_host_array(self, x, dt):
        self.host[0] += dt

    def state(self):
        return [
            self.h.numpy().tolist(),
            self.t,
            type(self.t),
            self.n,
            [x.numpy().tolist() for x in self.kept],
            *self.host,
        ]


@pytest.mark.parametrize("name", [name for name in vars(Stateful) if name[0] != "_" and name != "state"])
def test_a_function_that_changes_its_state_does_as_the_plain_one(name, caplog):
    ours, plain = Stateful(), Stateful()
    function = jit(getattr(ours, name))
    for turn in range(20):
        x, dt = asarray(HOST + turn), (0.0, 0.5, 0.5, 1.0)[turn % 4]
        got, expected = function(x, dt), getattr(plain, name)(x, dt)
        x += 1.0
        assert ours.state() == plain.state()
        assert got is expected or got.numpy().tolist() == expected.numpy().tolist()
    (record,) = caplog.records
    assert f"{name} is not replayed, and so is no faster, since it changes" in record.message


def test_a_cache_that_is_filled_at_the_first_call(x, caplog):
    class Layer:
        table = None

        @functools.cached_property
        def doubled(self):
            return weight * 2.0

        def __call__(self, x):
            if self.table is None:
                self.table = weight + 1.0
            return x * self.table + self.doubled + shifted(1.0)

    weight, layer = asarray(HOST), Layer()
    shifted = functools.cache(lambda by: weight + by)
    function = jit(layer)
    for _ in range(3):
        assert_same(function(x), HOST * (HOST + 1) + HOST * 3 + 1)
        weight *= 2.0
    assert_same(layer.table, HOST + 1)
    assert launches(function, x) == 1
    assert not caplog.records


def _imported_inside():
    import numpy

    return numpy.random.rand()


@pytest.mark.parametrize(
    "source",
    [
        lambda: np.random.rand(),
        lambda rng=np.random.default_rng(): rng.random(),  # noqa: B008
        lambda: np.random.default_rng().random(),
        lambda: random.random(),
        lambda: time.perf_counter_ns() % 2**20,
        itertools.count().__next__,
        functools.partial(next, (n for n in range(99))),
        _imported_inside,
        lambda: torch.rand(()),
    ],
)
def test_what_cannot_be_seen_is_never_frozen(source, x, caplog):
    function = jit(lambda x: x * float(source()) + 1.0)
    assert len({function(x).numpy().tobytes() for _ in range(4)}) == 4
    (record,) = caplog.records
    assert "cannot be seen" in record.message
    assert function.explain(x).startswith("runs without jit, since it may use")


def test_what_cannot_be_seen_matters_only_on_a_line_that_runs(x, caplog):
    def noise(source):
        return source.rng.random()

    def function(x, way):
        counts[0] += 1
        if way == "attribute":
            x = x + noise(model)
        if way == "alias":
            x = x + sources[0]()
        if way == "swallowed":
            with contextlib.suppress(BaseException):
                x = x + again[0][0]()
        if way == "clock":
            pathlib.Path("log").write_text(time.ctime())
        return x * 2.0 + 1.0

    model = types.SimpleNamespace(rng=np.random.default_rng(0))
    again, counts = [sources := [model.rng.random]], [0]
    function, tracer = jit(function), sys.gettrace()
    assert (launches(function, x, None), counts, caplog.records) == (1, [1], [])
    for at, draw in enumerate(np.random.default_rng(0).random(9)):
        assert_close(function(x, ("attribute", "alias", "swallowed")[at % 3]), (HOST + draw) * 2 + 1)
    assert counts == [10]
    assert f"test_staleness.py:{noise.__code__.co_firstlineno + 1}" in caplog.text
    assert sys.gettrace() is tracer


def test_a_kernel_that_draws_a_number_is_never_frozen(x):
    counter = itertools.count()

    @kernel
    def shift(x, out):
        if global_id(0) < 8:
            out[global_id(0)] = x[global_id(0)] + float(next(counter))

    function, out = jit(lambda x, out: shift.launch(x, out, grid=8, group=1)), empty_like(x)
    assert len({function(x, out) or out.numpy().tobytes() for _ in range(2)}) == 2


def test_recording_stops_while_nothing_is_replayed_and_then_resumes(x, caplog):
    config = types.SimpleNamespace()
    function = jit(lambda x: x * config.gain + 1.0)
    for config.gain in map(float, range(12)):
        assert_same(function(x), HOST * config.gain + 1)
    assert launches(function, x) == 2
    for _ in range(4):
        function(x)
    assert launches(function, x) == 1
    (record,) = caplog.records
    assert "kept changing" in record.message
