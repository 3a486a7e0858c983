"""Autocast: products run in the half type, and what needs range or precision in float32, much as on CUDA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ruda.torch._dispatch import KEY, Operator, overloads, register
from ruda.torch._tensors import DEVICE

_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"Autocast{KEY}"))

_IN_HALF = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cross_entropy_loss ctc_loss cumprod cumsum cumulative_trapezoid dist erfinv exp expm1 group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm ldexp linalg_matrix_norm linalg_vector_norm log log10
    log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss mvlgamma
    nanmean native_layer_norm nll_loss nll_loss2d norm pairwise_distance pdist poisson_nll_loss pow prod reciprocal
    renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan trapezoid trapz
    triplet_margin_loss
"""
# Factorisations and solvers, as under the CPU's autocast.
_IN_FLOAT32 += """
    cholesky cholesky_inverse cholesky_solve geqrf inverse linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det
    linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex
    linalg_lstsq linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve linalg_matrix_rank linalg_pinv linalg_qr
    linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals linalg_tensorinv
    linalg_tensorsolve logdet lu_solve orgqr ormqr pinverse qr svd triangular_solve
"""
_IN_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_copy index_put linalg_cross scatter_add tensordot vdot
"""


def is_eligible(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device == DEVICE and x.is_floating_point() and x.dtype != torch.float64


def _widest(operands: Sequence[torch.Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (x.dtype for x in operands))


def run_in(op: Operator, choose: Callable[[Sequence[torch.Tensor]], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if operands := list(filter(is_eligible, tree_leaves((args, kwargs)))):
            dtype = choose(operands)
            args, kwargs = tree_map_only(is_eligible, lambda x: x.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _cast(names: str, choose: Callable[[Sequence[torch.Tensor]], torch.dtype]) -> None:
    for name in names.split():
        for op in overloads(name):
            if not op._schema.is_mutable:
                register(op, functools.partial(run_in, op, choose), f"Autocast{KEY}")


_cast(_IN_HALF, lambda operands: torch.get_autocast_dtype(DEVICE.type))
_cast(_IN_FLOAT32, lambda operands: torch.float32)
_cast(_IN_WIDEST, _widest)
_LIBRARY = torch.library.Library("_", "IMPL")
_LIBRARY.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
