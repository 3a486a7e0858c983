"""What has been released: names, signatures and stored tensors. A later version may add to these, and no more."""

import ast
import dataclasses
import enum
import importlib
import inspect
import pickle
import pkgutil
import re
import typing

import numpy as np
import pytest

from ruda.core import ConvOptions, ConvTransposeOptions, Metadata, RudaError, bfloat16
from ruda.dnn import ConvAlgorithm, Strategy, TileKind
from tests.support.arrays import assert_same
from tests.support.processes import ROOT, python, script

pytestmark = pytest.mark.host
FIXTURES = ROOT / "tests/fixtures"
MODULES = [
    "core",
    "kernels",
    "kernels.dsl",
    "kernels.plan",
    "kernels.skeletons",
    "kernels.tune",
    "prim",
    "dnn",
    "dnn.convolution",
    "fft",
    "array",
    "array.fft",
    "array.lib",
    "array.lib.stride_tricks",
    "array.linalg",
    "array.random",
    "array.special",
    "torch",
]
# For authors of skeletons and of bridges to other libraries, like the modules inside `kernels.skeletons`.
# They are public, but not on record.
LOWER_LEVEL = [
    "core.arguments",
    "core.dtypes",
    "core.metadata",
    "core.numbers",
    "core.pickling",
    "kernels.check",
    "kernels.dsl.arguments",
    "kernels.dsl.complex",
    "kernels.dsl.intrinsics",
    "kernels.dsl.ptx",
    "kernels.dsl.teams",
    "kernels.elementwise",
    "kernels.graph",
    "kernels.storage",
    "prim.sampling",
]


