import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ruda import prim
from ruda.core import KernelError, OptionError, OutOfMemoryError, UnsupportedError
from ruda.core.dtypes import bfloat16
from ruda.kernels import Runtime, asarray, empty_like, get_runtime, operator, tune
from ruda.kernels._runtime import cache
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import emit_map
from ruda.kernels.tune import Choice, LocalTuner, Tunable, TunableSet, _race, _trust, _tuner, is_trusted, select
from ruda.kernels.tune._agreement import disagreement
from tests.support.processes import ROOT, python, ruda, script
from tests.support.runtimes import twin
from tests.support.tuning import RUNS, among, doubling, random_like, slow_and_fast, stated_time

# Taken before the suite replaces it with one that fills new memory with NaN.
ALLOCATE = Runtime._new_storage


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    """An empty store, stated times, and memory that keeps what was last in it."""
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("RUDA_AUTOTUNE", raising=False)
    monkeypatch.setattr(Runtime, "time", staticmethod(stated_time))
    monkeypatch.setattr(Runtime, "_new_storage", ALLOCATE)
    RUNS.clear()
    return tmp_path / "tuning"


def ramp(size=8):
    return asarray(np.arange(size, dtype=np.float32))


def choice(tunables, *args, tuner=None, tune=None):
    return (tuner or LocalTuner("double")).select(get_runtime(), tunables, *(args or [ramp()]), tune=tune).name


def ran():
    return [name for name, _ in RUNS]


def forbidden(*_):
    raise AssertionError("this must not be called")


def test_the_exports():
    assert sorted(tune.__all__) == sorted(
        ["LocalTuner", "Tunable", "TunableSet", "Choice", "Emit", "select", "is_trusted", "layout_class", "size_class"]
    )


def test_the_fastest_wins_and_is_tuned_once(runtime, caplog):
    tuner, before = LocalTuner("double"), runtime.stats().tunings
    with caplog.at_level(logging.DEBUG, "ruda"):
        for _ in range(2):
            assert tuner.execute(slow_and_fast(), ramp(), tune=True).numpy().tolist() == list(range(0, 16, 2))
    assert ran()[-2:] == ["fast", "fast"]
    assert runtime.stats().tunings == before + 1
    assert "tuned to fast (fast 10 ms, plain 20 ms)" in caplog.text


@pytest.mark.parametrize(("seconds", "winner"), [(0.98, "plain"), (0.96, "other")])
def test_the_plain_candidate_keeps_its_place_within_noise(seconds, winner):
    assert choice(among(doubling("plain", 1), doubling("other", seconds)), tune=True) == winner


def test_rounds_are_interleaved_and_clear_losers_drop_out():
    choice(among(doubling("plain", 1), doubling("close", 0.95), doubling("hopeless", 9)), tune=True)
    assert ran().count("hopeless") == 2
    assert ran()[6:10] == ["close", "plain", "plain", "close"]


def test_short_calls_are_repeated_and_compared_per_call():
    assert choice(among(doubling("plain", 0.005), doubling("short", 0.0005)), tune=True) == "short"
    assert ran().count("short") > 10


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"factor": 2.001}, "relative error"), ({"factor": np.nan}, "NaN"), ({"unwritten": 1}, "not written")],
)
def test_a_wrong_candidate_is_never_timed(fault, message, caplog):
    assert choice(among(doubling("plain", 3), doubling("wrong", 1, **fault), doubling("ok", 2)), tune=True) == "ok"
    assert ran().count("wrong") == 1
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert re.search(f"wrong disagrees with plain.*{message}", record.getMessage())


def test_a_set_may_allow_more_error():
    assert choice(among(doubling("plain", 2), doubling("rough", 1, factor=2.001), tolerance=1e-3), tune=True) == "rough"


@pytest.mark.parametrize("into", ["the pool", "a trial input"])
def test_a_candidate_that_writes_nothing_cannot_pass_on_an_earlier_result(into):
    args = [ramp()] if into == "the pool" else [ramp(), ramp()]
    tunables = among(
        doubling("plain", 2),
        doubling("idle", 1, unwritten=8),
        inputs=lambda x, *rest: (*random_like(x), *map(empty_like, rest)),
    )
    assert choice(tunables, *args, tune=True) == "plain"


