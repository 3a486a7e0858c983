"""The kinds of tensor-core kernel that users may name. Pickles name this module, so it cannot move."""

import enum
from dataclasses import dataclass

from ruda.core import OptionError


class ConvAlgorithm(enum.Enum):
    """How operands reach shared memory: through registers, by `cp.async`, or by the copy engine (TMA).

    Cyclic loaders deal rows out to the threads in turn, and pad them. Strided ones give each pair of warps a band
    of rows, and swizzle them.
    """

    SIMPLE_SYNC_CYCLIC = "sync cyclic"
    SIMPLE_SYNC_STRIDED = "sync strided"
    SIMPLE_ASYNC_CYCLIC = "async cyclic"
    SIMPLE_ASYNC_STRIDED = "async strided"
    SIMPLE_ASYNC_TMA = "tma"


class TileKind(enum.Enum):
    """What multiplies: WMMA fragments, `mma.sync` with `ldmatrix`, or Hopper's `wgmma`."""

    CMMA = "cmma"
    MMA = "mma"
    WGMMA = "wgmma"


@dataclass(frozen=True)
class Strategy:
    """A tensor-core kernel, for the `strategy=` of matrix products and convolutions.

    These are the valid pairs, with the least compute capability of each:

    | `ConvAlgorithm` | `CMMA` | `MMA` | `WGMMA` |
    |---|---|---|---|
    | `SIMPLE_SYNC_CYCLIC` | 8.0; 7.5 for float16 | | |
    | `SIMPLE_SYNC_STRIDED` | | 8.0 | |
    | `SIMPLE_ASYNC_CYCLIC` | 8.0 | | |
    | `SIMPLE_ASYNC_STRIDED` | | 8.0 | 9.0 only |
    | `SIMPLE_ASYNC_TMA` | 9.0 | 9.0 | 9.0 only |

    One that cannot run raises `UnsupportedError`, or for a convolution `ConvSetupError`, with the reason. Each needs
    CUDA, one group, and operands of one half type, or float32 with `precision="tf32"`, which `WGMMA` lacks. An
    unaligned operand is copied, unless that would outgrow the operands and the result plus 32 MiB. TMA needs strides of
    at most 8, and padding and dilated windows below 32,768 in 1-D, 128 in 2-D and 16 in 3-D. A forced strategy is not
    checked against the plain kernel first.

    >>> print(Strategy(ConvAlgorithm.SIMPLE_ASYNC_STRIDED, TileKind.MMA))
    mma async strided
    """

    algorithm: ConvAlgorithm
    tile_kind: TileKind

    def __post_init__(self) -> None:
        for name, given, kind in (
            ("algorithm", self.algorithm, ConvAlgorithm),
            ("tile_kind", self.tile_kind, TileKind),
        ):
            if not isinstance(given, kind):
                raise OptionError(f"Strategy: {name} must be a member of {kind.__name__}, got {given!r}")

    def __str__(self) -> str:
        return f"{self.tile_kind.value} {self.algorithm.value}"

    @property
    def is_sync(self) -> bool:
        return self.algorithm in (ConvAlgorithm.SIMPLE_SYNC_CYCLIC, ConvAlgorithm.SIMPLE_SYNC_STRIDED)

    @property
    def is_cyclic(self) -> bool:
        return self.algorithm in (ConvAlgorithm.SIMPLE_SYNC_CYCLIC, ConvAlgorithm.SIMPLE_ASYNC_CYCLIC)

    @property
    def is_tma(self) -> bool:
        return self.algorithm is ConvAlgorithm.SIMPLE_ASYNC_TMA
