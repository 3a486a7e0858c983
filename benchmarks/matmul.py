"""Matrix products."""

import functools
from collections.abc import Iterator

from benchmarks.method import Setting, Workload, upload
from ruda import dnn

# Batch, M, K and N.
_SHAPES = [(1, 1024, 1024, 1024), (1, 2048, 768, 3072), (1, 1000, 999, 1001), (1, 1, 4096, 4096), (96, 128, 64, 128)]
_TRANSPOSED = [
    (_SHAPES[0], "TN"),
    (_SHAPES[0], "NT"),
    (_SHAPES[0], "TT"),
    (_SHAPES[1], "NT"),
    (_SHAPES[2], "TN"),
    (_SHAPES[3], "NT"),
    (_SHAPES[4], "NT"),
]


def product(setting: Setting, batch: int, m: int, k: int, n: int, form: str = "NN") -> Workload:
    """A "T" in `form` stores that operand transposed."""
    name = f"{f'{batch} of ' * (batch > 1)}{m}×{k}×{n} {form}"
    lead = (batch,) * (batch > 1)
    a = setting.normal(*lead, m, k) if form[0] == "N" else setting.normal(*lead, k, m).mT
    b = setting.normal(*lead, k, n) if form[1] == "N" else setting.normal(*lead, n, k).mT
    x, y = upload(a), upload(b)
    # Operands that fit a cache can beat the copy bandwidth, so it only bounds the large ones.
    traffic = b.nbytes if b.nbytes >= 2**25 else 0
    return Workload(name, functools.partial(dnn.matmul, x, y), [lambda: a @ b], 2.0 * batch * m * k * n, traffic)


def workloads(setting: Setting) -> Iterator[Workload]:
    grow = 4 if setting.scale > 1 else 1
    for (batch, m, k, n), form in [(shape, "NN") for shape in _SHAPES] + _TRANSPOSED:
        if batch > 1:
            yield product(setting, batch * setting.scale, m, k, n, form)
        else:
            yield product(setting, 1, m * grow if m > 1 else 1, k * grow, n * grow, form)
