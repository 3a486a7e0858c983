"""The launches of attention's backward pass, for one `Config`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ruda.core.metadata import dense, expand, select_axes, with_axis
from ruda.dnn._attention import backward
from ruda.dnn._attention.backward import KeyGradients, RowTeams
from ruda.dnn._attention.cpu import CpuTileOps
from ruda.dnn._attention.gpu import TEAM
from ruda.dnn._attention.plan import Pass
from ruda.dnn._attention.problem import BackwardProblem, ForwardResult, Matrix
from ruda.dnn._attention.tile_ops import Tiling
from ruda.dnn._attention.tilings import Footprint
from ruda.dnn._floats import fraction_bits
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import emit_fill, emit_sum
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_lanes, cpu_share, gpu_group, is_aligned, round_up
from ruda.kernels.skeletons.slicing import SPARE_BYTES

_MOST_DQ_PARTIALS = 8


class BackwardPass(Pass):
    """Finds the wanted gradients, with as few kernels as the device has room for."""

    def emit(self) -> None:
        geometry, outputs = self._geometry, self._attention.outputs
        self._preprocess()
        full_shapes = {
            "dq": geometry.query_shape(geometry.head_dim),
            "dk": geometry.key_shape(geometry.head_dim),
            "dv": geometry.key_shape(geometry.head_dim_v),
        }
        wanted, unsummed = [name for name in full_shapes if name in outputs], {}
        for name in [name for name in wanted if math.prod(full_shapes[name]) != outputs[name].size]:
            # Of a broadcast operand, a gradient for each batch keeps more of the device busy, but may be huge.
            full = dense(full_shapes[name], geometry.acc_dtype)
            if name != "dq" and full.size * full.dtype.itemsize > SPARE_BYTES // 2:
                self._shared_dk_or_dv(name)
                wanted.remove(name)
            else:
                unsummed[name] = self._arrays[name] = self._plan.empty(full)
        of_keys = [name for name in wanted if name != "dq"]
        fused = self._tiling(self._key_footprint(of_keys, with_dq=True))
        if issubclass(fused.ops, CpuTileOps) and of_keys and "dq" in wanted:
            self._dq_dk_dv(fused, of_keys)
        else:
            if of_keys:
                self._dk_dv(of_keys)
            if "dq" in wanted:
                self._dq()
        if "dbias" in outputs:
            self._dbias(outputs["dbias"])
        for name, x in unsummed.items():
            target = expand(outputs[name], (1,) * (x.ndim - outputs[name].ndim) + outputs[name].shape)
            summed = [axis for axis in range(x.ndim) if target.shape[axis] != x.shape[axis]]
            emit_sum(self._plan, x, select_axes(target, [axis for axis in range(x.ndim) if axis not in summed]), summed)

    def _problem(self, order: Sequence[int] | None = None) -> BackwardProblem:
        grad, row_terms = self._matrix("do", order), self._matrix("row_terms", order)
        return BackwardProblem(**vars(super()._problem(order)), grad=grad, row_terms=row_terms)

    def _preprocess(self) -> None:
        runtime, geometry, on_cpu = self._runtime, self._geometry, self._on_cpu
        self._arrays["row_terms"] = self._plan.empty(
            dense(geometry.query_shape(backward.ROW_TERMS), geometry.acc_dtype)
        )
        count, width = geometry.batches * geometry.rows, geometry.head_dim_v
        lanes = math.gcd(width, cpu_lanes(runtime, geometry.dtype) if on_cpu else 16 // geometry.dtype.itemsize)
        if not (on_cpu or all(is_aligned(x, x.ndim - 1, lanes) for x in map(self._packed, ("do", "o")))):
            lanes = 1
        team, group, rows_each = (1, 1, cpu_share(runtime, count, 256)) if on_cpu else (TEAM, gpu_group(runtime), 1)
        precision = (math.sqrt(width) + 1) * 2.0 ** -fraction_bits(geometry.acc_dtype)
        if self._attention.options.dropout:
            # The output is then a multiple of a value, and has been rounded.
            precision += 2.0 ** -fraction_bits(geometry.dtype)
        rows = Shape.of((geometry.batches, geometry.rows))
        self._plan.launch(
            backward.attention_preprocess,
            ceil_div(count, rows_each * group // team),
            group,
            4.0 * count * width,
            grad=self._matrix("do"),
            saved=ForwardResult(self._matrix("o"), self._matrix("stats")),
            row_terms=self._matrix("row_terms"),
            teams=RowTeams(rows, size(count), size(rows_each), team, lanes, aligned=not on_cpu),
            precision=fixed(precision, geometry.acc_dtype),
        )

    def _key_footprint(self, names: Sequence[str], with_dq: bool = False) -> Footprint:
        """That of a kernel which keeps K resident, and finds these of dk and dv."""
        geometry, tiles = self._geometry, 2 if "dk" in names or with_dq else 1
        widths = [self._arrays[name].shape[-1] for name in names] + [geometry.head_dim] * with_dq
        return Footprint(
            geometry.seqlen_k, geometry.head_dims[:tiles], tuple(widths), tiles, row_values=self._attention.row_values
        )

    def _key_targets(self, names: Sequence[str]) -> KeyGradients:
        dk, dv = (self._matrix(name) if name in names else None for name in ("dk", "dv"))
        return KeyGradients(dk, dv)

    def _dk_dv(self, names: Sequence[str]) -> None:
        """Two wide accumulators would not fit a GPU's registers, so each then has a launch of its own."""
        is_wide = not self._on_cpu and sum(self._geometry.head_dims) > 256
        for each in [[name] for name in names] if is_wide else [names]:
            tiling = self._tiling(self._key_footprint(each))
            grid = self._geometry.batches, 1, ceil_div(self._geometry.seqlen_k, tiling.block_m)
            self._launch(
                backward.attention_dk_dv, tiling, grid, problem=self._problem(), targets=self._key_targets(each)
            )

    def _dq(self) -> None:
        tiling = self._tiling(self._attention.query_footprint())
        grid = self._geometry.batches, 1, ceil_div(self._geometry.rows, tiling.block_m)
        self._launch(backward.attention_dq, tiling, grid, problem=self._problem(), dq=self._matrix("dq"))

    def _dq_dk_dv(self, tiling: Tiling, names: Sequence[str]) -> None:
        """With few batches, the keys of each are split among work-groups, whose partial sums of dQ are then added."""
        geometry, attention, units = self._geometry, self._attention, self._runtime.limits.compute_units
        batches, width = geometry.batches, round_up(geometry.head_dim, tiling.lanes)
        room = (
            SPARE_BYTES + sum(x.size * x.dtype.itemsize for x in (attention.inputs | attention.outputs).values()) // 2
        )
        fitting = room // max(batches * geometry.rows * width * geometry.acc_dtype.itemsize, 1)
        most = max(min(ceil_div(geometry.seqlen_k, tiling.block_m), _MOST_DQ_PARTIALS, fitting), 1)
        splits = min(range(1, most + 1), key=lambda splits: ceil_div(batches * splits, units) * (1 / splits + 0.02))
        grid, dq = (batches, splits, 1), self._packed("dq")
        arguments: dict[str, Any] = {"problem": self._problem(), "targets": self._key_targets(names)}
        if splits == 1 and (dq.shape[-1], dq.dtype) == (width, geometry.acc_dtype):
            self._launch(backward.attention_dq_dk_dv, tiling, grid, dq_partials=Matrix.of(dq), **arguments)
            return
        partials = self._partials(splits, width)
        self._launch(backward.attention_dq_dk_dv, tiling, grid, dq_partials=Matrix.of(partials), **arguments)
        terms = partials.view(dense((*dq.shape[:-3], splits, *dq.shape[-3:-1], width), geometry.acc_dtype))
        emit_sum(self._plan, terms._replace(shape=(*terms.shape[:-1], geometry.head_dim)), dq, [dq.ndim - 3])

    def _summing(self, is_kept: Sequence[bool]) -> tuple[BackwardProblem, int, Value]:
        """For a kernel that sums over some of the batch axes, the key heads and the heads of a group.

        It gives the problem with those axes last, the number of sums, and the number of batches in each.
        """
        sizes = *self._geometry.batch, self._geometry.key_heads, self._geometry.group
        kept = math.prod(n for n, keeps in zip(sizes, is_kept, strict=True) if keeps)
        order = sorted(range(len(sizes)), key=lambda axis: not is_kept[axis])
        return self._problem(order), kept, size(math.prod(sizes) // kept)

    def _shared_dk_or_dv(self, name: str) -> None:
        """The gradient of keys or values that were broadcast, with no scratch memory."""
        x = self._arrays[name]
        *batch, heads, keys, _ = (1,) * (len(self._geometry.batch) + 3 - x.ndim) + x.shape
        problem, kept, sharers = self._summing([*(n > 1 for n in (*batch, heads)), False])
        target = Matrix.of(with_axis(x, x.ndim - 1))
        targets = KeyGradients(target, None, sharers) if name == "dk" else KeyGradients(None, target, sharers)
        tiling = self._tiling(self._key_footprint([name]))
        grid = kept, 1, ceil_div(keys, tiling.block_m)
        self._launch(backward.attention_dk_dv, tiling, grid, problem=problem, targets=targets)

    def _dbias(self, dbias: Ref) -> None:
        geometry = self._geometry
        *batch, heads, queries, keys = (1,) * (len(geometry.batch) + 3 - dbias.ndim) + dbias.shape
        if keys == 1 or not geometry.rows:
            # What is added to a whole row changes none of its weights.
            emit_fill(self._plan, dbias, 0)
            return
        problem, kept, sharers = self._summing([n > 1 for n in (*batch, heads, heads)])
        tiling = self._tiling(Footprint(keys, geometry.head_dims, (), tiles=3, row_values=self._attention.row_values))
        split_size = geometry.seqlen_q if queries == 1 else tiling.block_n
        grid = kept, ceil_div(geometry.seqlen_q, split_size), ceil_div(keys, tiling.block_m)
        target = Matrix.of(dbias.view(dense((kept, queries, 1, keys), dbias.dtype)), has_width=False)
        arguments = {"problem": problem, "dbias": target, "sharers": sharers, "sums_rows": queries == 1}
        self._launch(backward.attention_dbias, tiling, grid, split_size, **arguments)
