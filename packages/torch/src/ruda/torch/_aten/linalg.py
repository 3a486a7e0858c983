"""Triangular solves, on the device; and factorisations, in the host's LAPACK."""

import functools
from typing import Any

import torch

from ruda import dnn
from ruda.kernels import Tensor
from ruda.torch._dispatch import KERNELS, Kernel, Operator, has_kernel, native, operators, overloads, register
from ruda.torch._host import run_on_host
from ruda.torch._layouts import Shape

_LAPACK = """
    cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper geqrf _linalg_check_errors linalg_cholesky_ex
    _linalg_det linalg_eig _linalg_eigh linalg_eigvals _linalg_eigvals linalg_householder_product linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp
    linalg_qr _linalg_slogdet _linalg_solve_ex _linalg_svd lu_unpack ormqr
"""


def _in_lapack(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return run_on_host(op, args, kwargs, "lapack")


for _name in _LAPACK.split():
    for _op in overloads(_name):
        if not has_kernel(_op, "CompositeImplicitAutograd"):
            register(_op, functools.partial(_in_lapack, _op))


def _column_major(shape: Shape, arguments: Any) -> tuple[int, ...]:
    *batch, rows, columns = range(len(shape))
    return *batch, columns, rows


# The meta kernel has LAPACK's layout, which would cost a transposing copy.
@native("linalg_solve_triangular", overrules_meta=True)
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    return dnn.solve_triangular(a, b, upper=upper, left=left, unitriangular=unitriangular)


@native("triangular_solve", _column_major)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool) -> tuple[Tensor, Tensor]:
    system = a.swapaxes(-1, -2) if transpose and a.ndim > 1 else a
    x = dnn.solve_triangular(system, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


def _real_or_in_lapack(
    op: Operator, kernel: Kernel, first: torch.Tensor, second: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    solve = functools.partial(_in_lapack, op) if first.is_complex() or second.is_complex() else kernel
    return solve(first, second, *rest, **options)


for _op in operators("linalg_solve_triangular linalg_solve_triangular.out triangular_solve triangular_solve.X"):
    register(_op, functools.partial(_real_or_in_lapack, _op, KERNELS[_op]))
