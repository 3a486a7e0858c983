"""The CTC loss and embedding bags."""

from typing import Any

import numpy as np

from ruda import dnn
from ruda.dnn._cases.rows import softmax
from ruda.kernels.check import Case, integers


def _alphas(probs: Any, labels: Any) -> Any:
    """For each frame and each of `labels`, which have blanks around them, the probability of the paths up to there."""
    may_skip, alphas = labels[2:] != labels[:-2], np.zeros((len(probs), len(labels)))
    reaching = (np.arange(len(labels)) < 2) * 1.0
    for frame, alpha in enumerate(alphas):
        alpha[:] = reaching * probs[frame, labels]
        reaching = alpha + np.pad(alpha[:-1], (1, 0)) + np.pad(alpha[:-2] * may_skip, (2, 0))
    return alphas


def _expected_ctc(log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, grad: Any) -> Any:
    losses, gradient = np.zeros(len(targets)), np.zeros(log_probs.shape)
    for n, (frames, length) in enumerate(zip(input_lengths, target_lengths, strict=True)):
        probs, labels = np.exp(log_probs[:frames, n]), np.zeros(2 * length + 1, int)
        labels[1::2] = targets[n, :length]
        through = _alphas(probs, labels) * _alphas(probs[::-1], labels[::-1])[::-1, ::-1] / probs[:, labels]
        total = through[0].sum()
        losses[n] = -np.log(total)
        gradient[:frames, n] = (probs - through @ np.eye(probs.shape[1])[labels] / total) * grad[n]
    return losses, gradient


def _bags(indices: Any, weight: Any, offsets: Any, grad: Any) -> Any:
    output, bags, sizes, _ = dnn.embedding_bag_with_stats(indices, weight, offsets)
    return output, dnn.embedding_bag_weight_backward(indices, None, grad, bags, sizes, num_embeddings=weight.shape[0])


def _expected_bags(indices: Any, weight: Any, offsets: Any, grad: Any) -> Any:
    counts = np.array([np.bincount(bag, minlength=len(weight)) for bag in np.split(indices, offsets[1:])])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return shares @ weight, shares.T @ grad


CTC = [
    Case(
        "dnn.ctc_loss_backward",
        "101 frames, 5 targets of up to 37, 29 classes",
        [
            lambda rng: np.log(softmax(rng.standard_normal((101, 5, 29)))),
            integers(1, 29, 5, 37),
            lambda _: np.array([101, 97, 80, 101, 33]),
            lambda _: np.array([37, 20, 33, 1, 9]),
            (5,),
        ],
        lambda *operands: (dnn.ctc_loss(*operands[:4]), dnn.ctc_loss_backward(*operands)),
        _expected_ctc,
    )
]
BAGS = [
    Case(
        "dnn.embedding_bag_weight_backward",
        "3001 rows of 517×131 in 67 bags",
        [integers(0, 517, 3001), (517, 131), lambda rng: np.sort([0, *rng.integers(0, 3001, 66)]), (67, 131)],
        _bags,
        _expected_bags,
    )
]
