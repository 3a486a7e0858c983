"""What convolutions tell a graph: which layouts they are fastest in, and that they can pad for themselves.

In a graph, images become channels-last from the first layer with 8 or more output channels. Steady weights are packed
once, and Winograd's spectra of them take up to 5.2 times their own memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import ConvOptions, Metadata
from ruda.core.metadata import channels_last_order
from ruda.dnn.convolution._geometry import Given, resolve_options, taken_apart
from ruda.dnn.convolution._plan import has_narrow_groups
from ruda.kernels import Runtime, Traits

_Arguments = Mapping[str, Any]
# Fewer channels than this do not fill a vector.
_LEAST_CHANNELS = 8
# Rows this long do, and then a pointwise layer or one with narrow groups is about as fast on planes.
_LONG_ROW = 32


def _suits_channels_last(runtime: Runtime, source: Metadata, outputs: int, weight: Metadata) -> bool:
    """For a correlation from `source` to so many channels, whose `weight` is in either direction.

    An image without a batch axis keeps its order.
    """
    if source.ndim != weight.ndim:
        return False
    inputs, taps = source.shape[1], math.prod(weight.shape[2:])
    if outputs < _LEAST_CHANNELS or not weight.size or not inputs:
        return False
    groups = inputs * outputs * taps // weight.size
    is_narrow = has_narrow_groups(runtime, (groups, outputs // groups, inputs // groups), source.dtype)
    return source.shape[-1] < _LONG_ROW or not (is_narrow or taps == 1)


def _orders(arguments: _Arguments, *names: str) -> dict[str, Sequence[int]]:
    """An image of few channels is read about as fast in any order, and is slow to transpose."""
    images = {name: arguments[name] for name in names}
    planar = {name: x for name, x in images.items() if x.strides[1] != 1 and x.shape[1] >= _LEAST_CHANNELS}
    return {name: channels_last_order(x.ndim) for name, x in planar.items()}


@dataclass(frozen=True)
class _Forward:
    """`layer` gives the weight's layout and the options from a call's arguments. `replaced` puts other options in."""

    layer: Callable[[_Arguments], tuple[Metadata, Given]]
    replaced: Callable[[_Arguments, Given], Given]

    def _suits(self, runtime: Runtime, arguments: _Arguments) -> bool:
        x, (weight, _) = arguments["x"], self.layer(arguments)
        outputs = weight.shape[0]
        if arguments.get("transposed"):
            outputs = weight.shape[1] * taken_apart("", arguments["given"], transposed=True)[1][-1]
        return _suits_channels_last(runtime, x, outputs, weight)

    def orders(self, runtime: Runtime, arguments: _Arguments) -> dict[str, Sequence[int]]:
        return _orders(arguments, "x") if self._suits(runtime, arguments) else {}

    def options(self, runtime: Runtime, arguments: _Arguments) -> dict[str, Any]:
        return {"channels_last": True} if self._suits(runtime, arguments) else {}

    def with_padding(self, arguments: _Arguments, name: str, widths: Sequence[tuple[int, int]]) -> _Arguments | None:
        weight, given = self.layer(arguments)
        first = len(widths) - (weight.ndim - 2)
        if name != "x" or arguments.get("transposed") or any(map(any, widths[:first])):
            return None
        old = resolve_options("", weight.ndim - 2, weight, None, *taken_apart("", given)[1])
        padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(old.padding, widths[first:], strict=True))
        new = None, ConvOptions(old.stride, padding, old.dilation, old.groups), *given[-2:]
        return {"given": self.replaced(arguments, new)}

    def traits(self) -> Traits:
        return Traits(orders=self.orders, options=self.options, with_padding=self.with_padding)


def _suits_gradients(runtime: Runtime, arguments: _Arguments) -> bool:
    return _suits_channels_last(runtime, arguments["x"], arguments["grad"].shape[1], arguments["weight"])


def _x_backward_options(runtime: Runtime, arguments: _Arguments) -> dict[str, Any]:
    suits = _suits_gradients(runtime, arguments) and arguments["x"].shape[1] >= _LEAST_CHANNELS
    return {"channels_last": True} if suits else {}


def _gradient_orders(*names: str) -> Callable[[Runtime, _Arguments], dict[str, Sequence[int]]]:
    return lambda runtime, arguments: _orders(arguments, *names) if _suits_gradients(runtime, arguments) else {}


FORWARD = _Forward(lambda call: (call["weight"], call["given"]), lambda _, given: given).traits()
# A prepared convolution's options begin with the layout that its weight had.
PREPARED = _Forward(
    lambda call: (call["given"][0], call["given"][1:]), lambda call, given: (call["given"][0], *given)
).traits()
X_BACKWARD = Traits(orders=_gradient_orders("grad"), options=_x_backward_options)
WEIGHT_BACKWARD = Traits(orders=_gradient_orders("x", "grad"))
