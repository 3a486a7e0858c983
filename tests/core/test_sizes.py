import dataclasses
import itertools

import pytest
import torch
from torch.nn import functional as F

from ruda import core
from ruda.core import ConvOptions, ConvTransposeOptions, OptionError, ShapeError

pytestmark = pytest.mark.host
GEOMETRIES = list(itertools.product((1, 2, 3, 4), (1, 2, 3), (0, 1, 2), (1, 2), (1, 2, 5, 8)))


def length(function, *args, **options):
    try:
        return function(*args, **options).shape[-1]
    except RuntimeError:
        return 0


def test_convolution_sizes_are_pytorchs_and_padding_out_restores_the_input():
    for kernel, stride, padding, dilation, size in GEOMETRIES:
        weight, options = torch.ones(1, 1, kernel), {"stride": stride, "padding": padding, "dilation": dilation}
        out = core.conv_output_size(kernel, stride, padding, dilation, size)
        assert out == length(F.conv1d, torch.ones(1, 1, size), weight, **options)
        if out:
            extra = core.calculate_padding_out(kernel, stride, padding, dilation, size, out)
            assert length(F.conv_transpose1d, torch.ones(1, 1, out), weight, output_padding=extra, **options) == size
            assert core.conv_transpose_output_size(kernel, stride, padding, extra, dilation, out) == size


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling_sizes_are_pytorchs(ceil_mode):
    for kernel, stride, padding, dilation, size in (g for g in GEOMETRIES if g[2] <= g[0] // 2):
        x, options = torch.ones(1, 1, 1, size), ((1, kernel), (1, stride), (0, padding), (1, dilation), ceil_mode)
        expected = length(F.max_pool2d, x, *options)
        assert core.pool_output_size(kernel, stride, padding, dilation, size, ceil_mode) == expected


def test_padding_out_refuses_sizes_that_do_not_belong_together():
    with pytest.raises(ShapeError, match="turns size_in=8 into 4, not size_out=2"):
        core.calculate_padding_out(3, 2, 1, 1, 8, 2)


def test_options_are_normalised_frozen_and_hashable():
    options = ConvOptions([2, 1], (1, (0, 3)), 1, 4)
    assert dataclasses.astuple(options) == ((2, 1), ((1, 1), (0, 3)), (1, 1), 4)
    assert {options} == {ConvOptions((2, 1), ((1, 1), (0, 3)), (1, 1), groups=4)}
    assert dataclasses.replace(options, groups=2).groups == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.groups = 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride must be an integer of at least 1, got 0"),
        ({"stride": 1.5}, "stride must be an integer"),
        ({"padding": (1, -1)}, "padding must be an integer of at least 0"),
        ({"padding": [(1, 2, 3)]}, r"an int or \(before, after\)"),
        ({"stride": (1, 1), "dilation": (1, 1, 1)}, "one for each of 3 axes"),
        ({"groups": True}, "groups must be an integer"),
    ],
)
@pytest.mark.parametrize("cls", [ConvOptions, ConvTransposeOptions])
def test_bad_options_are_named(cls, options, message):
    with pytest.raises(OptionError, match=f"{cls.__name__}: .*{message}"):
        cls(**options)


def test_output_padding_must_be_below_the_stride_or_the_dilation():
    assert ConvTransposeOptions(1, 0, 1, 2).output_padding == (1,)
    with pytest.raises(OptionError, match="output_padding"):
        ConvTransposeOptions(stride=2, output_padding=2)


@pytest.mark.parametrize("size", [8.5, -2, "8"])
def test_a_size_must_be_a_whole_number(size):
    with pytest.raises(OptionError, match="conv_output_size: size_in must be an integer"):
        core.conv_output_size(3, 1, 5, 1, size)
    with pytest.raises(OptionError, match="output_padding must be an integer"):
        core.conv_transpose_output_size(3, 1, 0, size, 1, 8)
