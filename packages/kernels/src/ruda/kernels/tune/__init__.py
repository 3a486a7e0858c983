"""Choosing the fastest of several ways to do the same work, per device. `docs/tuning.md` is the guide."""

from ruda.kernels.tune._tunables import Tunable, TunableSet
from ruda.kernels.tune._tuner import LocalTuner

__all__ = ["LocalTuner", "Tunable", "TunableSet"]
