"""A pass of attention, and the launches of the forward one for a `Config`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import HALVES, float64, uint32, uint64
from ruda.core.metadata import dense
from ruda.dnn._attention import forward, tilings
from ruda.dnn._attention.geometry import Geometry
from ruda.dnn._attention.gpu import StagingTileOps
from ruda.dnn._attention.problem import AttentionProblem, Dropout, ForwardResult, Grid, Matrix, RowOffsets
from ruda.dnn._attention.tile_ops import Tiling
from ruda.dnn._attention.tilings import Footprint
from ruda.dnn._gemm.tensor_cores import padded
from ruda.kernels.dsl import Kernel, Value
from ruda.kernels.dsl.arguments import index, scalar, size
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import emit_copy
from ruda.kernels.skeletons.axes import Divisor, Shape, ceil_div, cpu_lanes, gpu_group, is_aligned, round_up
from ruda.kernels.skeletons.slicing import SPARE_BYTES

# Work-groups for each compute unit, below which the keys are split, and the fewest keys that a split is worth.
_GROUPS_PER_UNIT, _LEAST_KEYS = 2, 256
_FEW_ROWS, _MANY_ROWS = 16, 512
# A running sum over more keys than this would lose digits.
_MOST_KEYS = 2**14


class Options(NamedTuple):
    """`corner` is that of the causal mask. `dropout` is empty, or has the seed, the threshold and `1 / (1 - p)`."""

    scale: Scalar | None = None
    softcap: Scalar | None = None
    corner: str | None = None
    dropout: Sequence[Scalar] = ()


class Attention(NamedTuple):
    """A pass and its arrays, by name.

    The forward pass has the inputs q, k and v, perhaps mask and bias, and the outputs o and stats. The backward pass
    has all of those and do as inputs, and any of dq, dk, dv and dbias as outputs.
    """

    geometry: Geometry
    options: Options
    inputs: dict[str, Ref]
    outputs: dict[str, Ref]

    @property
    def is_backward(self) -> bool:
        return "do" in self.inputs

    @property
    def row_values(self) -> int:
        """The registers that the options take for each of a thread's rows."""
        _, softcap, _, dropout = self.options
        return 2 * ("mask" in self.inputs) + 3 * sum(["bias" in self.inputs, softcap is not None, bool(dropout)])

    def query_footprint(self) -> Footprint:
        """That of the kernel which keeps Q resident: the one for O, or the one for dQ."""
        rows, (head_dim, head_dim_v) = self.geometry.rows, self.geometry.head_dims
        if self.is_backward:
            # It has three of a row's terms more than the forward pass.
            return Footprint(rows, (head_dim, head_dim_v), (head_dim,), tiles=2, row_values=self.row_values + 3)
        return Footprint(rows, (head_dim,), (head_dim_v,), tiles=1, is_forward=True, row_values=self.row_values)


class Config(NamedTuple):
    """`blocks` is `(block_m, block_n)`. Without it, or in a kernel that it does not fit, the heuristic chooses."""

    tensor_cores: bool
    blocks: tuple[int, int] | None = None