def signature(function):
    """Without annotations, but with the fields of a named tuple that it returns."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    returned = found.return_annotation
    if isinstance(returned, str):
        returned = getattr(function, "__globals__", {}).get(returned)
    fields = f" -> ({', '.join(returned._fields)})" if hasattr(returned, "_fields") else ""
    return re.sub(r" at 0x\w+", "", f"{found.replace(parameters=bare, return_annotation=found.empty)}{fields}")


def members(name, cls):
    if issubclass(cls, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
    elif issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
    else:
        is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
        # Of the others, only these are made by calling the class.
        yield name + signature(cls) * (is_record or cls.__name__ in ("LocalTuner", "RegisterTile", "Runtime"))
        own = {
            key: x for base in cls.__mro__[::-1] if base.__module__.startswith("ruda") for key, x in vars(base).items()
        }
        for key in sorted(own.keys() - set(inspect.signature(cls).parameters if is_record else ())):
            if not key.startswith("_") or key in getattr(cls, "__abstractmethods__", ()) or key == "__call__":
                member = getattr(cls, key)
                yield f"{name}.{key}{signature(member) if callable(member) else ''}"


def surface(package):
    module = importlib.import_module(f"ruda.{package}")
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if isinstance(thing, np.dtype):
            yield f"{package}.{name} = {thing}"
        elif inspect.isclass(thing) and issubclass(thing, np.generic):
            yield f"{package}.{name} = {thing.__name__}"
        elif inspect.isclass(thing) and thing is not typing.Any:
            yield from members(f"{package}.{name}", thing)
        else:
            yield f"{package}.{name}{signature(thing) if callable(thing) and not typing.get_origin(thing) else ''}"


def test_the_signatures_are_those_on_record():
    """After adding a name or a keyword, add it to the record. A line there may never lose anything."""
    # Importing ruda.torch changes PyTorch for the whole process.
    found = [line for package in MODULES[:-1] for line in surface(package)]
    found.append(script("from tests.test_surface import surface; print(*surface('torch'), sep='\\n')"))
    assert "\n".join(found).splitlines() == (FIXTURES / "surface.txt").read_text().splitlines()


def test_nothing_else_is_public():
    def walk(package):
        if package in LOWER_LEVEL:
            return [package]
        module = importlib.import_module(f"ruda.{package}")
        inside = pkgutil.iter_modules(getattr(module, "__path__", []))
        children = {found.name for found in inside if not found.name.startswith("_")}
        visible = {name for name in dir(module) if not name.startswith("_") or name in module.__all__}
        assert visible - children == set(module.__all__) - children
        below = [] if package == "kernels.skeletons" else [walk(f"{package}.{child}") for child in children]
        return [package, *(each for found in below for each in found)]

    found = [each for package in ("core", "kernels", "prim", "dnn", "fft", "array") for each in walk(package)]
    assert sorted(found) == sorted(MODULES[:-1] + LOWER_LEVEL)


def test_no_distribution_imports_a_private_name_from_another():
    """import-linter sees only modules."""
    crossing = [
        f"{path.name}: {node.module}.{alias.name}"
        for part in (ROOT / "packages").iterdir()
        for path in part.glob("src/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("ruda.")
        and node.module.split(".")[1] != part.name
        for alias in node.names
    ]
    assert len(crossing) > 1000
    assert not [each for each in crossing if re.search(r"\._(?!_version__)", each)]


def test_an_operator_is_loaded_at_its_first_use_from_any_thread():
    found = script("""
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from ruda import dnn, prim
        loaded = lambda: [name in sys.modules for name in ("ruda.dnn._matmul", "ruda.dnn._ctc", "ruda.prim._sorting")]
        print(*loaded())
        dnn.matmul
        print(*loaded())
        names = [(package, name) for package in (dnn, dnn.convolution, prim) for name in package.__all__]
        print(all(ThreadPoolExecutor(8).map(lambda each: getattr(*each) is not None, names)), hasattr(dnn, "conv4d"))
        print(*loaded())
    """)
    assert found.splitlines() == ["False False False", "True False False", "True False", "True True True"]


@pytest.mark.parametrize(
    "package", [name for name in MODULES if name not in ("core", "kernels.dsl", "kernels.tune", "torch")]
)
def test_every_public_function_has_a_docstring(package):
    module = importlib.import_module(f"ruda.{package}")
    things = {name: getattr(module, name) for name in module.__all__}
    assert not [name for name, thing in things.items() if thing is not None and not inspect.getdoc(thing)]


@pytest.mark.float64
def test_tensors_that_were_pickled_in_format_1_load():
    stored = pickle.loads((FIXTURES / "format_1.pickle").read_bytes())
    counting = np.arange(24).reshape(2, 3, 4)
    assert len(stored["every dtype"]) == 15
    for name, tensor in stored["every dtype"].items():
        assert_same(tensor, (counting * (1 - 2j) if "complex" in name else counting).astype(name))
    assert_same(stored["channels last"], counting.astype(np.float32))
    assert stored["channels last"].strides == (12, 1, 3)
    assert_same(stored["view"], counting[::-1, 1:, ::3])
    assert_same(stored["scalar"], np.array(-0.5, np.float32))
    assert_same(stored["empty"], np.empty((2, 0), np.int8))
    assert_same(stored["special"], np.array([np.nan, np.inf, -np.inf, 1e-40], np.float32))
    assert stored["options"] == [
        ConvOptions((2, 1), ((0, 1), (2, 2)), (1, 1), 4),
        ConvTransposeOptions((2,), (1,), (1,), (1,), 1),
        Strategy(ConvAlgorithm.SIMPLE_ASYNC_CYCLIC, TileKind.MMA),
    ]


def test_results_and_options_that_were_pickled_by_the_first_release_load():
    """The fixture has a pickle for each class. A result's tensors count its fields from 0."""
    stored = {name: pickle.loads(x) for name, x in pickle.loads((FIXTURES / "results_1.pickle").read_bytes()).items()}
    for enumeration in (ConvAlgorithm, TileKind):
        assert {type(member) for member in stored.pop(enumeration.__name__)} == {enumeration}
    assert [type(x).__name__ for x in stored.values()] == list(stored)
    assert stored.pop("Metadata") == Metadata((2, 3), (1, 2), 4, bfloat16)
    results = [x for x in stored.values() if isinstance(x, tuple)]
    assert len(results) == 13
    for result in results:
        assert [field.item() for field in result] == list(range(len(result._fields)))
    for record in filter(dataclasses.is_dataclass, stored.values()):
        assert dataclasses.replace(record) == record


@pytest.mark.parametrize("name", ["Metadata", "Strategy", "PReLUGradients", "TopK", "AlphaBeta"])
def test_an_old_pickle_loads_before_ruda_is_imported(name):
    code = "import pickle, sys; pickle.loads(pickle.load(open(sys.argv[1], 'rb'))[sys.argv[2]])"
    run = python("-c", code, str(FIXTURES / "results_1.pickle"), name)
    assert run.returncode == 0, run.stderr


def test_a_pickle_of_a_later_format_says_to_upgrade():
    stored = b"cruda.kernels._pickling\nload\n(I1\nVint16\n(I1\nI2\nt(I1\nI0\ntC\x04\x07\x00\xff\xfftR."
    assert_same(pickle.loads(stored), np.array([[7, -1]], np.int16))
    with pytest.raises(RudaError, match="by a newer ruda"):
        pickle.loads(stored.replace(b"(I1\nV", b"(I2\nV"))
