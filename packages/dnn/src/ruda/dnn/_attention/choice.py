"""Chooses how to run a pass of attention: its block shape, and whether on the tensor cores."""

import functools

from ruda.core.dtypes import float64
from ruda.core.metadata import dense
from ruda.dnn._attention import tilings
from ruda.dnn._attention.backward_plan import BackwardPass
from ruda.dnn._attention.geometry import Geometry
from ruda.dnn._attention.plan import Attention, Config, ForwardPass, Options
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import emit_fill
from ruda.kernels.tune import Choice, LocalTuner, is_trusted, layout_class, select, size_class

_TUNER = LocalTuner("attention")
# More than one block of keys, and a ragged last one.
_TRIAL_SEQLEN = 72


def emit_attention(plan: Builder, attention: Attention) -> None:
    """Add the launches of a pass: the stored or tuned winner's, or else the heuristic's."""
    geometry, options = attention.geometry, attention.options
    if not (attention.outputs and geometry.batches and geometry.group):
        for x in attention.outputs.values():
            emit_fill(plan, x, 0)
        return
    if 0 in geometry.head_dims:
        attention = _with_heads_of_zeros(plan, attention)
    sizes = *map(size_class, (geometry.batches, geometry.rows, geometry.seqlen_k)), *geometry.head_dims
    layouts = tuple((name, layout_class(x)) for name, x in attention.inputs.items())
    features = options.corner, options.softcap is not None, bool(options.dropout)
    key = sizes, layouts, features, tuple(attention.outputs)
    select(plan, _TUNER, key, _choice(attention, _configs(plan, attention)))


def _with_heads_of_zeros(plan: Builder, attention: Attention) -> Attention:
    """The same pass for a `head_dim` of 0, which acts as a `head_dim` of 1 that holds a zero."""

    def widened(name: str, x: Ref) -> Ref:
        if x.shape[-1:] != (0,) or name in ("mask", "bias", "dbias"):
            return x
        zeros = plan.empty(dense((*x.shape[:-1], 1), x.dtype))
        emit_fill(plan, zeros, 0)
        return zeros

    geometry, options, *arrays = attention
    inputs, outputs = ({name: widened(name, x) for name, x in each.items()} for each in arrays)
    geometry = geometry._replace(head_dim=geometry.head_dim or 1, head_dim_v=geometry.head_dim_v or 1)
    return Attention(geometry, options, inputs, outputs)


def _choice(attention: Attention, configs: dict[str, Config]) -> Choice:
    def emit(plan: Builder, config: Config) -> None:
        (BackwardPass if attention.is_backward else ForwardPass)(plan, attention, config).emit()

    candidates = {name: functools.partial(emit, config=config) for name, config in configs.items()}
    return Choice(candidates, list(attention.inputs.values()), list(attention.outputs.values()))


def _configs(plan: Builder, attention: Attention) -> dict[str, Config]:
    """The candidates by name, with the likelier first."""
    runtime, geometry = plan.runtime, attention.geometry
    may_use_mma = tilings.has_tensor_cores(runtime, geometry) and _passes_trial(plan, attention)
    configs = {"heuristic": Config(may_use_mma)}
    if geometry.rows and geometry.seqlen_k:
        for tensor_cores in (True, False) if may_use_mma else (False,):
            for tiling in tilings.fitting(runtime, geometry, attention.query_footprint(), tensor_cores):
                name = f"{'mma ' * tensor_cores}{tiling.block_m}x{tiling.block_n}"
                configs[name] = Config(tensor_cores, (tiling.block_m, tiling.block_n))
    return configs


def _passes_trial(plan: Builder, like: Attention) -> bool:
    """Whether the tensor cores match the plain kernels on a small causal problem of this type and `head_dim`."""
    dtype, head_dim = like.geometry.dtype, like.geometry.head_dim
    geometry = Geometry((), 1, 1, _TRIAL_SEQLEN, _TRIAL_SEQLEN, head_dim, head_dim, rank=2, dtype=dtype)
    matrix, stats = geometry.results()
    names = ("q k v o stats do", "dq dk dv") if like.is_backward else ("q k v", "o stats")
    inputs, outputs = ({name: Ref.new(stats if name == "stats" else matrix) for name in each.split()} for each in names)
    trial = Attention(geometry, Options(Scalar.of(1.0, float64), corner="top_left"), inputs, outputs)
    name = f"mma for {dtype} attention{' gradients' * like.is_backward} of width {head_dim}"
    return is_trusted(plan, _choice(trial, {"plain": Config(False), name: Config(True)}))