def test_work_in_place_is_checked_from_the_same_start_and_spares_the_callers_tensor():
    def in_place(candidate, returns):
        return Tunable(candidate.name, lambda x: [candidate.run(x, x), None][not returns])

    for returns in (True, False):
        candidates = doubling("plain", 3), doubling("idle", 1, unwritten=8), doubling("fast", 2)
        x = ramp()
        LocalTuner(f"{returns}").execute(among(*[in_place(entry, returns) for entry in candidates]), x, tune=True)
        assert ran()[-1] == "fast"
        assert x.numpy().tolist() == list(range(0, 16, 2))


def test_an_output_that_outlives_the_trials_is_refused():
    kept = ramp()
    tunables = among(Tunable("plain", lambda x: doubling("plain", 1).run(x, kept)), Tunable("idle", lambda x: kept))
    with pytest.raises(OptionError, match="plain must return tensors that it or `inputs` allocated"):
        choice(tunables, tune=True)


def test_nothing_is_stored_without_a_usable_reference(store, caplog):
    assert choice(among(doubling("plain", 2, unwritten=1), doubling("fast", 1)), tune=True) == "plain"
    assert "not tuned" in caplog.text
    assert not store.exists()


@pytest.mark.host
@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [("f8", 1e-12, 1e-10), ("f4", 1e-5, 1e-4), ("c8", 1e-5, 1e-4), ("f2", 1e-3, 4e-3), (bfloat16, 8e-3, 3e-2)],
)
def test_the_tolerance_follows_the_dtype(dtype, near, far):
    def complaint(*values):
        return disagreement([np.array(values, dtype)], [np.array([1, -np.inf], dtype)], None)

    assert not complaint(1 + near, -np.inf)
    assert all([complaint(1 + far, -np.inf), complaint(1, np.inf), complaint(1, 0), complaint(1)])


@pytest.mark.host
def test_integers_are_exact_and_extreme_floats_are_still_compared():
    for got, wanted in [(2**62 + 1, 2**62), (2e300, 1e300), (2e-300, 1e-300), (1e-30, 0.0)]:
        assert disagreement([np.array(got)], [np.array(wanted)], 0.5)
        assert not disagreement([np.array(wanted)], [np.array(wanted)], 0)


@pytest.mark.parametrize("error", [UnsupportedError, KernelError, OutOfMemoryError])
def test_a_candidate_that_refuses_in_a_trial_is_passed_over(error):
    def refuse():
        raise error("no")

    candidates = doubling("a", 1, first=refuse), doubling("b", 3), doubling("c", 1, first=refuse), doubling("d", 2)
    assert choice(among(*candidates), tune=True) == "d"


def test_any_other_error_reaches_the_caller_and_tuning_can_be_tried_again(runtime):
    tuner = LocalTuner("double")
    with pytest.raises(ZeroDivisionError):
        choice(among(doubling("plain", 2), doubling("bug", 1, first=lambda: 1 / 0)), tuner=tuner, tune=True)
    assert "_new_storage" not in vars(runtime)
    assert choice(slow_and_fast(), tuner=tuner, tune=True) == "fast"


def test_a_winner_that_is_invalid_for_a_neighbouring_problem_is_not_used():
    tuner = LocalTuner("double")
    assert choice(slow_and_fast(), ramp(8), tuner=tuner, tune=True) == "fast"
    for asked in (tuner, LocalTuner("double")):
        assert choice(slow_and_fast(), ramp(7), tuner=asked, tune=True) == "plain"
        assert choice(slow_and_fast(), ramp(8), tuner=asked) == "fast"


def test_a_winner_that_is_not_offered_is_not_used_and_arguments_need_not_be_tensors():
    def candidates(size):
        return [doubling("plain", 2), doubling("fast", 1)][: size - 6]

    tunables = TunableSet(lambda size: None, lambda size: (ramp(size),), candidates)
    assert [choice(tunables, size, tune=True) for size in (7, 8, 7)] == ["plain", "fast", "plain"]


