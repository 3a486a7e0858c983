"""`embedding_bag` and its gradients."""

from typing import Any, NamedTuple, cast, get_args

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_count
from ruda.core.dtypes import FLOATS, compute_type, int32, int64
from ruda.core.metadata import dense, subscript
from ruda.dnn._bags import plan as bag_plan
from ruda.dnn._bags.kernels import Mode
from ruda.dnn._operands import as_flag, check_shape, float_type
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_fill


class BagResult(NamedTuple):
    """`bags` has each index's bag, and `sizes` each bag's number of indices that are not padding.

    For "max", `argmax` has the row that each element of `output` came from, the first of equals. Otherwise it is None.
    """

    output: Tensor
    bags: Tensor
    sizes: Tensor
    argmax: Tensor | None


def embedding_bag(
    indices: TensorLike,
    weight: TensorLike,
    offsets: TensorLike,
    per_sample_weights: TensorLike | None = None,
    *,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows `weight[indices[offsets[b] : offsets[b + 1]]]`, for each bag `b`.

    `weight` is `[R, D]`, `indices` `[E]`, `offsets` `[B]` and the result `[B, D]`. The last bag runs to the end, unless
    `include_last_offset` says that a further offset ends it. A sum may have `per_sample_weights`, `[E]`. The row
    `padding_idx` is left out, and an empty bag gives 0.

    Indices and offsets are int32 or int64. The offsets must start at 0, never decrease and not exceed `E`. A bad offset
    or index raises RuntimeError at the next read. Long sums are compensated, and the gradient of the table is dense.

    >>> embedding_bag([0, 2, 1], [[1.0], [10.0], [100.0]], [0, 2], mode="sum").numpy().tolist()
    [[101.0], [10.0]]
    """
    options = mode, include_last_offset, padding_idx
    return cast(Tensor, _embedding_bag(indices, weight, offsets, per_sample_weights, options))


def embedding_bag_with_stats(
    indices: TensorLike,
    weight: TensorLike,
    offsets: TensorLike,
    per_sample_weights: TensorLike | None = None,
    *,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> BagResult:
    """`embedding_bag`, and what its gradients need."""
    run = _embedding_bag.named("embedding_bag_with_stats")
    return BagResult(*run(indices, weight, offsets, per_sample_weights, (mode, include_last_offset, padding_idx)))


@operator
def _embedding_bag(
    plan: Builder, indices: Ref, weight: Ref, offsets: Ref, per_sample_weights: Ref | None, options: tuple[Any, ...]
) -> Any:
    name, factors, (mode, include_last_offset, padding_idx) = plan.name, per_sample_weights, options
    if (weight.ndim, indices.ndim, offsets.ndim) != (2, 1, 1):
        raise ShapeError(
            f"{name}: weight must be a matrix, and indices and offsets vectors, but their shapes are {weight.shape}, "
            f"{indices.shape} and {offsets.shape}"
        )
    if weight.dtype not in FLOATS or (factors is not None and factors.dtype != weight.dtype):
        raise DTypeError(
            f"{name}: weight must be of a float dtype, and per_sample_weights of the same; weight is {weight.dtype}"
        )
    if factors is not None and factors.shape != indices.shape:
        raise ShapeError(
            f"{name}: per_sample_weights must have the shape of indices, {indices.shape}, got {factors.shape}"
        )
    _check_integers(name, indices=indices, offsets=offsets)
    _check_mode(name, mode, factors)
    count = offsets.size - as_flag(name, "include_last_offset", include_last_offset)
    if count < 0:
        raise ShapeError(f"{name}: with include_last_offset, there must be at least one offset")
    entries = bag_plan.entries_of(plan, offsets, indices, _padding(name, padding_idx, weight.shape[0]), weights=factors)
    out, sizes, argmax = bag_plan.emit_reduce(plan, weight, entries, count, mode)
    if name == "embedding_bag":
        bag_plan.emit_check(plan, entries, weight.shape[0], [out])
        return out
    bags = bag_plan.emit_ranks(plan, subscript(offsets, slice(1, None)), indices.size, int64, right=True)
    bag_plan.emit_check(plan, entries, weight.shape[0], [x for x in (out, bags, sizes, argmax) if x is not None])
    return out, bags, sizes, argmax


def embedding_bag_weight_backward(
    indices: TensorLike,
    per_sample_weights: TensorLike | None,
    grad: TensorLike,
    bags: TensorLike,
    sizes: TensorLike,
    argmax: TensorLike | None = None,
    *,
    num_embeddings: int,
    mode: str = "mean",
    scale_grad_by_freq: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The gradient of `embedding_bag` for `weight`, `[num_embeddings, D]`, from what `embedding_bag_with_stats` gave.

    `scale_grad_by_freq` divides each row's gradient by the number of its indices, in a sum or a mean.
    """
    options = num_embeddings, mode, scale_grad_by_freq, padding_idx
    out, terms = _embedding_bag_weight_backward(indices, per_sample_weights, grad, bags, sizes, argmax, options)
    return cast(Tensor, out) if terms is None else prim.scatter(out, cast(Any, argmax), terms, 0, reduce="add", out=out)


@operator
def _embedding_bag_weight_backward(
    plan: Builder,
    indices: Ref,
    per_sample_weights: Ref | None,
    grad: Ref,
    bags: Ref,
    sizes: Ref,
    argmax: Ref | None,
    options: tuple[Any, ...],
) -> tuple[Ref, Ref | None]:
    """The gradient or, for "max", zeros and the terms to add to them at `argmax`."""
    name, (num_embeddings, mode, by_frequency, padding_idx) = plan.name, options
    float_type(name, grad=grad, per_sample_weights=per_sample_weights)
    _check_integers(name, sizes=sizes)
    if grad.ndim != 2:
        raise ShapeError(f"{name}: grad must have a row for each bag, [B, D], but its shape is {grad.shape}")
    check_shape(name, "sizes", sizes, grad.shape[:1], f"the bags of grad {grad.shape}")
    _check_mode(name, mode, per_sample_weights)
    if as_flag(name, "scale_grad_by_freq", by_frequency) and mode == "max":
        raise OptionError(f'{name}: scale_grad_by_freq needs the mode "sum" or "mean"')
    height = as_count(num_embeddings, 0, name, "num_embeddings")
    padding = _padding(name, padding_idx, height)
    _check_entries(name, indices, bags, per_sample_weights)
    if mode == "max":
        if argmax is None:
            raise OptionError(f'{name}: the mode "max" needs the argmax that embedding_bag_with_stats gave')
        check_shape(name, "argmax", argmax, grad.shape, "grad")
        out = plan.empty(dense((height, grad.shape[1]), grad.dtype))
        emit_fill(plan, out, 0)
        return out, bag_plan.emit_max_terms(plan, grad, sizes) if height else None
    # The gradient of a row of the table is itself a bag, of the rows of `grad` that it went into.
    shares = bag_plan.emit_shares(plan, sizes, compute_type(grad.dtype)) if mode == "mean" else None
    entries = bag_plan.emit_transposed(plan, indices, bags, height, weights=per_sample_weights, row_weights=shares)
    out, _, _ = bag_plan.emit_reduce(plan, grad, entries, height, "mean" if by_frequency else "sum")
    if padding_idx is not None:
        emit_fill(plan, subscript(out, padding), 0)
    return out, None


def embedding_bag_sample_weights_backward(
    indices: TensorLike, weight: TensorLike, grad: TensorLike, bags: TensorLike, *, padding_idx: int | None = None
) -> Tensor:
    """The gradient of `embedding_bag` for `per_sample_weights`, given the `bags` of `embedding_bag_with_stats`."""
    return _embedding_bag_sample_weights_backward(indices, weight, grad, bags, padding_idx)


@operator
def _embedding_bag_sample_weights_backward(
    plan: Builder, indices: Ref, weight: Ref, grad: Ref, bags: Ref, padding_idx: int | None
) -> Ref:
    float_type(plan.name, weight=weight, grad=grad)
    if weight.ndim != 2 or grad.shape[1:] != weight.shape[1:]:
        raise ShapeError(
            f"{plan.name}: weight and grad must be matrices of one width, but their shapes are {weight.shape} and "
            f"{grad.shape}"
        )
    _check_entries(plan.name, indices, bags=bags)
    return bag_plan.emit_dots(plan, (grad, weight), (bags, indices), _padding(plan.name, padding_idx, weight.shape[0]))


def _check_integers(name: str, **operands: Ref) -> None:
    for what, x in operands.items():
        if x.dtype not in (int32, int64):
            raise DTypeError(f"{name}: {what} must be int32 or int64, got {x.dtype}")


def _check_entries(name: str, indices: Ref, bags: Ref, per_sample_weights: Ref | None = None) -> None:
    _check_integers(name, indices=indices, bags=bags)
    if indices.ndim != 1:
        raise ShapeError(f"{name}: indices must be a vector, but its shape is {indices.shape}")
    check_shape(name, "bags", bags, indices.shape, "indices")
    if per_sample_weights is not None:
        check_shape(name, "per_sample_weights", per_sample_weights, indices.shape, "indices")


def _check_mode(name: str, mode: Any, per_sample_weights: Ref | None) -> None:
    if mode not in get_args(Mode) or (mode != "sum" and per_sample_weights is not None):
        raise OptionError(
            f'{name}: mode must be "sum", "mean" or "max", and "sum" with per_sample_weights; got {mode!r}'
        )


def _padding(name: str, padding_idx: Any, height: int) -> int:
    if padding_idx is None:
        return bag_plan.NO_PADDING
    if type(padding_idx) is not int or not -height <= padding_idx < height:
        raise OptionError(f"{name}: padding_idx must be None or one of the {height} rows, got {padding_idx!r}")
    return padding_idx % height
