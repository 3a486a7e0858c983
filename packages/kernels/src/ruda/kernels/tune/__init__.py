"""Choosing the fastest of several ways to do the same work, per device. `docs/users/tuning.md` is the guide.

Each candidate starts from the same trial inputs, with NaN in new memory. One that disagrees with the plain candidate,
or gives a NaN, is left out with a warning. The allowed relative error in the 2-norm is 1e-11 in double precision, 2e-5
in single, 2e-3 in float16, 1.6e-2 in bfloat16, and none for integers. The rest are timed in up to seven interleaved
rounds, and none is started after four fifths of the tuner's `seconds`. A problem that only one candidate accepts is not
tuned.

Winners are files under `tuning/` in the cache. One holds for a tuner's name, a key, a device, its driver, schedule and
limits, the `tolerance`, the candidates' names, and the generated source of the kernels. Each process checks that source
once: `select` plans the winner, and a `TunableSet` runs each candidate that was tried. Problems of one key may have
different kernels, and a process that first meets the key with kernels that are not stored has no winner for it.
"""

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
