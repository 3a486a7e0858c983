"""What a jitted function takes and gives, and when it is recorded."""

import collections
import copy
import dataclasses
import gc
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest

from ruda import dnn, fft, prim
from ruda.core import NumberOverflowError, OptionError, RudaError, ShapeError
from ruda.kernels import Runtime, Tensor, asarray, empty_like, full, jit, require, synchronize, zeros
from ruda.kernels.graph._jit import cache
from ruda.kernels.tune import LocalTuner
from tests.support import tuning
from tests.support.arrays import assert_close, assert_same, normal
from tests.support.jitted import fused, launches
from tests.support.single_precision import supported

HOST = np.arange(1, 9, dtype=np.float32)


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Output:
    scaled: Tensor
    factor: float


@jit
def affine(x, a=2.0, *, b=1.0):
    """Has a docstring."""
    return x * a + b


@pytest.fixture
def x():
    return asarray(HOST)


def counted(function):
    """The function under `jit`, and a list with an entry for each time that its body has run."""
    calls = []

    def body(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return jit(body), calls


def test_it_stands_in_for_the_function(x):
    assert (affine.__name__, affine.__doc__) == ("affine", "Has a docstring.")
    assert pickle.loads(pickle.dumps(affine)) is affine
    for args, kwargs, a, b in [((), {}, 2, 1), ((3.0,), {}, 3, 1), ((), {"b": 5.0, "a": 4.0}, 4, 5)]:
        assert_same(affine(x, *args, **kwargs), HOST * a + b)
    assert launches(affine, x) == 1
    with pytest.raises(TypeError, match="unexpected keyword"):
        affine(x, c=1)
    with pytest.raises(OptionError, match="jit: needs a function"):
        jit(x)


def test_methods_and_callable_objects(x):
    class Layer:
        def __init__(self, a):
            self.a = a

        @jit
        def method(self, x):
            return x * self.a + 1.0

        def __call__(self, x):
            return x * self.a + 1.0

    two, three = Layer(2.0), Layer(3.0)
    for function, a in [(two.method, 2), (three.method, 3), (two.method, 2), (jit(three), 3), (jit(two.__call__), 2)]:
        assert_same(function(x), HOST * a + 1)
        assert fused(function, x) == [["multiply", "add"]]
    three.jitted = jit(three.__call__)
    twin = copy.deepcopy(three)
    twin.a = 5.0
    assert_same(twin.jitted(x), HOST * 5 + 1)


def test_nested_arguments_and_results(x):
    def function(tree, name):
        y = tree["pair"].first * tree["list"][0] + tree["pair"].second[0]
        return {name: Pair(y, [y, None]), "same": tree["pair"].first, "n": y.shape}, Output(y, tree["list"][0] + 1)

    function, calls = counted(function)
    for a in (2.0, 3.0):
        y = asarray(HOST * a)
        got, output = function({"pair": Pair(y, (1.0, None)), "list": [a]}, name="key")
        assert list(got) == ["key", "same", "n"]
        assert (type(got["key"]), type(got["key"].second), type(output.factor)) == (Pair, list, float)
        assert got["key"].first is got["key"].second[0] is output.scaled
        assert got["same"] is y
        assert (got["n"], output.factor) == ((8,), a + 1)
        assert_same(output.scaled, HOST * a * a + 1)
    assert len(calls) == 1


def test_a_result_that_no_replay_could_make_is_the_functions_own(x):
    function = jit(lambda x: (collections.deque([x * 2.0 + 1.0]), (x * 2.0 + 1.0 for _ in range(1))))
    for a in range(4):
        queue, lazy = function(asarray(HOST + a))
        for got in (queue.pop(), next(lazy)):
            assert_same(got, (HOST + a) * 2 + 1)


def test_a_list_or_a_dict_that_is_passed_is_updated(x):
    @counted
    def step(state, kept):
        state["x"], state["t"] = state["x"] * 2.0 + 1.0, state["t"] + 0.5
        kept.append(state["x"])

    (step, calls), state, expected = step, {"x": x, "t": 0.0}, HOST
    for _ in range(3):
        kept, expected = [], expected * 2 + 1
        step(state, kept)
        assert kept[0] is state["x"]
        assert_same(state["x"], expected)
    assert (state["t"], len(calls)) == (1.5, 1)


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_is_taken_apart(x, slots):
    @dataclasses.dataclass(frozen=True, slots=slots)
    class State:
        u: Tensor
        t: float

    def advance(state, output):
        output.scaled, output.factor = state.u * output.factor + 1.0, output.factor + 1
        return dataclasses.replace(state, u=output.scaled, t=state.t + 0.5)

    (advance, calls), state, output, expected = counted(advance), State(x, 0.0), Output(-x, 2.0), HOST
    for factor in (2, 3, 4):
        output.scaled = -x
        state, expected = advance(state, output), expected * factor + 1
        assert state.u is output.scaled
        assert_same(state.u, expected)
    assert (type(state), state.t, output.factor, len(calls)) == (State, 1.5, 5.0, 1)


def test_a_dataclass_that_is_a_model_or_is_captured_or_holds_a_generator_stays_whole(x):
    @dataclasses.dataclass(eq=False)
    class Layer:
        table: Tensor
        rng: Any = None

        @jit
        def forward(self, x):
            return x + prim.cumsum(self.table)

    layer = Layer(x.copy())
    for function, arguments in [
        (layer.forward, (x,)),
        (jit(lambda given, x: given is layer and x + prim.cumsum(given.table)), (layer, x)),
        (jit(lambda given, x: x + prim.cumsum(given.table)), (Layer(x.copy(), np.random.default_rng()), x)),
    ]:
        assert_same(function(*arguments), HOST + HOST.cumsum())
        assert launches(function, *arguments) == 1


@pytest.mark.parametrize("base", [Pair, Output])
def test_what_the_methods_of_an_argument_capture_is_followed(x, base):
    class Gained(base):
        __slots__ = ()

        def gain(self):
            return gain

    function = jit(lambda x, given: x * given.gain() + 1.0)
    for gain in (2.0, 3.0):
        assert_same(function(x, Gained(x, 0.0)), HOST * gain + 1)


def test_host_arrays_are_uploaded_at_each_call():
    function, calls = counted(lambda x: prim.multiply(x, 2.0) + 1.0)
    host = HOST.copy()
    for _ in range(3):
        host += 1
        assert_same(function(host), host * 2 + 1)
    assert len(calls) == 1


def test_host_arrays_that_numpy_works_on_stay_what_they_are(x):
    def write(host):
        host += 1

    with_numpy, write, host = jit(lambda x, host: x * float(np.sqrt(host).max()) + 1.0), jit(write), HOST.copy()
    for turn in range(1, 4):
        write(host)
        np.testing.assert_array_equal(host, HOST + turn)
        assert_close(with_numpy(x, host), HOST * math.sqrt(8 + turn) + 1)


@pytest.mark.opencl
def test_another_librarys_arrays(x):
    @counted
    def update(a, b):
        prim.add(prim.multiply(b, 2.0), 1.0, out=a)
        return a

    update, calls = update
    for turn in range(2):
        a, b = zeros(8).to_pyopencl(), asarray(HOST + turn).to_pyopencl()
        assert update(a, b) is a
        np.testing.assert_array_equal(a.get(), (HOST + turn) * 2 + 1)
    assert len(calls) == 1
    update(b[1:], b[:-1])
    np.testing.assert_array_equal(b.get(), [2, *(HOST[:-1] + 1) * 2 + 1])


def test_a_result_is_never_changed_by_a_later_call(x):
    function = jit(lambda x: (x * 2.0 + 1.0, zeros(8), asarray(HOST)))
    first = function(x)
    for each in function(x):
        each += 1.0
    for got in (first, function(x)):
        for each, expected in zip(got, (HOST * 2 + 1, HOST * 0, HOST), strict=True):
            assert_same(each, expected)


@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_a_float_that_only_enters_arithmetic_causes_no_recording(x, kind):
    function, calls = counted(lambda x, dt: x * (np.sqrt(dt) / 2 + np.float32(1) * dt) + min(dt**2, 100))
    for dt in map(kind, (4, 0.25, 9)):
        assert_close(function(x, dt), HOST * (math.sqrt(dt) / 2 + dt) + dt**2)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "use",
    [
        math.exp,
        round,
        float,
        lambda a: 1 if a > 1 else 2,
        lambda a: len(f"{a}"),
        lambda a: len(json.dumps(a)),
        lambda a: type(a) is float,
        lambda a: {0.5: 1}.get(a, 2),
        lambda a: asarray([a, a])[0].shape == (),
    ],
)
def test_a_float_that_steers_python_is_never_frozen(x, use):
    function = jit(lambda x, a: x * float(use(a)) + a)
    for a in (0.5, 2.25, 0.5, 3.0):
        assert_close(function(x, a), HOST * use(a) + a)


