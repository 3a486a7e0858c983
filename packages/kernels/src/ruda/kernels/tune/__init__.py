"""Choosing the fastest of several ways to do the same work, per device. `docs/users/tuning.md` is the guide."""

from ruda.kernels.tune._select import Choice, Emit, layout_class, select, size_class
from ruda.kernels.tune._trust import is_trusted
from ruda.kernels.tune._tunables import Tunable, TunableSet
from ruda.kernels.tune._tuner import LocalTuner

__all__ = [
    "Choice",
    "Emit",
    "LocalTuner",
    "Tunable",
    "TunableSet",
    "is_trusted",
    "layout_class",
    "select",
    "size_class",
]