def test_no_candidate_is_started_once_the_time_is_spent(monkeypatch):
    monkeypatch.setattr(_race, "monotonic", lambda: sum(seconds for _, seconds in RUNS))
    tunables = among(doubling("plain", 3), doubling("second", 2), doubling("late", 1))
    assert choice(tunables, tuner=LocalTuner("double", seconds=9), tune=True) == "second"
    assert sorted(ran()) == 3 * ["plain"] + 3 * ["second"]


def test_the_untuned_path_runs_nothing_and_leaves_no_file(store, monkeypatch):
    monkeypatch.setattr(_tuner, "source_hash", forbidden)
    assert choice(among(Tunable("plain", forbidden), Tunable("other", forbidden), inputs=forbidden)) == "plain"
    assert not store.exists()


def test_the_values_of_the_variable(monkeypatch):
    monkeypatch.setenv("RUDA_AUTOTUNE", "")
    assert choice(slow_and_fast()) == "plain"
    monkeypatch.setenv("RUDA_AUTOTUNE", "1")
    assert (choice(slow_and_fast(), tune=False), choice(slow_and_fast())) == ("plain", "fast")
    monkeypatch.delenv("RUDA_AUTOTUNE")
    assert choice(slow_and_fast()) == "fast"
    monkeypatch.setenv("RUDA_AUTOTUNE", "yes")
    with pytest.raises(OptionError, match=r"RUDA_AUTOTUNE must be .* got 'yes'"):
        choice(slow_and_fast())
    monkeypatch.setenv("RUDA_AUTOTUNE", "0")
    assert choice(slow_and_fast(), tune=True) == "fast"
    x = ramp()
    monkeypatch.setattr(cache, "load", forbidden)
    assert choice(slow_and_fast(), x) == "plain"


def test_an_answer_and_its_plans_change_only_when_tuning_is_asked_for():
    tuner, planned = LocalTuner("double"), []

    @operator
    def chosen(plan: Builder) -> None:
        planned.append(choice(slow_and_fast(), tuner=tuner))

    chosen()
    assert choice(slow_and_fast(), tuner=LocalTuner("double"), tune=True) == "fast"
    chosen()
    assert planned == ["plain"]
    assert choice(slow_and_fast(), tuner=tuner) == "plain"
    RUNS.clear()
    assert choice(slow_and_fast(), tuner=tuner, tune=True) == "fast"
    chosen()
    # Each candidate runs once, to show its kernels, and none is timed.
    assert (planned, ran()) == (["plain", "fast"], ["plain", "fast"])


def test_a_winner_belongs_to_its_schedule_limits_and_version(runtime, monkeypatch):
    tuner = LocalTuner("double")
    choice(slow_and_fast(), tuner=tuner, tune=True)
    schedule = "gpu" if runtime.schedule == "cpu" else "cpu"
    others = twin(runtime), twin(runtime, schedule), twin(runtime, local_bytes=1024)
    assert [tuner.select(other, slow_and_fast(), ramp()).name for other in others] == ["fast", "plain", "plain"]
    monkeypatch.setattr(_tuner, "source_hash", lambda *_: "newer")
    assert choice(slow_and_fast()) == "plain"


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", b"\xff", b"[]", b'{"problem": [1]}'])
def test_a_damaged_or_foreign_entry_is_tuned_again(store, damage):
    choice(slow_and_fast(), tune=True)
    (path,) = store.iterdir()
    data = path.read_bytes()
    if isinstance(damage, bytes):
        cache.store(path.stem, damage, cache.WINNERS)
    else:
        path.write_bytes({"empty": b"", "cut": data[:-9], "flipped": data.replace(b"0.01", b"0.03")}[damage])
    assert [choice(slow_and_fast(), tune=asked) for asked in (None, True, None)] == ["plain", "fast", "fast"]


@pytest.mark.parametrize("obstacle", ["read-only", "a file"])
def test_a_store_that_cannot_be_written_still_tunes_once(store, runtime, obstacle):
    store.mkdir(mode=0o555) if obstacle == "read-only" else store.touch()
    tuner, before = LocalTuner("double"), runtime.stats().tunings
    assert [choice(slow_and_fast(), tuner=tuner, tune=asked) for asked in (True, True, None)] == 3 * ["fast"]
    assert runtime.stats().tunings == before + 1


