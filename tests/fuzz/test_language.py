"""Random programs in the kernel language, run by the device and by plain Python."""

import collections
import linecache
import math

import numpy as np
import pytest

from ruda.kernels import asarray, dsl, empty
from tests.fuzz.programs import SLOTS, Writer, typed_expression, weak_program
from tests.fuzz.trial import INTEGERS
from tests.support.arrays import assert_same
from tests.support.single_precision import supported

pytestmark = pytest.mark.fuzz

IN_PYTHON = {
    "device": lambda function: function,
    "unrolled": range,
    "minimum": min,
    "maximum": max,
    **{name: getattr(math, name) for name in ("floor", "sqrt", "log1p", "tanh")},
    "where": lambda condition, a, b: a if condition else b,
    "RegisterTile": lambda *_: collections.defaultdict(int),
}


@dsl.kernel
def run_each(program, n, m, memory, out):
    i = dsl.global_id()
    out[i] = program(n[i], m[i], memory + SLOTS * i)


@dsl.kernel
def evaluate(expression, u, v, out, lanes):
    i = dsl.global_id() * lanes
    out.store(i, eval(expression, vars(dsl), {"u": u.load(i, lanes), "v": v.load(i, lanes)}))


@dsl.kernel
def run_on_floats(program, x, a: dsl.Value, out):
    i = dsl.global_id()
    out[i] = program(x[i], a, i + 1)


def defined(text, name, names):
    exec(compile(text, name, "exec"), names)
    return names["program"]


def test_a_program_does_what_python_does(trials, monkeypatch):
    for number in trials(12):
        rng, name = np.random.default_rng(number), f"<program {number}>"
        text = Writer(rng).program()
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        (n, m), memory = rng.integers(-20, 20, (2, 64), np.int32), rng.integers(-9, 9, (64, SLOTS), np.int32)
        rows, in_python = memory.tolist(), defined(text, name, dict(IN_PYTHON))
        expected = list(map(in_python, n.tolist(), m.tolist(), rows))
        out, memory, group = empty(64), asarray(memory), (1, 8)[number % 2]
        try:
            program = defined(text, name, {name: getattr(dsl, name) for name in IN_PYTHON})
            run_each.launch(program, asarray(n), asarray(m), memory, out, grid=64 // group, group=group)
            assert (out.numpy().tolist(), memory.numpy().tolist()) == (expected, rows)
        except Exception as error:
            error.add_note(f"--fuzz 1 --fuzz-from {number}\n{text}")
            raise


def test_pythons_floats_have_the_precision_of_the_data(trials, monkeypatch):
    for number in trials(6):
        rng, name = np.random.default_rng(number), f"<floats {number}>"
        text, a = weak_program(rng), float(rng.uniform(0.2, 1.2))
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        x = rng.uniform(0.1, 2, 16).astype(supported(np.dtype("f8" if number % 3 else "f4")))
        in_python, out, group = defined(text, name, dict(IN_PYTHON)), empty(16, x.dtype), (1, 8)[number % 2]
        try:
            program = defined(text, name, {name: getattr(dsl, name) for name in IN_PYTHON})
            run_on_floats.launch(program, asarray(x), a, out, grid=16 // group, group=group)
            expected = [in_python(element, a, i) for i, element in enumerate(x.tolist(), 1)]
            np.testing.assert_allclose(out.numpy(), expected, rtol=50 * np.finfo(x.dtype).eps)
        except Exception as error:
            error.add_note(f"--fuzz 1 --fuzz-from {number}\n{text}")
            raise


def test_integers_of_every_width_do_what_numpys_do(trials):
    for number in trials(12):
        rng = np.random.default_rng(number)
        dtype, first, second = (INTEGERS[i] for i in rng.integers(len(INTEGERS), size=3))
        expression, lanes = str(typed_expression(rng, dtype.name, 4)), int(rng.choice([1, 1, 2, 4, 8, 16]))
        u, v = (rng.integers(0, 256, 128 * each.itemsize, np.uint8).view(each) for each in (first, second))
        out, group = empty(128, dtype), (1, 8)[number % 2]
        try:
            evaluate.launch(expression, asarray(u), asarray(v), out, lanes, grid=128 // lanes // group, group=group)
            assert_same(out, eval(expression, vars(np), {"u": u, "v": v}))
        except Exception as error:
            error.add_note(f"--fuzz 1 --fuzz-from {number}\n{lanes} lanes of {first} and {second}: {expression}")
            raise
