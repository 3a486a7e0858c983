"""The GPU schedule: a work-group transforms a few lines in registers, and trades points through shared memory.

Each length is a kernel of its own, but for those that share the length of a convolution.
"""

from functools import partial

import numpy as np

from ruda.core.dtypes import DType
from ruda.fft import _tables
from ruda.fft._gpu.blocks import LARGEST_RADIX, capacity, least_columns, shape_block
from ruda.fft._gpu.kernel import Chirp, Ends, fft_blocks
from ruda.fft._pointwise import Half
from ruda.fft._problem import FftProblem
from ruda.fft._tables import Table, on_device
from ruda.fft._tiles import Tiling
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import ceil_div


def longest_factor(runtime: Runtime, dtype: DType) -> int:
    """The length that the passes of a long transform should not exceed."""
    return capacity(runtime, dtype) // least_columns(dtype)


def fits(runtime: Runtime, problem: FftProblem) -> bool:
    """Whether one launch can transform a line."""
    return problem.length_on_chip(LARGEST_RADIX) <= capacity(runtime, problem.dtype)


def prefers_passes(runtime: Runtime, problem: FftProblem) -> bool:
    """A group that holds too few columns wastes most of each sector that it reads."""
    return problem.n > longest_factor(runtime, problem.dtype) and any(map(Tiling(problem).is_columnar, (0, 1)))


def _chirp(n: int, length: int) -> Table:
    return np.pad(_tables.chirp(n, False), (0, length - n))


def _spectrum(n: int, inputs: int, outputs: int, length: int) -> Table:
    return _tables.spectrum_of(_tables.chirp_filter(_tables.chirp(n, False), inputs, outputs, length))


def emit(plan: Builder, problem: FftProblem) -> None:
    """Transform lines that `fits` accepts, in one launch."""
    tiling, length = Tiling(problem), problem.length_on_chip(LARGEST_RADIX)
    table = partial(on_device, plan, problem.dtype)
    convolves, columnar = length != problem.n, (tiling.is_columnar(0), tiling.is_columnar(1))
    block = shape_block(
        plan.runtime, problem.dtype, length, convolves, problem.paired and not problem.inverse, columnar
    )
    n: Value | int = problem.n
    most, chirp = length, None
    if convolves:
        n, most = size(problem.n), 2 * length // 3 + 1 if problem.bins < problem.n else length // 2
        spectrum = table(_spectrum, problem.n, min(problem.reads, problem.n), min(problem.writes, problem.n), length)
        chirp = Chirp(table(_chirp, problem.n, length), spectrum)
    half = Half.of(plan, problem, n) if problem.real else None
    source, target = (
        tiling.side(side, specialised=True, overshoots=convolves or problem.bins < problem.n) for side in (0, 1)
    )
    ends = Ends(
        source=source,
        target=target,
        half_in=half if problem.inverse else None,
        half_out=None if problem.inverse else half,
        chirp=chirp,
        pass_twiddles=tiling.pass_twiddles(plan, block.lines) if problem.whole else None,
        n=n,
        most=most,
        lines=size(tiling.across.size),
        sign=fixed(-1.0 if problem.inverse else 1.0, problem.dtype),
        scale=fixed(problem.scale, problem.dtype),
    )
    twiddles = tuple(
        table(_tables.twiddles, stage.radix, stage.done, stage.radix * stage.done) if stage.done > 1 else None
        for stage in block.stages
    )
    tiles = ceil_div(tiling.across.size, block.lines)
    plan.launch(
        fft_blocks,
        tiling.outer_size * tiles,
        block.threads,
        problem.work,
        ends=ends,
        twiddles=twiddles,
        shape=tiling.shape(tiles),
        block=block,
        columnar=columnar[1],
    )