class Pass:
    """What the two directions share. `_arrays` has those that the kernels see, some of which are scratch."""

    def __init__(self, plan: Builder, attention: Attention, config: Config) -> None:
        self._plan, self._runtime, self._attention, self._config = plan, plan.runtime, attention, config
        self._geometry, self._on_cpu = attention.geometry, plan.runtime.schedule == "cpu"
        factors = {name: x for name, x in attention.inputs.items() if name in ("q", "k", "v", "do")}
        elements = sum(x.size for x in factors.values())
        factors = {name: self._readable(name, x, elements) for name, x in factors.items()}
        self._arrays = attention.inputs | attention.outputs | factors
        self._aligned = all(
            x.shape[-1] % 4 == 0 and (x.strides[-1] != 1 or is_aligned(x, x.ndim - 1, 4)) for x in factors.values()
        )

    def _readable(self, name: str, x: Ref, elements: int) -> Ref:
        """A factor of the products, or a copy if the kernels cannot read it. All the factors have `elements`."""
        if self._on_cpu:
            layout = dense(x.shape, x.dtype)
            packs = elements * x.dtype.itemsize <= SPARE_BYTES and self._is_worth_packing(name, x)
            is_readable = not packs and (x.strides[-1] == 1 or x.shape[-1] == 1)
        else:
            layout = padded(x, range(x.ndim))
            is_readable = not self._config.tensor_cores or (x.strides[-1] == 1 and is_aligned(x, x.ndim - 1, 8))
        if is_readable:
            return x
        copy = self._plan.empty(layout)._replace(shape=x.shape)
        emit_copy(self._plan, copy, x)
        return copy

    def _is_worth_packing(self, name: str, x: Ref) -> bool:
        """Rows that lie far apart crowd a few sets of a CPU's caches, so a copy pays if many blocks stream them.

        Halves are staged a block at a time anyway.
        """
        geometry, is_backward = self._geometry, self._attention.is_backward
        streamed, resident = (("q", "do"), geometry.seqlen_k) if is_backward else (("k", "v"), geometry.rows)
        is_scattered = x.dtype not in HALVES and abs(x.strides[-2]) > x.shape[-1]
        return name in streamed and resident >= _MANY_ROWS and is_scattered

    def _packed(self, name: str) -> Ref:
        geometry, x = self._geometry, self._arrays[name]
        if name in ("k", "v", "dk", "dv"):
            return geometry.packed_keys(x)
        return geometry.packed_queries(x, geometry.seqlen_k if name in ("mask", "bias") else None)

    def _matrix(self, name: str, order: Sequence[int] | None = None) -> Matrix:
        """`order` is as for `Geometry.unpacked`."""
        return Matrix.of(self._geometry.unpacked(self._packed(name), order), has_width=name not in ("mask", "bias"))

    def _partials(self, splits: int, width: int) -> Ref:
        """Scratch for `width` sums of each query row, from each split of the keys."""
        geometry = self._geometry
        return self._plan.empty(dense((geometry.batches * splits, geometry.rows, 1, width), geometry.acc_dtype))

    def _problem(self, order: Sequence[int] | None = None) -> AttentionProblem:
        geometry, (scale, softcap, corner, dropout) = self._geometry, self._attention.options
        query_numbers = geometry.unpacked(geometry.packed_queries(dense(geometry.query_shape(1), uint32)), order)
        group, offsets = query_numbers.shape[-2], {None: geometry.seqlen_k, "top_left": 0}

        def real(number: Scalar) -> Value:
            return scalar(number._replace(dtype=geometry.acc_dtype))

        hashing, dropout_scale = None, Scalar.of(1.0, float64)
        if dropout:
            seed, threshold, dropout_scale = dropout
            bits = scalar(seed._replace(dtype=uint64)), scalar(threshold._replace(dtype=uint32))
            hashing = Dropout(RowOffsets.of(query_numbers), *bits)
        return AttentionProblem(
            query=self._matrix("q", order),
            key=self._matrix("k", order),
            value=self._matrix("v", order),
            mask=self._matrix("mask", order) if "mask" in self._arrays else None,
            bias=self._matrix("bias", order) if "bias" in self._arrays else None,
            dropout=hashing,
            rows=size(geometry.seqlen_q * group),
            keys=size(geometry.seqlen_k),
            group=Divisor.of(group) if group > 1 else None,
            causal_offset=index(offsets.get(corner, geometry.seqlen_k - geometry.seqlen_q)),
            scale=real(Scalar.of(geometry.head_dim**-0.5, float64) if scale is None else scale),
            softcap=None if softcap is None else real(softcap),
            dropout_scale=real(dropout_scale),
        )

    def _tiling(self, footprint: Footprint) -> Tiling:
        found = tilings.fitting(self._runtime, self._geometry, footprint, self._config.tensor_cores)
        chosen = next((each for each in found if (each.block_m, each.block_n) == self._config.blocks), found[0])
        return chosen._replace(aligned=self._aligned) if issubclass(chosen.ops, StagingTileOps) else chosen

    def _launch(
        self, kernel: Kernel, tiling: Tiling, grid: tuple[int, int, int], split_size: int = 0, **arguments: Any
    ) -> None:
        """`grid` counts the batches, the splits of the streamed rows, and the blocks of the resident ones."""
        geometry = self._geometry
        # A backward pass has up to twice the products of the forward one, which tensor cores do 16 times as fast.
        cost = 8.0 if self._runtime.schedule == "cpu" else 2.0 if tiling.half is None else 2.0 / 16
        work = cost * geometry.batches * (geometry.rows + 16) * geometry.seqlen_k * sum(geometry.head_dims)
        described = Grid(Shape.of(grid), size(grid[1]), size(split_size), size(grid[2]))
        self._plan.launch(kernel, math.prod(grid), tiling.threads, work, tiling=tiling, grid=described, **arguments)