def test_a_candidate_may_call_tuned_operators_even_its_own(runtime, monkeypatch):
    monkeypatch.setenv("RUDA_AUTOTUNE", "1")
    inner, outer, before = LocalTuner("inner"), LocalTuner("outer"), runtime.stats().tunings
    nested = Tunable("nested", lambda x: inner.execute(slow_and_fast(), x))
    tunables = among(doubling("plain", 1), Tunable("again", lambda x: outer.execute(tunables, x)), nested)
    assert choice(tunables, tuner=outer) == "nested"
    assert runtime.stats().tunings == before + 2


@pytest.mark.threads
def test_threads_share_one_tuning(runtime):
    tuner, before, start = LocalTuner("double"), runtime.stats().tunings, threading.Barrier(4)

    def ask(x):
        start.wait()
        return choice(slow_and_fast(), x, tuner=tuner, tune=True)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, 4 * [ramp()])) == 4 * ["fast"]
    assert runtime.stats().tunings == before + 1


@pytest.mark.host
@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (OptionError, "seconds must be", lambda: LocalTuner("t", seconds=0)),
        (OptionError, "run must be a function", lambda: Tunable("a", None)),
        (OptionError, "a name of its own", lambda: among(doubling("a", 1), doubling("a", 2))),
        (OptionError, "sequence of Tunable", lambda: among(print)),
        (OptionError, "tolerance must be", lambda: among(tolerance=-1)),
        (OptionError, "must be a TunableSet", lambda: choice([doubling("a", 1)])),
        (OptionError, "tune must be", lambda: choice(slow_and_fast(), tune="no")),
        (OptionError, "but it has 0.5", lambda: choice(TunableSet(lambda x: (1, 0.5), random_like, []))),
        (OptionError, "a tuple", lambda: choice(among(*slow_and_fast().candidates, inputs=empty_like), tune=True)),
        (UnsupportedError, "no candidate accepts", lambda: choice(among(doubling("a", 1, accepts=lambda x: False)))),
    ],
)
def test_mistakes_are_named(error, message, action):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.host
def test_a_second_process_uses_the_winner_and_the_command_line_shows_and_clears_it(store, runtime):
    code = """
        from ruda.kernels.tune import LocalTuner
        from tests.support.tuning import slow_and_fast
        x = rk.empty(8)
        print(LocalTuner("double").select(x.runtime, slow_and_fast(), x).name, x.runtime.stats().tunings)
    """
    choice(slow_and_fast(), tune=True)
    (path,) = store.iterdir()
    path.with_stem(f"{path.stem}-killed").write_bytes(path.read_bytes()[:50])
    assert script(code, RUDA_AUTOTUNE=1) == "fast 0"
    shown = ruda("cache", "show").stdout
    assert f"double on opencl {runtime.device.name}" in shown
    assert "('double', 3, float32): fast\n    fast 10 ms, plain 20 ms" in shown
    assert ruda("cache", "clear").returncode == 0
    assert not list(store.iterdir())


USER = """
import functools, types
from ruda.kernels import empty_like
from ruda.kernels.dsl import device, global_id, kernel
from tests.support.tuning import RUNS, Tunable, among

SHIFT = 1

@device
def twice(value):
    return value + value

@kernel
def first(x, out):
    if global_id() == 0:
        out[0] = twice(x[0]) + SHIFT

kernels = types.ModuleType("kernels")
kernels.first = first

def run(x, seconds):
    RUNS.append(("any", seconds))
    out = empty_like(x)
    kernels.first.launch(x, out, grid=1, group=1)
    return out

tunables = among(Tunable("plain", functools.partial(run, seconds=9)), Tunable("fast", lambda x: run(x, 1)))
"""


@pytest.mark.host
def test_editing_a_candidates_kernel_discards_the_winner(tmp_path):
    def answer(source, number, tune=None):
        path, scope = tmp_path / f"user{number}.py", {"__name__": "user"}
        path.write_text(source)
        exec(compile(source, path, "exec"), scope)
        return choice(scope["tunables"], ramp(1), tune=tune)

    assert answer(USER, 0, tune=True) == "fast"
    assert answer(f"# Only moved.\n{USER}", 1) == "fast"
    edits = [("value + value", "2 * value"), ("+ SHIFT", "- SHIFT"), ("SHIFT = 1", "SHIFT = 2"), ("group=1", "group=2")]
    assert [answer(USER.replace(*edit), number) for number, edit in enumerate(edits, 2)] == 4 * ["plain"]