def test_asking_for_the_class_of_something_else_pins_no_number(x):
    def step(pair):
        if not isinstance(pair, Pair):
            raise TypeError(type(pair))
        return type(pair)(pair.first * pair.second + 1.0, None)

    step, calls = counted(step)
    for a in (2.0, 3.0):
        assert_same(step(Pair(x, a)).first, HOST * a + 1)
    assert len(calls) == 1


def test_a_number_that_raised_an_error_which_was_caught_is_never_frozen(x):
    @jit
    def inverse(a):
        try:
            return 1 / a
        except ZeroDivisionError:
            return 0.0

    assert [inverse(a) for a in (0.0, 2.0, 0.0)] == [0, 0.5, 0]
    below = jit(lambda x, a: x < a)
    for a in (1e300, 2.5, 1e300):
        assert_same(below(x, a), HOST.astype(float) < a)


def test_a_spoiled_tensor_spoils_the_results_until_it_is_overwritten(x):
    def spoil():
        require(lambda v: v < 0, x, message="not negative", spoils=[x])
        with pytest.raises(RuntimeError, match="not negative"):
            synchronize()

    @jit
    def reset(x):
        x[...] = 1.0

    for _ in range(2):
        spoil()
        with pytest.raises(RuntimeError, match="not negative"):
            affine(x).numpy()
        reset(x)
        assert_same(affine(x), HOST * 0 + 3)


