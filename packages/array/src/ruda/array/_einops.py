"""A back end for einops, which has no public way to add one: it searches the subclasses of a private class.

This module is imported as soon as both einops and `Array` have been.
"""

from typing import Any

from einops._backends import NumpyBackend

import ruda.array as xp


class Backend(NumpyBackend):
    """That for NumPy, with our functions in place of NumPy's."""

    framework_name = "ruda.array"

    def __init__(self) -> None:
        self.np = xp

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, xp.Array)

    def from_numpy(self, x: Any) -> Any:
        return xp.asarray(x)

    def to_numpy(self, x: Any) -> Any:
        return x.numpy()
