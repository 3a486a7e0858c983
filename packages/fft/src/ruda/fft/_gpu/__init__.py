"""The GPU schedule: a work-group transforms a few lines in registers, and trades points through shared memory.

Each length is a kernel of its own, but for those that share the length of a convolution.
"""

import numpy as np

from ruda.core.dtypes import DType
from ruda.fft import _tables
from ruda.fft._gpu.blocks import LARGEST_RADIX, capacity, least_columns, shape_block
from ruda.fft._gpu.kernel import Chirp, Ends, fft_blocks
from ruda.fft._jobs import Job, Pass
from ruda.fft._pointwise import Half
from ruda.fft._tables import Table, Tables
from ruda.fft._tiles import Tiling
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.skeletons.axes import ceil_div


def longest_factor(runtime: Runtime, dtype: DType) -> int:
    """The length that the passes of a long transform should not exceed."""
    return capacity(runtime, dtype) // least_columns(dtype)


def fits(runtime: Runtime, job: Job) -> bool:
    return job.length_on_chip(LARGEST_RADIX) <= capacity(runtime, job.dtype)


def prefers_passes(runtime: Runtime, job: Job) -> bool:
    """A group that holds too few columns wastes most of each sector that it reads."""
    return job.n > longest_factor(runtime, job.dtype) and any(map(Tiling(job).is_columnar, (0, 1)))


def _chirp(n: int, length: int) -> Table:
    return np.pad(_tables.chirp(n, False), (0, length - n))


def _spectrum(n: int, inputs: int, outputs: int, length: int) -> Table:
    return _tables.spectrum_of(_tables.chirp_filter(_tables.chirp(n, False), inputs, outputs, length))


def plan(runtime: Runtime, job: Job) -> Pass:
    tiling, tables, length = Tiling(job), Tables(runtime, job.dtype), job.length_on_chip(LARGEST_RADIX)
    convolves, columnar = length != job.n, (tiling.is_columnar(0), tiling.is_columnar(1))
    block = shape_block(runtime, job.dtype, length, convolves, job.paired and not job.inverse, columnar)
    n: Value | int = job.n
    most, chirp = length, None
    if convolves:
        n, most = size(job.n), 2 * length // 3 + 1 if job.bins < job.n else length // 2
        spectrum = tables.add(_spectrum, job.n, min(job.reads, job.n), min(job.writes, job.n), length)
        chirp = Chirp(tables.add(_chirp, job.n, length), spectrum)
    half = Half.of(job, tables, n) if job.real else None
    source, target = (tiling.side(side, specialised=True, overshoots=convolves or job.bins < job.n) for side in (0, 1))
    ends = Ends(
        source, target, half if job.inverse else None, None if job.inverse else half,
        chirp, tiling.turns(tables, block.lines) if job.whole else None, n, most, size(tiling.across.size),
        fixed(-1.0 if job.inverse else 1.0, job.dtype), fixed(job.scale, job.dtype),
    )  # fmt: skip
    twiddles = tuple(
        tables.add(_tables.twiddles, stage.radix, stage.done, stage.radix * stage.done) if stage.done > 1 else None
        for stage in block.stages
    )
    tiles = ceil_div(tiling.across.size, block.lines)
    launch = fft_blocks._bind(
        runtime, tiling.slabs * tiles, block.threads, job.work,
        ends=ends, twiddles=twiddles, shape=tiling.shape(tiles), block=block, columnar=columnar[1],
    )  # fmt: skip
    return Pass.of(launch, tables.arrays)
