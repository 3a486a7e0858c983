"""What `ruda check` runs: operators beside their definitions in NumPy, and the device's measured limits.

Each package of ruda has its own cases in a module `_cases`: `FAMILIES`, a list of `Case`s for each family of
operators, and `TIMINGS`.
"""

from ruda.kernels.check._case import HALVES, SINGLE, SINGLE_AND_DOUBLE, Case, Operand, channels_last, integers, uniform
from ruda.kernels.check._speed import Roofline, Timing, measure_roofline

__all__ = [
    "HALVES",
    "SINGLE",
    "SINGLE_AND_DOUBLE",
    "Case",
    "Operand",
    "Roofline",
    "Timing",
    "channels_last",
    "integers",
    "measure_roofline",
    "uniform",
]
