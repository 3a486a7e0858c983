"""What softmax and its gradients do with one row.

These functions are traced into a kernel. Each `lambda` is a pass over the row, and its `at` has the operands' elements
at one position, under the names that `emit_rows` was given.
"""

from ruda.dnn._floats import exp_beside_one
from ruda.kernels.dsl import Value, exp, log
from ruda.kernels.skeletons import Row


def softmax_row(row: Row) -> None:
    """`exp(x) / sum(exp(x))`. Subtracting the maximum changes no ratio, and keeps `exp` from overflowing."""
    row_max = row.largest(lambda at: at.x)
    row_sum, numerator = row.sum_and_keep(lambda at: exp(at.x - row_max))
    scale = 1 / row_sum
    row.rewrite(lambda at: {"out": numerator(at) * scale})


def log_sum_exp(row: Row) -> tuple[Value, Value]:
    """`log(sum(exp(x)))` as two terms: the maximum, and the rest. Added up, a large maximum would swallow the rest."""
    row_max = row.largest(lambda at: at.x)
    return row_max, log(row.sum(lambda at: exp_beside_one(at.x - row_max)))


def log_softmax_row(row: Row) -> None:
    """`x - log(sum(exp(x)))`."""
    row_max, log_sum = log_sum_exp(row)
    row.rewrite(lambda at: {"out": at.x - row_max - log_sum})


def softmax_gradient_row(row: Row) -> None:
    """`y * (grad - sum(y * grad))`, where `y` is the softmax."""
    expected = row.sum(lambda at: at.y * at.grad)
    row.rewrite(lambda at: {"out": at.y * (at.grad - expected)})


def log_softmax_gradient_row(row: Row) -> None:
    """`grad - exp(y) * sum(grad)`, where `y` is the logarithm of the softmax."""
    grad_sum = row.sum(lambda at: at.grad)
    row.rewrite(lambda at: {"out": at.grad - exp(at.y) * grad_sum})
