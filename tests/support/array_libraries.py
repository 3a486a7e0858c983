"""SciPy's and scikit-learn's functions on `Array`s, against the same calls on NumPy's. It needs SCIPY_ARRAY_API=1.

For each case it prints what is wrong, or else how many arrays were downloaded.
"""

import json
import traceback
from unittest import mock

import numpy as np
import sklearn
from scipy import fft, ndimage, signal, special, stats
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import ruda.array as xp
from ruda.kernels import Tensor
from tests.support.numpy_twin import assert_agrees

CASES = {
    "fft": lambda x, y, labels: fft.irfft(fft.rfft(y)),
    "fftconvolve": lambda x, y, labels: signal.fftconvolve(y[:12], y[:5], "same"),
    "logsumexp": lambda x, y, labels: special.logsumexp(x, axis=0),
    "special": lambda x, y, labels: [special.expit(y), special.ndtr(y)],
    "complex erf": lambda x, y, labels: special.erf(y * 1j),
    "zscore": lambda x, y, labels: stats.zscore(x),
    "ndimage": lambda x, y, labels: ndimage.gaussian_filter(x, 1),
    "scalers": lambda x, y, labels: [StandardScaler().fit_transform(x), MinMaxScaler().fit_transform(x)],
    "split": lambda x, y, labels: train_test_split(x, y, random_state=0),
    "PCA": lambda x, y, labels: PCA(2, svd_solver="full").fit(x).transform(x),
    "Ridge": lambda x, y, labels: Ridge(solver="svd").fit(x, y).predict(x),
    "LDA": lambda x, y, labels: LinearDiscriminantAnalysis().fit(x, labels).predict_proba(x),
}


def outcome(case):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(16, 4)), rng.normal(size=16), np.arange(16) % 3
    try:
        with mock.patch.object(Tensor, "numpy", autospec=True, side_effect=Tensor.numpy) as read:
            got = case(*map(xp.asarray, data))
        assert_agrees(got, case(*data))
    except Exception:
        return traceback.format_exc()
    return sum(call.args[0].size > 1 for call in read.call_args_list)


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    print(json.dumps({name: outcome(case) for name, case in CASES.items()}))
