"""`solve_triangular`."""

from ruda.core import ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.metadata import dense, select_axes
from ruda.dnn._operands import as_flag, float_type
from ruda.dnn._triangular.plan import emit_solve
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref


def solve_triangular(
    a: TensorLike, b: TensorLike, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The `x` of `a @ x = b`, for `a` `[..., N, N]` and `b` `[..., N, K]`, with the leading axes broadcast.

    Only the `upper` or the lower triangle of `a` is read. If it is `unitriangular`, its diagonal is taken to be ones.
    With `left=False` the system is `x @ a = b`, and `b` is `[..., K, N]`. A zero pivot gives infinities or NaNs.

    >>> solve_triangular([[2.0, 0.0], [1.0, 4.0]], [[2.0], [9.0]], upper=False).numpy()
    array([[1.],
           [2.]], dtype=float32)
    """
    return _solve_triangular(a, b, upper, left, unitriangular)


def _transposed(x: Ref) -> Ref:
    *batch, rows, columns = range(x.ndim)
    return select_axes(x, (*batch, columns, rows))


@operator
def _solve_triangular(plan: Builder, a: Ref, b: Ref, upper: bool, left: bool, unitriangular: bool) -> Ref:
    flags = {"upper": upper, "left": left, "unitriangular": unitriangular}
    upper, left, unitriangular = (as_flag(plan.name, name, flag) for name, flag in flags.items())
    dtype = float_type(plan.name, a=a, b=b)
    if min(a.ndim, b.ndim) < 2 or not a.shape[-1] == a.shape[-2] == b.shape[-2 if left else -1]:
        wanted = f"a must be [..., N, N] and b {'[..., N, K]' if left else '[..., K, N]'}"
        raise ShapeError(f"{plan.name}: {wanted}, but their shapes are {a.shape} and {b.shape}")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], f"{plan.name}, in the batch axes")
    x = plan.empty(dense((*batch, *b.shape[-2:]), dtype))
    if x.size:
        system = (a, b, x) if left else map(_transposed, (a, b, x))
        emit_solve(plan, *system, upper=upper == left, unitriangular=unitriangular)
    return x