@pytest.mark.host
def test_editing_a_fused_formula_discards_the_winner():
    def answer(formula, tune=None):
        plain, fast = slow_and_fast().candidates
        fused = prim.elementwise(formula)
        return choice(among(plain, Tunable("fast", lambda x: (fast.run(x), fused(x))[1])), tune=tune)

    assert [answer(lambda a: a * 2, True), answer(lambda a: a * 2), answer(lambda a: a * 3)] == [
        "fast",
        "fast",
        "plain",
    ]


def doubled(x, tuner, formulas, tolerance=None, tune=None):
    """The name that `select` gives among maps of these formulas, and the result."""
    names = []

    @operator
    def double(plan: Builder, x: Ref) -> Ref:
        out = plan.empty_like(x)
        ways = {name: lambda plan, f=formula: emit_map(plan, f, out, [x]) for name, formula in formulas.items()}
        names.append(select(plan, tuner, "any", Choice(ways, [x], [out], tolerance), tune=tune))
        return out

    assert double(x).numpy().tolist() == (2 * x.numpy()).tolist()
    return names[0]


WAYS = {"sum": lambda v: v + v, "product": lambda v: v * 2}


@pytest.fixture
def product_wins(monkeypatch):
    monkeypatch.setattr(_race.Trial, "seconds", lambda _, candidate, calls: 1 + (candidate.name != "product"))


@pytest.mark.usefixtures("product_wins")
def test_a_plans_winner_holds_while_its_kernels_its_rivals_names_and_the_tolerance_do(runtime):
    x = ramp()
    assert doubled(x, LocalTuner("maps"), WAYS, tune=True) == "product"
    before = runtime.stats().launches
    assert doubled(x, LocalTuner("maps"), {**WAYS, "sum": forbidden}) == "product"
    assert runtime.stats().launches == before + 1
    assert doubled(x, LocalTuner("maps"), {**WAYS, "product": lambda v: v * 4 / 2}) == "sum"
    assert doubled(x, LocalTuner("maps"), {**WAYS, "more": forbidden}) == "sum"
    assert doubled(x, LocalTuner("maps"), WAYS, tolerance=0.5) == "sum"


@pytest.mark.usefixtures("product_wins")
def test_a_winner_is_stored_for_every_kernel_that_its_key_has_had():
    tuner, strided = LocalTuner("maps"), ramp()[::2]
    assert [doubled(x, tuner, WAYS, tune=True) for x in (ramp(), strided)] == 2 * ["product"]
    assert [doubled(x, LocalTuner("maps"), WAYS) for x in (strided, ramp())] == 2 * ["product"]


def test_a_verdict_holds_while_the_kernel_is_unchanged(runtime, monkeypatch):
    def verdict(formula):
        monkeypatch.setattr(_trust, "_faults", {})
        plan, before = Builder(runtime, "double"), runtime.stats().launches
        x, out = (Ref.new(ramp().layout) for _ in range(2))
        ways = {"plain": WAYS["sum"], "special": formula}
        trial = Choice({name: lambda plan, f=f: emit_map(plan, f, out, [x]) for name, f in ways.items()}, [x], [out])
        return is_trusted(plan, trial), runtime.stats().launches > before

    assert [verdict(WAYS["product"]) for _ in range(2)] == [(True, True), (True, False)]
    for is_tried in (True, False):
        with pytest.warns(RuntimeWarning, match="special failed its check"):
            assert verdict(lambda v: v * 3) == (False, is_tried)


@pytest.mark.host
def test_the_example_in_the_guide_tunes_with_real_timings_and_only_once(tmp_path):
    example, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/users/tuning.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(f"{example}print(x.runtime.stats().tunings)")
    first, second = (python(tmp_path / "example.py") for _ in range(2))
    assert (first.returncode, first.stderr) == (0, "")
    winner, tunings = first.stdout.split()
    assert (tunings, second.stdout.split()) == ("1", [winner, "0"])
