"""Counting what a jitted function does."""

from ruda.kernels import get_runtime


def launches(function, *args, **kwargs):
    """How many kernels a warm call launches."""
    function(*args, **kwargs)
    before = get_runtime().stats().launches
    function(*args, **kwargs)
    return get_runtime().stats().launches - before


def fused(function, *args, **kwargs):
    """For each launch of a warm call, the operators that it does."""
    lines = [line.split(None, 2) for line in function.explain(*args, **kwargs).splitlines() if line.startswith(" ")]
    return [names.split(" + ") for *_, names in lines]