def test_other_numbers_are_told_apart(x):
    function = jit(lambda a: full(2, a))
    for a in (1, True, 1.0, -0.0, 0.0, 2, math.nan, supported(np.dtype(float)).type(3), 1j, 3):
        assert function(a).numpy().tobytes() == full(2, a).numpy().tobytes()
    with pytest.raises(NumberOverflowError):
        function(2**70)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: dnn.layer_norm(x, eps=a),
        lambda x, a: dnn.attention(*[x.reshape(1, 2, 4)] * 3, scale=a, dropout_p=a, seed=1),
        lambda x, a: prim.leaky_relu(-x, a),
        lambda x, a: fft.fftfreq(8, a),
    ],
)
def test_the_checks_of_operators_pin_no_number(x, function):
    jitted, calls = counted(function)
    for a in (0.5, 0.25):
        assert_close(jitted(x, a), function(x, a).numpy())
    assert len(calls) == 1


def test_an_integer_that_keeps_changing_becomes_a_variable(x):
    function, calls = counted(lambda step, n: prim.random_uniform(n, seed=step + 1, offset=8 * step))
    for step in range(20):
        assert_same(function(step, 8), prim.random_uniform(8, seed=step + 1, offset=8 * step).numpy())
    assert len(calls) == 2
    assert [function(0, n).shape for n in (4, 12, 4, 8)] == [(4,), (12,), (4,), (8,)]
    assert len(calls) == 4


def test_dropout_without_a_seed_never_repeats(rng):
    function, x = jit(lambda x: dnn.attention(x, x, x, dropout_p=0.5)), asarray(normal(rng, 32, 2, 4))
    assert len({function(x).numpy().tobytes() for _ in range(3)}) == 3


def test_each_layout_has_a_recording(x):
    function, calls = counted(lambda x: x * 2.0 + 1.0)
    for _ in range(2):
        for view in (x, x[:4], x[::2], x.astype("float16")):
            assert_same(function(view), view.numpy() * 2 + 1)
    assert len(calls) == 4


def test_a_view_beyond_an_argument_must_lie_in_its_memory(x):
    function = jit(lambda x: x.as_strided((8,), (1,)) * 2.0 + 1.0)
    assert_same(function(x[:4]), HOST * 2 + 1)
    with pytest.raises(ShapeError, match="as_strided"):
        function(asarray(HOST[:4]))


def test_an_operator_whose_kernel_is_given_more_than_its_operand_is_replayed(x):
    function, calls = counted(fft.fft)
    for _ in range(2):
        np.testing.assert_allclose(function(x).numpy(), np.fft.fft(HOST), atol=1e-5)
    assert len(calls) == 1


def test_arguments_are_written_even_if_they_alias():
    def function(a, b):
        a *= 2.0
        return a + b

    jitted = jit(function)
    for cut in [(0, 16), (0, 0), (0, 1), (16, 17), (16, 0), (0, 16)]:
        memories = [asarray(np.arange(32, dtype=np.float32)) for _ in range(2)]
        got, expected = (f(*(m[at : at + 8] for at in cut)) for f, m in zip((jitted, function), memories, strict=True))
        assert_same(got, expected.numpy())
        assert_same(memories[0], memories[1].numpy())


@pytest.mark.host
def test_the_cache_is_bounded(monkeypatch, x):
    monkeypatch.setattr(cache, "MOST_RECORDINGS", 3)
    function, calls = counted(lambda x: x[::-1])
    for n in (1, 2, 3, 1, 4, 1, 3, 2):
        function(x[:n])
    assert len(calls) == 5


@pytest.mark.host
def test_old_copies_of_a_captured_host_array_are_bounded(monkeypatch, runtime, x):
    monkeypatch.setattr(cache, "MOST_BYTES", 5 * HOST.nbytes)
    host, used = HOST.copy(), []
    function = jit(lambda x: x * host + 1.0)
    for _ in range(5):
        host += 1
        assert_same(function(x), HOST * host + 1)
        gc.collect()
        used.append(runtime.stats().bytes_in_use)
    assert used[0] < used[1] == used[-1]


