"""Turns an attention problem into steps. They all take one list of arrays, with the places of `problem.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import uint32, uint64
from ruda.core.metadata import dense, expand, select_axes
from ruda.dnn._attention import backward, forward, shapes
from ruda.dnn._attention import problem as at
from ruda.dnn._attention.engine import Shape
from ruda.dnn._attention.forward import Grid
from ruda.dnn._attention.geometry import Geometry, Options, unfolded
from ruda.dnn._attention.problem import Dropout, Lines, Matrix, Problem
from ruda.dnn._attention.shapes import Load
from ruda.dnn._attention.threads import TEAM
from ruda.dnn._attention.vectors import Vectors
from ruda.dnn._floats import fraction_bits
from ruda.dnn._gemm.tensor_cores import padded
from ruda.kernels import Runtime
from ruda.kernels._tensor.copying import fill
from ruda.kernels.dsl import Kernel
from ruda.kernels.dsl.arguments import fixed, index, scalar, size
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, ceil_div, cpu_lanes, cpu_share, gpu_group, is_aligned, round_up
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.slicing import SPARE_BYTES
from ruda.kernels.skeletons.steps import Step, in_order, picking, through_scratch, with_scratch
from ruda.kernels.skeletons.sum import plan_sum

_STREAMED = (at.QUERY, at.KEY, at.VALUE, at.GRAD)
_OF_KEYS = (at.KEY, at.VALUE, at.KEY_GRAD, at.VALUE_GRAD)
# Work-groups for each compute unit, below which the keys are shared out, and the fewest that a part is worth.
_GROUPS_PER_UNIT, _LEAST_KEYS = 2, 256
_MOST_QUERY_PARTS = 8
_FEW_ROWS = 16
# A running sum over more keys than this would lose digits.
_MOST_KEYS = 2**14


class Planner:
    """`layouts` are those of the arrays by their places, as the caller has them."""

    def __init__(
        self,
        runtime: Runtime,
        geometry: Geometry,
        options: Options,
        layouts: Mapping[int, Metadata],
        tensor_cores: bool,
    ) -> None:
        self._runtime, self._geometry, self._options, self._tensor_cores = runtime, geometry, options, tensor_cores
        self._given, self._layouts = layouts, dict(layouts)
        self._copies = {
            place: copy for place in _STREAMED if place in layouts and (copy := self._copy_of(layouts[place]))
        }
        self._layouts |= {place: copy._replace(shape=layouts[place].shape) for place, copy in self._copies.items()}
        self._layouts[at.ROW_TERMS] = dense(geometry.of_queries(backward.TERMS), geometry.sums)

    def _copy_of(self, layout: Metadata) -> Metadata | None:
        """The scratch layout for an operand that the engine cannot read as it is."""
        if self._runtime.schedule == "cpu":
            # The engine would widen a block of halves each time that it takes it. Once is faster, if there is room.
            elements = sum(self._given[place].size for place in _STREAMED if place in self._given)
            widens = self._geometry.rows > _FEW_ROWS and elements * self._geometry.sums.itemsize <= SPARE_BYTES
            dtype = self._geometry.sums if widens else layout.dtype
            is_readable = dtype == layout.dtype and (layout.strides[-1] == 1 or layout.shape[-1] == 1)
            return None if is_readable else dense(layout.shape, dtype)
        is_readable = layout.strides[-1] == 1 and is_aligned(layout, layout.ndim - 1, 8)
        return None if is_readable or not self._tensor_cores else padded(layout, range(layout.ndim))

    def _with_copies(self, step: Step) -> Step:
        for place, scratch in self._copies.items():
            copy = plan_map(self._runtime, unchanged, self._layouts[place], [self._given[place]])
            step = through_scratch(self._runtime, step, place, scratch, before=copy)
        return step

    def _folded(self, place: int) -> Metadata:
        geometry, layout = self._geometry, self._layouts[place]
        if place in _OF_KEYS:
            return geometry.as_keys(layout)
        return geometry.as_rows(layout, geometry.keys if place in (at.MASK, at.BIAS) else None)

    def _matrix(self, place: int, arrange: Callable[[Metadata], Metadata] = lambda layout: layout) -> Matrix:
        return Matrix.of(place, arrange(self._folded(place)), has_width=place not in (at.MASK, at.BIAS))

    def _problem(self, arrange: Callable[[Metadata], Metadata] = lambda layout: layout) -> Problem:
        geometry, (scale, softcap, corner, dropout) = self._geometry, self._options
        scale = geometry.width**-0.5 if scale is None else scale
        scales_scores = softcap is not None or at.BIAS in self._layouts or scale < 1e-30
        numbers = arrange(geometry.as_rows(dense(geometry.of_queries(1), uint32)))
        threshold, group = min(round(dropout * 2**32), 2**32 - 1), numbers.shape[-2]
        number = functools.partial(fixed, dtype=geometry.sums)
        query, key, value = (self._matrix(place, arrange) for place in (at.QUERY, at.KEY, at.VALUE))
        mask, bias = (self._matrix(place, arrange) if place in self._layouts else None for place in (at.MASK, at.BIAS))
        return Problem(
            query, key, value, mask, bias,
            dropout=Dropout(Lines.of(numbers), scalar(at.SEED, uint64), fixed(threshold, uint32)) if dropout else None,
            rows=size(geometry.queries * group), keys=size(geometry.keys),
            heads=Divisor.of(group) if group > 1 else None,
            shift=index({None: geometry.keys, "top_left": 0}.get(corner, geometry.keys - geometry.queries)),
            scale=number(scale), softcap=None if softcap is None else number(softcap), scales_scores=scales_scores,
            boost=number(1 / (1 - dropout) if dropout < 1 else 0),
        )  # fmt: skip

    def _shape(self, load: Load) -> Shape:
        runtime, geometry = self._runtime, self._geometry
        special = shapes.for_warps if self._tensor_cores else shapes.for_vectors if runtime.schedule == "cpu" else None
        streamed = (self._layouts[place] for place in _STREAMED if place in self._layouts)
        aligned = all(x.shape[-1] % 4 == 0 and (x.strides[-1] != 1 or is_aligned(x, x.ndim - 1, 4)) for x in streamed)
        return (special and special(runtime, geometry, load)) or shapes.for_threads(runtime, geometry, load, aligned)

    def _bind(self, kernel: Kernel, shape: Shape, grid: tuple[int, int, int], share: int = 0, **rest: Any) -> Step:
        runtime, geometry = self._runtime, self._geometry
        work = 8.0 * geometry.batches * (geometry.rows + 16) * geometry.keys * (geometry.width + geometry.value_width)
        arguments = {
            "problem": self._problem(),
            "grid": Grid(axes.Shape.of(grid), size(grid[1]), size(share), size(grid[2])),
        }
        launch = kernel._bind(runtime, math.prod(grid), shape.items, work, shape=shape, **arguments | rest)
        return lambda arrays: launch(arrays, arrays)

    def _dense_rows(self, place: int, batches: int, width: int) -> tuple[Matrix, Metadata]:
        layout = dense((batches, self._geometry.rows, 1, width), self._geometry.sums)
        return Matrix.of(place, layout), layout

    def forward(self) -> Step:
        runtime, geometry = self._runtime, self._geometry
        shape = self._shape(Load(geometry.rows, (geometry.width,), (geometry.value_width,), 1))
        blocks, batches = ceil_div(geometry.rows, shape.owned), geometry.batches
        wanted = _GROUPS_PER_UNIT * runtime.limits.compute_units // max(batches * blocks, 1)
        part_bytes = batches * geometry.rows * (geometry.value_width + 2) * geometry.sums.itemsize
        wanted = min(max(wanted, geometry.keys // _MOST_KEYS), SPARE_BYTES // max(part_bytes, 1))
        share = round_up(ceil_div(geometry.keys, max(min(wanted, geometry.keys // _LEAST_KEYS), 1)), shape.block)
        parts, output, stats = (
            max(ceil_div(geometry.keys, share or 1), 1),
            self._matrix(at.OUTPUT),
            self._matrix(at.STATS),
        )
        bind = functools.partial(self._bind, forward.attention_forward, shape, (batches, parts, blocks), share)
        if parts == 1:
            return self._with_copies(bind(output=output, stats=stats))
        (outputs, each), scratch = zip(
            *(
                self._dense_rows(at.PLACES + n, batches * parts, width)
                for n, width in enumerate((geometry.value_width, 2))
            ),
            strict=True,
        )
        run, group = (geometry.value_width, 1) if runtime.schedule == "cpu" else (1, gpu_group(runtime, 128))
        items = batches, geometry.rows, geometry.value_width // run
        merge = forward.attention_merge._bind(
            runtime, ceil_div(math.prod(items), group), group, 20.0 * scratch[0].size, outputs=outputs, each=each,
            parts=size(parts), items=axes.Shape.of(items), count=size(math.prod(items)), run=run,
            output=output, stats=stats,
        )  # fmt: skip
        return self._with_copies(with_scratch(runtime, in_order(bind(output=outputs, stats=each), merge), *scratch))

    def _row_terms(self) -> Step:
        runtime, geometry = self._runtime, self._geometry
        on_cpu, count, width = runtime.schedule == "cpu", geometry.batches * geometry.rows, geometry.value_width
        lanes = math.gcd(width, cpu_lanes(runtime, geometry.dtype) if on_cpu else 16 // geometry.dtype.itemsize)
        if not (on_cpu or all(is_aligned(x, x.ndim - 1, lanes) for x in map(self._folded, (at.GRAD, at.OUTPUT)))):
            lanes = 1
        team, group, share = (1, 1, cpu_share(runtime, count, 256)) if on_cpu else (TEAM, gpu_group(runtime), 1)
        precision = (math.sqrt(width) + 1) * 2.0 ** -fraction_bits(geometry.sums)
        if self._options.dropout:
            # The output is then a multiple of a value, and has been rounded.
            precision += 2.0 ** -fraction_bits(geometry.dtype)
        return backward.attention_row_terms._bind(
            runtime, ceil_div(count, share * group // team), group, 4.0 * count * width,
            grad=self._matrix(at.GRAD), output=self._matrix(at.OUTPUT), stats=self._matrix(at.STATS),
            terms=self._matrix(at.ROW_TERMS), rows=axes.Shape.of((geometry.batches, geometry.rows)), count=size(count),
            share=size(share), team=team, lanes=lanes, aligned=not on_cpu,
            precision=fixed(precision, geometry.sums),
        )  # fmt: skip

    def _pass(self, kernel: Kernel, shape: Shape, grid: tuple[int, int, int], **rest: Any) -> Step:
        return self._bind(kernel, shape, grid, grad=self._matrix(at.GRAD), terms=self._matrix(at.ROW_TERMS), **rest)

    def _key_targets(self, places: Sequence[int]) -> dict[str, Matrix | None]:
        names = {"key_grad": at.KEY_GRAD, "value_grad": at.VALUE_GRAD}
        return {name: self._matrix(place) if place in places else None for name, place in names.items()}

    def _key_load(self, places: Sequence[int], *more: int) -> Load:
        geometry, tiles = self._geometry, 2 if at.KEY_GRAD in places or more else 1
        sums = tuple(self._layouts[place].shape[-1] for place in places)
        return Load(geometry.keys, (geometry.width, geometry.value_width)[:tiles], (*sums, *more), tiles)

    def _key_gradients(self, places: Sequence[int]) -> list[Step]:
        load = self._key_load(places)
        if len(places) == 2 and self._runtime.schedule == "gpu" and sum(load.sums) > 256:
            return [step for place in places for step in self._key_gradients([place])]
        shape = self._shape(load)
        grid = self._geometry.batches, 1, ceil_div(self._geometry.keys, shape.owned)
        return [self._pass(backward.attention_key_gradients, shape, grid, members=1, **self._key_targets(places))]

    def _query_gradient(self) -> Step:
        geometry = self._geometry
        shape = self._shape(Load(geometry.rows, (geometry.width, geometry.value_width), (geometry.width,), 2))
        grid = geometry.batches, 1, ceil_div(geometry.rows, shape.owned)
        return self._pass(backward.attention_query_gradient, shape, grid, target=self._matrix(at.QUERY_GRAD))

    def _all_gradients(self, shape: Shape, places: Sequence[int]) -> Step:
        """With few batches, each has several work-groups, whose parts of the queries' gradient are then added."""
        runtime, geometry, units = self._runtime, self._geometry, self._runtime.limits.compute_units
        batches, width = geometry.batches, round_up(geometry.width, cpu_lanes(runtime, geometry.dtype))
        room = SPARE_BYTES + sum(x.size * x.dtype.itemsize for x in self._given.values()) // 2
        fitting = room // max(batches * geometry.rows * width * geometry.sums.itemsize, 1)
        most = max(min(ceil_div(geometry.keys, shape.owned), _MOST_QUERY_PARTS, fitting), 1)
        parts = min(range(1, most + 1), key=lambda parts: ceil_div(batches * parts, units) * (1 / parts + 0.02))
        matrix, scratch = self._dense_rows(at.PLACES, batches * parts, width)
        grid, target = (batches, parts, 1), self._folded(at.QUERY_GRAD)
        step = self._pass(
            backward.attention_all_gradients, shape, grid, query_parts=matrix, **self._key_targets(places)
        )
        each = dense((*target.shape[:-3], parts, *target.shape[-3:-1], width), geometry.sums)
        each = each._replace(shape=(*each.shape[:-1], geometry.width))
        add = plan_sum(runtime, each, target, [target.ndim - 3])
        return with_scratch(runtime, in_order(step, picking(add, at.PLACES, at.QUERY_GRAD)), scratch)

    def _sharing(self, is_kept: Sequence[bool]) -> tuple[int, dict[str, Any]]:
        """For a pass that sums over the batch axes, key heads and heads of a group that are not kept.

        It gives the number of sums, and the pass's arguments, in which the axes that are summed come last.
        """
        geometry = self._geometry
        sizes = *geometry.batch, geometry.key_heads, geometry.group
        order = sorted(range(len(sizes)), key=lambda axis: not is_kept[axis])
        kept = math.prod(n for n, keeps in zip(sizes, is_kept, strict=True) if keeps)
        arrange = functools.partial(unfolded, group=geometry.group, order=order)
        return kept, {
            "problem": self._problem(arrange),
            "grad": self._matrix(at.GRAD, arrange),
            "terms": self._matrix(at.ROW_TERMS, arrange),
            "members": size(math.prod(sizes) // kept),
        }

    def _shared_key_gradient(self, place: int) -> Step:
        """That of keys or values that were broadcast, with no scratch memory."""
        geometry, own = self._geometry, self._layouts[place]
        *batch, heads, keys, width = (1,) * (len(geometry.batch) + 3 - own.ndim) + own.shape
        kept, arguments = self._sharing([*(n > 1 for n in (*batch, heads)), False])
        target, shape = Matrix.of(place, dense((kept, keys, 1, width), own.dtype)), self._shape(self._key_load([place]))
        arguments |= {name: matrix and target for name, matrix in self._key_targets([place]).items()}
        return self._bind(backward.attention_key_gradients, shape, (kept, 1, ceil_div(keys, shape.owned)), **arguments)

    def _bias_gradient(self) -> Step:
        geometry, own = self._geometry, self._layouts[at.BIAS_GRAD]
        shape = (1,) * (len(geometry.batch) + 3 - own.ndim) + own.shape
        if shape[-1] == 1 or not (geometry.batches and geometry.rows):
            # What is added to a whole row changes none of its weights.
            return lambda arrays: fill(arrays[at.BIAS_GRAD], 0)
        kept, arguments = self._sharing([n > 1 for n in (*shape[:-2], shape[-3])])
        sums_rows = shape[-2] == 1
        tiling = self._shape(Load(geometry.keys, (geometry.width, geometry.value_width), (), 3))
        share = geometry.queries if sums_rows else tiling.block
        grid = kept, ceil_div(geometry.queries, share), ceil_div(geometry.keys, tiling.owned)
        target = Matrix.of(at.BIAS_GRAD, dense((kept, shape[-2], 1, geometry.keys), own.dtype), has_width=False)
        return self._bind(
            backward.attention_bias_gradient, tiling, grid, share, target=target, sums_rows=sums_rows, **arguments
        )

    def _summed(self, place: int, whole: Metadata) -> Step:
        """The gradient of an operand that was broadcast. The step takes `[gradient, whole]`."""
        own = expand(self._given[place], (1,) * (whole.ndim - self._given[place].ndim) + self._given[place].shape)
        summed = [axis for axis in range(whole.ndim) if own.shape[axis] != whole.shape[axis]]
        rest = select_axes(own, [axis for axis in range(whole.ndim) if axis not in summed])
        return picking(plan_sum(self._runtime, whole, rest, summed), 1, 0)

    def backward(self) -> Step:
        """It finds the gradients that there are layouts for."""
        runtime, geometry = self._runtime, self._geometry
        full = {
            at.QUERY_GRAD: geometry.of_queries(geometry.width), at.KEY_GRAD: geometry.of_keys(geometry.width),
            at.VALUE_GRAD: geometry.of_keys(geometry.value_width),
        }  # fmt: skip
        wanted = [place for place in full if place in self._given]
        wholes = {
            place: dense(full[place], geometry.sums)
            for place in wanted
            if math.prod(full[place]) != self._given[place].size
        }
        # A gradient for each batch keeps more of the device busy, but may be many times as large as the operands.
        most = SPARE_BYTES // 2 // geometry.sums.itemsize
        shared = [place for place, whole in wholes.items() if place != at.QUERY_GRAD and whole.size > most]
        wholes = {place: whole for place, whole in wholes.items() if place not in shared}
        self._layouts |= wholes
        of_keys = [place for place in wanted if place not in (at.QUERY_GRAD, *shared)]
        steps = [self._row_terms(), *map(self._shared_key_gradient, shared)]
        joint = self._shape(self._key_load(of_keys, geometry.width))
        if joint.engine is Vectors and of_keys and at.QUERY_GRAD in wanted:
            steps.append(self._all_gradients(joint, of_keys))
        else:
            steps += self._key_gradients(of_keys) if of_keys else []
            steps += [self._query_gradient()] if at.QUERY_GRAD in wanted else []
        steps += [self._bias_gradient()] if at.BIAS_GRAD in self._given else []
        step = through_scratch(runtime, in_order(*steps), at.ROW_TERMS, self._layouts[at.ROW_TERMS])
        for place, whole in wholes.items():
            step = through_scratch(runtime, step, place, whole, after=self._summed(place, whole))
        return self._with_copies(step)
