"""Parallel primitives. Where the docs are silent, they behave like NumPy's."""

from ruda.prim._activations import gelu, relu, sigmoid, silu, tanh

__all__ = ["gelu", "relu", "sigmoid", "silu", "tanh"]
