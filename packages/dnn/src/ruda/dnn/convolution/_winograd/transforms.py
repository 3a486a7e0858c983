"""The three linear maps along one axis, from the Toom-Cook construction.

The points are 0, pairs of opposite sign, and infinity. A pair shares the sums of its even and its odd terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from ruda.kernels.dsl import Value

# For tiles of 4, these lose about a third as much to rounding as the usual 1 and 2.
_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}


def _combine(weights: Sequence[float], values: Sequence[Value]) -> Value:
    """A term with a weight of 1 goes first, so that each of the others is one multiply-add."""
    terms = sorted(((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else float(terms[0][0]) * terms[0][1]
    for weight, value in terms[1:]:
        total = total + value if weight == 1 else total - value if weight == -1 else total + float(weight) * value
    return total


def _at_both_signs(point: float, even: Value, odd: Value) -> list[Value]:
    return [_combine((1, sign * point), (even, odd)) for sign in (1, -1)]


def _coefficients(polynomial: Polynomial) -> list[float]:
    return list(map(float, polynomial.coef))


class Transform(NamedTuple):
    """For tiles of `outputs`. Along an axis with one tap, that is 1 and every map is the identity."""

    outputs: int

    @property
    def taps(self) -> int:
        return 1 if self.outputs == 1 else 3

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def pairs(self) -> int:
        """The outputs are checked two at a time, or one if that is all."""
        return max(self.outputs // 2, 1)

    def _vanishing(self, but: float = 0) -> Polynomial:
        """In the square of the variable: the polynomial that is zero at each pair, or at all but one."""
        product = Polynomial([1.0])
        for point in _PAIRS[self.outputs]:
            product *= Polynomial([1.0] if point == but else [-(point**2), 1.0])
        return product

    def of_inputs(self, inputs: Sequence[Value]) -> list[Value]:
        if self.outputs == 1:
            return list(inputs)
        everywhere = _coefficients(self._vanishing())
        spectrum = [_combine(everywhere, inputs[0::2])]
        for point in _PAIRS[self.outputs]:
            others = _coefficients(self._vanishing(but=point))
            spectrum += _at_both_signs(point, _combine(others, inputs[2::2]), _combine(others, inputs[1:-1:2]))
        return [*spectrum, _combine(everywhere, inputs[1::2])]

    def of_filter(self, taps: Sequence[Value]) -> list[Value]:
        if self.outputs == 1:
            return list(taps)
        pairs = [_at_both_signs(p, _combine((1, p * p), taps[0::2]), taps[1]) for p in _PAIRS[self.outputs]]
        return [taps[0], *(value for pair in pairs for value in pair), taps[2]]

    def _interpolation(self, output: int) -> list[float]:
        """The weights in an output of the point 0, each pair of points, and infinity.

        The divisions of Lagrange's interpolation are here, where there are fewest values.
        """
        pairs = [p**output / (2 * p * p * self._vanishing(but=p)(p * p)) for p in _PAIRS[self.outputs]]
        return [(output == 0) / self._vanishing()(0), *pairs, float(output == self.outputs - 1)]

    def to_outputs(self, spectrum: Sequence[Value]) -> list[Value]:
        if self.outputs == 1:
            return list(spectrum)
        pairs = list(zip(spectrum[1:-1:2], spectrum[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _combine(self._interpolation(i), [spectrum[0], *by_parity[i % 2], spectrum[-1]])
            for i in range(self.outputs)
        ]

    def to_bounds(self, magnitudes: Sequence[Value]) -> list[Value]:
        """For each pair of outputs, the most that `to_outputs` could make of a spectrum with these magnitudes."""
        if self.outputs == 1:
            return list(magnitudes)
        sums = [a + b for a, b in zip(magnitudes[1:-1:2], magnitudes[2:-1:2], strict=True)]
        weights = np.abs([self._interpolation(i) for i in range(self.outputs)]).reshape(self.pairs, 2, -1).max(axis=1)
        return [_combine(each, [magnitudes[0], *sums, magnitudes[-1]]) for each in weights]

    def of_gradients(self, gradients: Sequence[Value]) -> list[Value]:
        """The transpose of `to_outputs`, for three taps."""
        at_zero, *at_pairs, _ = zip(*map(self._interpolation, range(self.outputs)), strict=True)
        spectrum = [_combine(at_zero, gradients)]
        for weights in at_pairs:
            spectrum += _at_both_signs(1, *(_combine(weights[parity::2], gradients[parity::2]) for parity in (0, 1)))
        return [*spectrum, gradients[-1]]

    def to_taps(self, spectrum: Sequence[Value]) -> list[Value]:
        """The transpose of `of_filter`, for three taps."""
        points, pairs = _PAIRS[self.outputs], list(zip(spectrum[1:-1:2], spectrum[2:-1:2], strict=True))
        sums = [a + b for a, b in pairs]
        return [
            sum(sums, spectrum[0]),
            _combine(points, [a - b for a, b in pairs]),
            _combine([1, *(p * p for p in points)], [spectrum[-1], *sums]),
        ]

    def to_tap_bound(self, magnitudes: Sequence[Value]) -> Value:
        """The most that `to_taps` could make of a spectrum with these magnitudes."""
        return _combine([1, *(max(p * p, 1) for p in _PAIRS[self.outputs] for _ in range(2)), 1], magnitudes)

    def shared(self, inputs: Sequence[Value]) -> list[Value]:
        """For each pair of outputs, the sum of the inputs that both read."""
        if self.outputs == 1:
            return list(inputs)
        return [a + b for a, b in zip(inputs[1:-1:2], inputs[2:-1:2], strict=True)]
