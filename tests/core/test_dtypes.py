import itertools

import numpy as np
import pytest
import torch

from ruda import core
from ruda.core import DTypeError, result_type

pytestmark = pytest.mark.host

NAMES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


def operand(name, rank):
    return np.zeros((1,) * rank, name), torch.zeros((1,) * rank, dtype=getattr(torch, name))


def test_promotion_is_pytorchs():
    operands = [operand(name, rank) for name in NAMES for rank in (0, 1)] + [(x, x) for x in (True, 2, 2.0, 2j)]
    for (a, torch_a), (b, torch_b) in itertools.product(operands, repeat=2):
        expected = str(torch.result_type(torch_a, torch_b)).removeprefix("torch.")
        assert result_type(a, b).name == expected.replace("complex32", "complex64").removeprefix(
            "b" * ("32" in expected)
        )


def test_numpy_scalars_are_weak():
    assert result_type(core.float16, np.float64(2)) == core.float16
    assert result_type(core.int8, np.float64(2)) == core.float32
    assert result_type(np.int8, np.int64(2)) == core.int8


def test_wide_unsigned_types_promote_to_what_holds_both():
    assert result_type(core.uint16, core.int16) == core.int32
    assert result_type(core.uint32, core.uint8) == core.uint32
    with pytest.raises(DTypeError, match="no integer type holds both"):
        result_type(core.uint64, core.int8)


@pytest.mark.parametrize("spec", ["U3", np.longdouble, "nonsense", None])
def test_an_unsupported_dtype_is_named(spec):
    with pytest.raises(DTypeError, match="is not supported"):
        result_type(spec)


def test_errors_are_also_the_built_in_ones():
    pairs = [
        (core.ShapeError, ValueError),
        (core.OptionError, ValueError),
        (DTypeError, TypeError),
        (core.OutOfMemoryError, MemoryError),
        (core.ConvSetupError, core.UnsupportedError),
    ]
    assert all(issubclass(error, base) and issubclass(error, core.RudaError) for error, base in pairs)