@pytest.mark.host
def test_dropping_the_function_frees_its_memory(runtime, x):
    gc.collect()
    before = runtime.stats().bytes_in_use
    function = jit(lambda x: x * asarray(HOST) + 1.0)
    function(x)
    assert runtime.stats().bytes_in_use > before
    del function
    gc.collect()
    assert runtime.stats().bytes_in_use == before


def _swallowing(x):
    try:
        return x.item()
    except RudaError:
        return 0


@pytest.mark.host
@pytest.mark.parametrize(
    "read", [lambda x: x.item(), lambda x: x.numpy(), lambda x: 1 if x else 0, lambda x: prim.nonzero(x), _swallowing]
)
def test_reading_a_value_is_an_error_at_the_users_line(x, read):
    function = jit(lambda x: read(prim.multiply(x[:1], 2.0)))
    line = read.__code__.co_firstlineno + 2 * (read is _swallowing)
    for given in (x, HOST) * 6:
        with pytest.raises(RudaError, match=rf"test_jit.py:{line}, in .*cannot read"):
            function(given)


def test_what_was_done_before_an_exception_has_happened(x):
    @jit
    def function(x, other):
        x += 1.0
        return x + other

    for turn in (1, 2):
        with pytest.raises(ShapeError, match="do not broadcast"):
            function(x, x[:3])
        assert_same(x, HOST + turn)
    assert_same(function(x, 1.0), HOST + 4)


def test_nesting_and_recursion(x):
    @jit
    def repeated(x, n):
        return repeated(affine(x), n - 1) if n else x

    for n, expected in [(2, HOST * 4 + 3), (1, HOST * 2 + 1), (2, HOST * 4 + 3)]:
        assert_same(repeated(x, n), expected)
    assert launches(repeated, x, 2) == 1


def test_a_users_kernel_is_recorded(x):
    @counted
    def function(x, factor):
        out = empty_like(x)
        tuning.scale.launch(x, out, factor, x.size, grid=x.size, group=1)
        return out * 2.0 + 1.0

    function, calls = function
    for factor in (2.0, 3.0):
        assert_same(function(x, factor), HOST * factor * 2 + 1)
    assert len(calls) == 1


@pytest.mark.threads
def test_threads():
    function = jit(lambda x, a: x * a + 1.0)

    def work(a):
        for n in (8, 4, 8, 6):
            assert_same(function(asarray(HOST[:n]), a), HOST[:n] * a + 1)
            assert_same(asarray(HOST) * a, HOST * a)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, map(float, range(16))))


def test_a_check_of_values_is_made_at_each_call(x):
    @jit
    def function(x):
        require(lambda v: v > 0, x, message="not positive")

    for _ in range(2):
        function(x)
        synchronize()
        function(-x)
        with pytest.raises(RuntimeError, match="not positive"):
            synchronize()


@pytest.mark.host
def test_a_tuner_inside_measures_once_and_its_winner_is_recorded(monkeypatch, tmp_path, runtime, x):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RUDA_AUTOTUNE", "1")
    monkeypatch.setattr(Runtime, "time", staticmethod(tuning.stated_time))
    tuner, before = LocalTuner("inside jit"), runtime.stats().tunings
    candidates = tuning.among(
        tuning.doubling("plain", 0.02), tuning.doubling("fast", 0.01), inputs=lambda x: (x.copy(),)
    )
    function = jit(lambda x: tuner.execute(candidates, x * 2.0 + 1.0))
    for _ in range(2):
        assert_same(function(x), HOST * 4 + 2)
    assert (runtime.stats().tunings - before, tuning.RUNS[-1][0]) == (1, "fast")
    runs = len(tuning.RUNS)
    assert (launches(function, x), len(tuning.RUNS)) == (2, runs)


def test_explain_runs_nothing_and_changes_nothing(runtime, x):
    state = {"t": 0.0}

    @jit
    def step(x, dt):
        x += dt
        state["t"], state["sum"] = state["t"] + dt, prim.sum(prim.cumsum(x))

    before = runtime.stats().launches
    text = step.explain(x, 0.5)
    assert (runtime.stats().launches, state) == (before, {"t": 0.0})
    assert text.startswith("1 launch\n")
    assert "scratch: 0 bytes" in text
    assert text.endswith("not replayed, since it changes state")
    assert_same(x, HOST)
    assert "scratch: 0 " not in jit(lambda x: prim.cumsum(prim.cumsum(prim.cumsum(x)))[0] * 2.0).explain(x)
