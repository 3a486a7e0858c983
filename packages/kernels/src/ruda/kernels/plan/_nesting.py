"""Puts a plan that was made for operands of its own to work on the arrays and the numbers of another."""

from __future__ import annotations

from collections.abc import Sequence

from ruda.kernels.plan._data import Array, Ref, Scalar


class Renaming:
    """Gives each view and each number of the inner plan its counterpart in the outer one.

    `operands` has a view for each of `inputs`, with the same layout up to a multiple of 16 in its offset. `scalars`
    has what stands for each `source`. Scratch, results and records become new arrays, and constants stay.
    The checks of values get `caller`, if there is one.
    """

    def __init__(
        self, inputs: Sequence[Array], operands: Sequence[Ref], scalars: Sequence[Scalar] = (), caller: str = ""
    ) -> None:
        self._scalars, self._caller = scalars, caller
        # The outer array, and the bytes by which views move there.
        self._arrays = {
            array: (x.array, (x.offset - array.layout.offset) * x.dtype.itemsize)
            for array, x in zip(inputs, operands, strict=True)
        }

    def assign(self, inner: Array, outer: Array) -> None:
        """Let an array of the outer plan take the place of one that would be new."""
        self._arrays[inner] = outer, 0

    def array(self, inner: Array) -> Array:
        if inner not in self._arrays:
            check = inner.check and inner.check._replace(spoils=tuple(map(self.array, inner.check.spoils)))
            check = check._replace(caller=self._caller) if check and self._caller else check
            self.assign(inner, inner if inner.data is not None else Array(inner.layout, check=check))
        return self._arrays[inner][0]

    def ref(self, inner: Ref) -> Ref:
        array = self.array(inner.array)
        shape, strides, offset, dtype = inner
        outer = Ref(shape, strides, offset + self._arrays[inner.array][1] // dtype.itemsize, dtype)
        outer.array = array
        return outer

    def scalar(self, inner: Scalar) -> Scalar:
        return inner if inner.source is None else self._scalars[inner.source].map(inner.convert, inner.dtype)
