"""Attention on random problems with huge scores, and with NaNs and infinities where no query may look."""

import numpy as np
import pytest

from ruda import dnn
from ruda.core import float16
from tests.fuzz.trial import FLOATS, Trial, agree
from tests.support import references

pytestmark = pytest.mark.fuzz


def _whole_numbers(trial, shape, dtype, unit):
    """Their dot products are exact, so the reference has the same ties."""
    return (trial.rng.integers(-8, 9, shape) * unit).astype(dtype)


def _check(trial):
    dtype, key_heads, width = trial.choice(FLOATS), trial.integer(1, 2), trial.size(70)
    heads, (queries, keys) = key_heads * trial.integer(1, 2), trial.shape(2, min(10 * trial.budget, 40_000), empty=0)
    unit = trial.choice([0.25, 16, 64] if dtype == float16 else [0.25, 2**7, 2**13])
    query, key = (
        _whole_numbers(trial, (*sizes, width), dtype, unit) for sizes in ((heads, queries), (key_heads, keys))
    )
    value, scale = np.array(trial.array((key_heads, keys, trial.size(70)), dtype)), trial.choice([0.1, -0.3])
    is_used = trial.rng.random(keys) < 0.8
    mask = is_used & (trial.rng.random((queries, keys)) < 0.8)
    options = {"scale": scale, "is_causal": trial.chance(), "causal_align": trial.choice(["top_left", "bottom_right"])}
    expected, grad, gradients = trial.differentiate(
        lambda *operands: references.attention(*operands, mask, None, **options), query, key, value
    )

    for x in (key, value):
        x[:, ~is_used] = trial.choice([np.nan, np.inf, -np.inf, 6e4])
    options |= {"attn_mask": mask} if trial.chance() else {"attn_bias": np.where(mask, 0, -np.inf).astype(dtype)}
    saved = trial.call(query, key, value, operator=dnn.attention_with_stats, **options)
    agree(saved.output, expected, dtype, floor=4)
    found = trial.call(query, key, value, grad, *saved, **options)
    # Where keys tie, a score's gradient is a difference of two sums, which the queries and the keys then multiply.
    of_scores = 2 * trial.sum_of(value.shape[-1] * queries * heads)
    for got, each, floor in zip(found, gradients, (of_scores * 8 * unit,) * 2 + (of_scores,), strict=False):
        agree(got, each, dtype, floor=floor)


def test_huge_scores_and_hidden_outliers(trials):
    for number in trials(1):
        trial = Trial("dnn.attention_backward", number)
        try:
            _check(trial)
        except Exception as error:
            error.add_note("\n".join([f"--fuzz 1 --fuzz-from {number}", *(text for _, text in trial.calls)]))
            raise
