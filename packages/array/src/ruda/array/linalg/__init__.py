"""`numpy.linalg`, which is also the standard's extension.

Factorisations, and what needs one, run in the host's LAPACK: their operands are downloaded, and their results return to
the same device. So `jit` cannot record them. Products and the other norms stay on the device.
"""

from numpy.linalg import LinAlgError

from ruda.array._products import matmul, vecdot
from ruda.array._views import matrix_transpose
from ruda.array.linalg._factorizations import (
    EighResult,
    EigResult,
    QRResult,
    SlogdetResult,
    SVDResult,
    cholesky,
    cond,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
    tensorinv,
    tensorsolve,
)
from ruda.array.linalg._norms import matrix_norm, norm, vector_norm
from ruda.array.linalg._products import cross, diagonal, matrix_power, multi_dot, outer, tensordot, trace

__all__ = [
    "EigResult",
    "EighResult",
    "LinAlgError",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