class ForwardPass(Pass):
    """Finds O and the statistics. If the keys are split, a second launch combines the results."""

    def emit(self) -> None:
        geometry, tiling = self._geometry, self._tiling(self._attention.query_footprint())
        m_blocks = ceil_div(geometry.rows, tiling.block_m)
        split_size = round_up(ceil_div(geometry.seqlen_k, self._wanted_splits(m_blocks)), tiling.block_n)
        splits = max(ceil_div(geometry.seqlen_k, split_size or 1), 1)
        result = partial = ForwardResult(self._matrix("o"), self._matrix("stats"))
        if splits > 1:
            partial = ForwardResult(*(Matrix.of(self._partials(splits, width)) for width in (geometry.head_dim_v, 2)))
        grid = geometry.batches, splits, m_blocks
        problem = self._problem()
        # On a GPU, looking at the mask of many rows ahead of time would cost a good part of what it might save.
        skips = problem.has_masks and (self._on_cpu or geometry.rows <= _FEW_ROWS)
        self._launch(forward.attention_forward, tiling, grid, split_size, problem=problem, result=partial, skips=skips)
        if splits > 1:
            self._combine(partial, result, splits)

    def _wanted_splits(self, m_blocks: int) -> int:
        """Enough to fill the device and to keep the sums short, as far as there are keys and memory for them."""
        geometry = self._geometry
        slots, groups = _GROUPS_PER_UNIT * self._runtime.limits.compute_units, max(geometry.batches * m_blocks, 1)
        filling = ceil_div(slots, groups) if self._on_cpu else slots // groups
        split_bytes = geometry.batches * geometry.rows * (geometry.head_dim_v + 2) * geometry.acc_dtype.itemsize
        wanted = max(filling, geometry.seqlen_k // _MOST_KEYS)
        return max(min(wanted, SPARE_BYTES // max(split_bytes, 1), geometry.seqlen_k // _LEAST_KEYS), 1)

    def _combine(self, partial: ForwardResult, result: ForwardResult, splits: int) -> None:
        geometry = self._geometry
        run, group = (geometry.head_dim_v, 1) if self._on_cpu else (1, gpu_group(self._runtime, 128))
        items = geometry.batches, geometry.rows, geometry.head_dim_v // run
        count = math.prod(items)
        self._plan.launch(
            forward.attention_combine,
            ceil_div(count, group),
            group,
            20.0 * count * run * splits,
            partial=partial,
            result=result,
            splits=size(splits),
            items=Shape.of(items),
            count=size(count),
            run=run,
            lanes=math.gcd(run, cpu_lanes(self._runtime, geometry.dtype)) if self._on_cpu else 1,
        )
