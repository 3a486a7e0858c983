"""Small problems on which attention's tensor-core kernels must match the plain ones before they are chosen."""

from collections.abc import Sequence
from typing import Any

from ruda.core.metadata import dense
from ruda.dnn._attention import problem as at
from ruda.dnn._attention.geometry import Geometry, Options
from ruda.dnn._attention.planning import Planner
from ruda.dnn._attention.shapes import has_tensor_cores
from ruda.dnn._gemm.trust import is_trusted
from ruda.kernels import Runtime
from ruda.kernels.skeletons.steps import Step, shifted

_LENGTH = 72


def may_use_tensor_cores(runtime: Runtime, like: Geometry, is_backward: bool) -> bool:
    if not has_tensor_cores(runtime, like):
        return False
    geometry = Geometry((), 1, 1, _LENGTH, _LENGTH, like.width, like.width, 2, like.dtype)
    matrix = dense((_LENGTH, like.width), like.dtype)
    layouts = dict.fromkeys((at.QUERY, at.KEY, at.VALUE, at.OUTPUT, at.GRAD), matrix)
    layouts[at.STATS] = dense((_LENGTH, 2), like.sums)
    results = (at.QUERY_GRAD, at.KEY_GRAD, at.VALUE_GRAD) if is_backward else (at.OUTPUT,)

    def plan(tensor_cores: bool) -> Step:
        """The results lie one after another in the last array."""
        planner = Planner(
            runtime, geometry, Options(1.0, corner="top_left"), layouts | dict.fromkeys(results, matrix), tensor_cores
        )
        step = planner.backward() if is_backward else planner.forward()
        step = shifted(step, {place: turn * matrix.size for turn, place in enumerate(results)})

        def run(arrays: Sequence[Any]) -> None:
            step([arrays[-1 if place in results else place] for place in range(at.PLACES)])

        return run

    name = f"mma for {like.dtype} attention{' gradients' * is_backward} of width {like.width}"
    operands, out = [layouts.get(place) for place in range(at.PLACES)], dense((len(results), *matrix.shape), like.dtype)
    return is_trusted(runtime, name, operands, out, lambda: plan(False), lambda: plan(True))
