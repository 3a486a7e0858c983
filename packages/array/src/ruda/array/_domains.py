"""Checks of an argument's values: at once if they are on the host, and without waiting if they are on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ruda.core import OptionError
from ruda.core.dtypes import SCALARS
from ruda.kernels import Tensor, require


class Domain(NamedTuple):
    """`holds` must suit Python's numbers, NumPy's arrays and device values alike. `demand` follows "must"."""

    holds: Callable[..., Any]
    demand: str

    def check(self, name: str, label: str, *values: Any) -> None:
        """For values on the device, the ValueError comes with the next read."""
        message = f"{name}: {label} must {self.demand}"
        if all(isinstance(each, SCALARS) for each in values):
            if not self.holds(*values):
                raise OptionError(f"{message}, got {' and '.join(map(str, values))}")
        elif any(isinstance(each, Tensor) for each in values):
            require(self.holds, *values, message=message)
        elif not np.all(self.holds(*map(np.asarray, values))):
            raise OptionError(message)


NOT_NEGATIVE = Domain(lambda x: x >= 0, "not be negative or NaN")
POSITIVE = Domain(lambda x: x > 0, "be positive")
FRACTION = Domain(lambda x: (x >= 0) & (x <= 1), "be from 0 to 1")
NOT_ZERO = Domain(lambda x: x != 0, "not be zero")
